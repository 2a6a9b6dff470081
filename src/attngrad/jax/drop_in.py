"""`jax.nn.dot_product_attention`, on our kernels."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from attngrad.arguments import Options
from attngrad.jax.adapter import attend

_jax_attention: Any = jax.nn.dot_product_attention


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """JAX's function, with its signature and (B, L, H, D) layout. A call that we do not serve is passed on to it.

    One thing differs: a query that sees no key gives zeros here, where JAX averages the hidden values.
    """
    window = local_window_size
    if window is not None:
        window = (window, window) if isinstance(window, (int, np.integer)) else tuple(window)  # type: ignore[assignment]
    arrays = [None if x is None else jnp.asarray(x) for x in (query, key, value, bias, mask)]
    lengths = [None if x is None else jnp.asarray(x) for x in (query_seq_lengths, key_value_seq_lengths)]
    if implementation not in (None, "xla") or jax.default_backend() != "cpu" or _is_unusual(window):
        return _jax_attention(
            *arrays,
            scale=scale,
            is_causal=is_causal,
            query_seq_lengths=query_seq_lengths,
            key_value_seq_lengths=key_value_seq_lengths,
            local_window_size=local_window_size,
            implementation=implementation,
            return_residual=return_residual,
        )
    if isinstance(scale, jax.core.Tracer):  # it may be learned, so it cannot be a constant of the kernel
        arrays[0], scale = (arrays[0] * scale).astype(jnp.result_type(query)), 1.0
    return _attend(*arrays, *lengths, None if scale is None else float(scale), bool(is_causal), window, return_residual)


def _is_unusual(window: Any) -> bool:
    """JAX also takes window bounds that are traced, or negative."""
    return window is not None and not all(isinstance(bound, (int, np.integer)) and bound >= 0 for bound in window)


# Compiled, so that XLA cancels our transposes against those that the primitives make for `token_major`.
@functools.partial(jax.jit, static_argnames=("scale", "causal", "window", "return_residual"))
def _attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    query_lengths: jax.Array | None,
    key_lengths: jax.Array | None,
    scale: float | None,
    causal: bool,
    window: Any,
    return_residual: bool,
) -> Any:
    q, k, v = (_with_4_axes(name, x).swapaxes(1, 2) for name, x in (("query", query), ("key", key), ("value", value)))
    options: Options = {"scale": scale, "causal": causal, "window": window, "q_offset": 0}
    if bias is not None:
        options["bias"] = _with_4_axes("bias", bias.astype(jnp.result_type(bias, float)))
    if mask is not None:
        options["mask"] = _with_4_axes("mask", mask)
    if key_lengths is not None:
        options["key_mask"] = _within("key_value_seq_lengths", key_lengths, k)
    if query_lengths is not None:  # real queries share a segment with the keys, and the others see nothing
        options["segments"] = _within("query_seq_lengths", query_lengths, q).astype(int), jnp.ones(k.shape[2], int)
    out, lse = attend(q, k, v, True, None, options, token_major=True)
    out = out.swapaxes(1, 2).reshape(*query.shape[:-1], out.shape[-1])
    if not return_residual:
        return out
    return out, jax.lax.stop_gradient(lse).swapaxes(1, 2).reshape(query.shape[:-1]).astype(query.dtype)


def _with_4_axes(name: str, array: jax.Array) -> jax.Array:
    if array.ndim > 4:
        raise ValueError(f"{name} has shape {array.shape}; expected at most 4 axes")
    return array[(None,) * (4 - array.ndim)]


def _within(name: str, lengths: jax.Array, tokens: jax.Array) -> jax.Array:
    """(B, L): True for the tokens that lie within their sequence's length."""
    batch, _, length, _ = tokens.shape
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(f"{name} is {lengths.dtype} of shape {lengths.shape}; expected integers of shape ({batch},)")
    return jnp.arange(length) < lengths[:, None]
