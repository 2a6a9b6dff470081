"""attngrad as an attention implementation of Hugging Face transformers."""

from attngrad.extras import require

require("transformers", "attngrad.transformers")  # first, because its extra brings both
require("torch", "attngrad.transformers")

from attngrad.transformers.registration import register  # noqa: E402

__all__ = ["register"]
