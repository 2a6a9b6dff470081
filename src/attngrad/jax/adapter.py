"""`attngrad.attention` on JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attngrad import backends
from attngrad.arguments import Framework, Options, flag, prepare, type_name
from attngrad.explicit import as_returned
from attngrad.jax.primitives import Plan
from attngrad.jax.rules import attention
from attngrad.passes import Call
from attngrad.problem import Array, Forward


def attend(
    q: Array, k: Array, v: Array, return_lse: bool, backend: str | None, options: Options, token_major: bool = False
) -> Any:
    key = options.get("seed")
    if _is_key(key):
        options = options | {"seed": 0}
    problem = prepare(JAX, q, k, v, **options)
    if problem.seed is not None and _is_key(key):
        problem = problem._replace(seed=jax.random.bits(key, (2,), jnp.uint32))  # type: ignore[arg-type]
    call = Call(backends.host_name(backend), problem.settings, False, flag("return_lse", return_lse))
    return as_returned(Forward(*attention(Plan(call, token_major=token_major), problem)), q.ndim == 2)


def _is_key(seed: Any) -> bool:
    """Whether it is from `jax.random.key` or `jax.random.PRNGKey`."""
    if not isinstance(seed, jax.Array):
        return False
    return jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) or (seed.shape == (2,) and seed.dtype == jnp.uint32)


def _adopt(name: str, value: Any, q: Array) -> Array:
    if isinstance(value, jax.Array):
        return value
    if not isinstance(value, (list, tuple, np.ndarray, np.generic)):
        raise TypeError(f"{name} is a {type_name(value)} but q is a JAX array; pass arrays of one kind")
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        narrowed = value.astype(jax.dtypes.canonicalize_dtype(value.dtype))
        if (narrowed != value).any():
            raise ValueError(f"{name} holds integers that do not fit {narrowed.dtype}, and JAX's 64-bit mode is off")
    return jnp.asarray(value)


def _make_seed(seed: Any, q: Array) -> Array:
    """The 64 bits as two 32-bit words, which JAX can hold in either of its modes."""
    if seed is None:
        raise ValueError("dropout on JAX arrays needs a seed: an integer, or a key from jax.random")
    if isinstance(seed, int):
        return jnp.asarray(np.array([seed], np.int64).view(np.uint32))
    if seed.dtype.itemsize == 8:
        return seed[None].view(jnp.uint32)
    return jnp.stack([seed.astype(jnp.uint32), jnp.where(seed < 0, jnp.uint32(2**32 - 1), jnp.uint32(0))])


JAX = Framework(jax.Array, _adopt, _make_seed)
