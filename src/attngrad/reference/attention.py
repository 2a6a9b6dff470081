"""Attention, forward and backward, with every intermediate on show. Without options it is all of this:

    S = Q Kᵀ · scale        dQ = dS K · scale,  dK = dSᵀ Q · scale
    A = softmax(S)          dS = A ⊙ (dA - dA·A)
    O = A V                 dA = dO Vᵀ,  dV = Aᵀ dO

Read the left column downwards, then the right column upwards. One rule gives both products' gradients: if
Y = X W, then dX = dY Wᵀ and dW = Xᵀ dY. Leading axes (batch, heads) just come along.
"""

from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attngrad.arguments import NUMPY, Options, check_like, prepare
from attngrad.layout import sum_to_shape, wide_dtype
from attngrad.reference.softmax import row_statistics, softmax
from attngrad.reference.tables import Tables, per_query_head, sum_groups, write_out


@dataclass(frozen=True)
class ForwardSteps:
    Q: NDArray  # (..., Lq, Dk)
    K: NDArray  # (..., Lk, Dk), one for each query head
    V: NDArray  # (..., Lk, Dv), one for each query head
    S: NDArray  # (..., Lq, Lk), the scores; -inf where hidden
    A: NDArray  # (..., Lq, Lk), the weights, before dropout
    O: NDArray  # (..., Lq, Dv)
    lse: NDArray  # (..., Lq)
    A_sink: NDArray  # (..., Lq, 1), the weight that went to the sink
    cap_slope: NDArray | float  # the soft cap's derivative at each score
    tables: Tables
    k_shape: tuple[int, ...]
    v_shape: tuple[int, ...]


@dataclass(frozen=True)
class BackwardSteps:
    dV: NDArray
    dA: NDArray
    row_term: NDArray  # (..., Lq), dA·A, which equals dO·O
    dS: NDArray
    dQ: NDArray
    dK: NDArray
    dbias: NDArray | None
    dsinks: NDArray | None


def forward(Q: NDArray, K: NDArray, V: NDArray, tables: Tables) -> ForwardSteps:
    k_shape, v_shape = K.shape, V.shape
    K, V = per_query_head(K, Q, tables), per_query_head(V, Q, tables)

    S = Q @ K.mT * tables.scale  # 1. how well each query matches each key
    cap_slope = 1.0
    if tables.softcap is not None:  # 2. squash the scores into ±softcap
        squashed = np.tanh(S / tables.softcap)
        S, cap_slope = tables.softcap * squashed, 1 - squashed**2
    S = np.where(tables.visible, S + tables.bias, -np.inf)  # 3. add the bias and hide keys

    with_sink = np.concatenate([S, tables.sinks], axis=-1)  # the sink is one more score, with no value
    A, A_sink = np.split(softmax(with_sink), [S.shape[-1]], axis=-1)  # 4. scores become weights
    O = (A * tables.keep) @ V  # 5. drop some weights, and average the values

    largest, total = row_statistics(with_sink)
    with np.errstate(divide="ignore"):
        lse = (largest + np.log(total))[..., 0]
    return ForwardSteps(Q, K, V, S, A, O, lse, A_sink, cap_slope, tables, k_shape, v_shape)


def backward(dO: NDArray, steps: ForwardSteps, dlse: NDArray | None = None) -> BackwardSteps:
    K, V, A, tables = steps.K, steps.V, steps.A, steps.tables
    sees_nothing = np.isneginf(steps.lse)[..., None]
    Q, dO = np.where(sees_nothing, 0, steps.Q), np.where(sees_nothing, 0, dO)  # such a row takes no part

    dV = (A * tables.keep).mT @ dO  # undoes 5
    dA = dO @ V.mT * tables.keep

    row_term = (dA * A).sum(axis=-1)  # undoes 4, the short way
    mean = (row_term if dlse is None else row_term - dlse)[..., None]  # ∂lse/∂S is A, so dlse adds A · dlse
    dS = np.where(tables.visible & ~sees_nothing, A * (dA - mean), 0)  # undoes 3
    dsinks = (steps.A_sink * (0 - mean)).sum(axis=(-2, -1))  # a sink has no value, so its dA is 0

    dproducts = dS * steps.cap_slope * tables.scale  # undoes 2, and the scale of 1
    dQ = dproducts @ K  # undoes 1
    dK = dproducts.mT @ Q

    return BackwardSteps(
        dV=sum_groups(dV, steps.v_shape),
        dA=dA,
        row_term=row_term,
        dS=dS,
        dQ=dQ,
        dK=sum_groups(dK, steps.k_shape),
        dbias=None if tables.bias_shape is None else sum_to_shape(dS, tables.bias_shape),
        dsinks=None if tables.sinks_shape is None else sum_to_shape(dsinks, tables.sinks_shape),
    )


def attention_forward(q: ArrayLike, k: ArrayLike, v: ArrayLike, **options: Unpack[Options]) -> ForwardSteps:
    """The forward pass, with the options of `attngrad.attention`. Half precision is widened to float32."""
    Q, K, V = as_floats(q), as_floats(k), as_floats(v)
    problem = prepare(NUMPY, Q, K, V, **options)
    tables = write_out(problem, Q.dtype, plain_tables=Q.ndim == 2)
    bias, sinks = options.get("bias"), options.get("sinks")
    tables = replace(
        tables,
        bias_shape=None if bias is None else np.shape(bias),
        sinks_shape=None if sinks is None else np.shape(sinks),
    )
    return forward(Q, K, V, tables)


def attention_backward(dout: ArrayLike, steps: ForwardSteps, *, dlse: ArrayLike | None = None) -> BackwardSteps:
    """The backward pass, from the gradient of O and, if it was used, of lse."""
    dO = as_floats(dout)
    check_like("dout", dO, steps.O.shape, "the output")
    if dlse is None:
        return backward(dO, steps)
    dlse = as_floats(dlse)
    check_like("dlse", dlse, steps.lse.shape, "lse")
    return backward(dO, steps, dlse)


def as_floats(x: ArrayLike) -> NDArray:
    """Lists and integers are welcome here, for examples worked by hand."""
    x = np.asarray(x)
    if x.dtype.kind in "iu":
        return x.astype(np.float64)
    return x.astype(wide_dtype(x.dtype)) if x.itemsize == 2 else x
