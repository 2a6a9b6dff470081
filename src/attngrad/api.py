"""The one function, which hands a call to the adapter for its kind of array."""

import sys
from typing import Any, Unpack

import numpy as np

from attngrad import explicit
from attngrad.arguments import Options, type_name
from attngrad.problem import Array


def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool = False, backend: str | None = None, **options: Unpack[Options]
) -> Any:
    """softmax(q kᵀ · scale) v, exactly and in linear memory, on NumPy, PyTorch or JAX arrays.

    q is (..., Hq, Lq, Dk), k is (..., Hkv, Lk, Dk) and v is (..., Hkv, Lk, Dv); (L, D) tables are one head. Query
    head h reads key head h // (Hq // Hkv). With PyTorch and JAX the result is differentiable in q, k, v, bias and
    sinks. A query that sees no key gives zeros. All options combine.

    Args:
        scale: the factor on q·k; 1/sqrt(Dk) by default.
        causal: a query sees the keys at or before its position.
        window: (left, right), how many keys it sees before and after its position; None is no bound.
        q_offset: query i stands at position i + q_offset. Needed by causal, window and alibi when Lq != Lk: 0 aligns
            top-left and Lk - Lq bottom-right. An integer array (..., Lq) gives each query its own.
        key_mask: bool (..., Lk); False is padding, whose contents affect nothing.
        segments: integer ids (..., L), or a pair (query_ids, key_ids); a query sees the keys with its id.
        mask: bool, broadcast to (..., Hq, Lq, Lk); True is visible.
        softcap: scores become softcap * tanh(score / softcap), after scale and before bias and alibi.
        bias: float, broadcast to (..., Hq, Lq, Lk), added to the scores.
        alibi: slopes (Hq,); subtracts slope * abs(position - key).
        sinks: (Hq,), one more score a head, which joins the softmax's sum and has no value.
        dropout: the share of the weights to drop.
        seed: with (batch entry, head, query, key), all that the dropout pattern depends on. JAX needs one, and
            also takes a random key.
        return_lse: return (out, lse), where lse (..., Hq, Lq) is the natural log of each row's sum of exp(score).
        backend: "cpu", "triton" or "reference"; by default the fused one for the arrays' device.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(q, torch.Tensor):
        import attngrad.torch.adapter

        return attngrad.torch.adapter.attend(q, k, v, return_lse, backend, options)
    if isinstance(q, np.ndarray):
        return explicit.attend(q, k, v, return_lse, backend, options)
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(q, jax.Array):
        from attngrad.jax import adapter

        return adapter.attend(q, k, v, return_lse, backend, options)
    raise TypeError(f"q is a {type_name(q)}; expected a NumPy, PyTorch or JAX array")
