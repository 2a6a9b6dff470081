"""Multi-head self-attention: project, split into heads, attend, merge and project again. Then all of it backwards."""

from dataclasses import dataclass
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attngrad.arguments import Options, check_like
from attngrad.reference.attention import BackwardSteps, ForwardSteps, as_floats, attention_backward, attention_forward


def split_heads(x: ArrayLike, heads: int) -> NDArray:
    """(..., L, heads · D) to (..., heads, L, D): each head takes D neighbouring columns."""
    x = np.asarray(x)
    if x.ndim < 2 or heads < 1 or x.shape[-1] % heads:
        raise ValueError(f"cannot split shape {x.shape} into {heads} heads; expected (..., L, a multiple of heads)")
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)


def merge_heads(x: ArrayLike) -> NDArray:
    """(..., heads, L, D) to (..., L, heads · D). Splitting and merging only move numbers, so each undoes the other."""
    x = np.asarray(x)
    if x.ndim < 3:
        raise ValueError(f"cannot merge the heads of shape {x.shape}; expected (..., heads, L, D)")
    *batch, heads, length, size = x.shape
    return x.swapaxes(-2, -3).reshape(*batch, length, heads * size)


@dataclass(frozen=True)
class MultiHeadForwardSteps:
    X: NDArray  # (..., L, width)
    Wq: NDArray
    Wk: NDArray
    Wv: NDArray
    Wo: NDArray
    heads: ForwardSteps  # Q, K, V, S, A and O of every head
    concat: NDArray  # (..., L, width), the heads' outputs side by side
    out: NDArray


@dataclass(frozen=True)
class MultiHeadBackwardSteps:
    dWo: NDArray
    dconcat: NDArray
    heads: BackwardSteps  # dV, dA, dS, dQ and dK of every head
    dWq: NDArray
    dWk: NDArray
    dWv: NDArray
    dX_via_Q: NDArray
    dX_via_K: NDArray
    dX_via_V: NDArray
    dX: NDArray


def multi_head_forward(
    X: ArrayLike, Wq: ArrayLike, Wk: ArrayLike, Wv: ArrayLike, Wo: ArrayLike, heads: int, **options: Unpack[Options]
) -> MultiHeadForwardSteps:
    """Weights are used as `X @ W`. The options are those of `attngrad.attention`."""
    X, Wq, Wk, Wv, Wo = (as_floats(x) for x in (X, Wq, Wk, Wv, Wo))
    Q, K, V = (split_heads(X @ W, heads) for W in (Wq, Wk, Wv))  # 1. project and split
    attended = attention_forward(Q, K, V, **options)  # 2. each head attends on its own
    concat = merge_heads(attended.O)  # 3. merge
    out = concat @ Wo  # 4. mix the heads
    return MultiHeadForwardSteps(X, Wq, Wk, Wv, Wo, attended, concat, out)


def multi_head_backward(dout: ArrayLike, steps: MultiHeadForwardSteps) -> MultiHeadBackwardSteps:
    dout = as_floats(dout)
    check_like("dout", dout, steps.out.shape, "the output")

    dWo = weight_gradient(steps.concat, dout)  # undoes 4
    dconcat = dout @ steps.Wo.T
    dO = split_heads(dconcat, steps.heads.O.shape[-3])  # undoes 3
    heads = attention_backward(dO, steps.heads)  # undoes 2

    dQ, dK, dV = merge_heads(heads.dQ), merge_heads(heads.dK), merge_heads(heads.dV)  # undoes 1
    dWq, dWk, dWv = (weight_gradient(steps.X, gradient) for gradient in (dQ, dK, dV))
    via_Q, via_K, via_V = dQ @ steps.Wq.T, dK @ steps.Wk.T, dV @ steps.Wv.T
    dX = via_Q + via_K + via_V  # X was used three times, so three gradients add up
    return MultiHeadBackwardSteps(dWo, dconcat, heads, dWq, dWk, dWv, via_Q, via_K, via_V, dX)


def weight_gradient(X: NDArray, dY: NDArray) -> NDArray:
    """dW = Xᵀ dY for Y = X W. Every token of every batch entry used the same W, so all of them add to it."""
    return X.reshape(-1, X.shape[-1]).T @ dY.reshape(-1, dY.shape[-1])
