"""attngrad behind PyTorch's own interfaces."""

from attngrad.extras import require

require("torch", "attngrad.torch")

from attngrad.torch.sdpa import patch, scaled_dot_product_attention, unpatch  # noqa: E402

__all__ = ["patch", "scaled_dot_product_attention", "unpatch"]
