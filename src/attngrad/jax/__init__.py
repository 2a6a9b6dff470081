"""attngrad behind JAX's own interface."""

from attngrad.extras import require

require("jax", "attngrad.jax")

from attngrad.jax.drop_in import dot_product_attention  # noqa: E402

__all__ = ["dot_product_attention"]
