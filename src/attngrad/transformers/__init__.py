"""attngrad as an attention implementation of Hugging Face transformers."""

from attngrad.extras import require

require("torch", "attngrad.transformers")
require("transformers", "attngrad.transformers")

from attngrad.transformers.registration import register  # noqa: E402

__all__ = ["register"]
