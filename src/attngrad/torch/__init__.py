"""attngrad behind PyTorch's and FlashAttention's interfaces."""

import importlib
from types import ModuleType

from attngrad.extras import require

require("torch", "attngrad.torch")

from attngrad.torch.flash import (  # noqa: E402
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from attngrad.torch.sdpa import patch, scaled_dot_product_attention, unpatch  # noqa: E402

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "patch",
    "scaled_dot_product_attention",
    "unpatch",
]


def __getattr__(name: str) -> ModuleType:
    if name == "distributed":
        return importlib.import_module("attngrad.torch.distributed")
    raise AttributeError(f"module 'attngrad.torch' has no attribute {name!r}")
