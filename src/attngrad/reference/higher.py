"""Forward mode and second derivatives. A name with `t` in front is a tangent: the rate at which that value changes as
the inputs move in one direction. Each line is the product rule on a line of attention.py. Without options:

    tangent of the forward pass          tangent of the backward pass (the curvature)
    tS = (tQ Kᵀ + Q tKᵀ) · scale         tdV = tAᵀ dO + Aᵀ tdO,  tdA = tdO Vᵀ + dO tVᵀ
    tA = A ⊙ (tS - tS·A)                 tdS = tA ⊙ (dA - dA·A) + A ⊙ (tdA - tdA·A - dA·tA)
    tO = tA V + A tV                     tdQ = (tdS K + dS tK) · scale,  tdK = (tdSᵀ Q + dSᵀ tQ) · scale

With tdO = 0 the right column is the Hessian of dO·O times the direction. A Hessian is symmetric, so the same column
also sends a gradient back through the backward pass, or through the left column.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from attngrad.layout import sum_to_shape
from attngrad.problem import Gradients, Tangents
from attngrad.reference.attention import ForwardSteps, backward
from attngrad.reference.tables import per_query_head, sum_groups


@dataclass(frozen=True)
class TangentSteps:
    tQ: NDArray
    tK: NDArray  # one for each query head
    tV: NDArray  # one for each query head
    tproducts: NDArray  # of Q Kᵀ · scale
    tS: NDArray
    tA: NDArray
    tA_sink: NDArray
    tO: NDArray
    tlse: NDArray


def tangent(steps: ForwardSteps, tangents: Tangents) -> TangentSteps:
    Q, K, V, A, tables = steps.Q, steps.K, steps.V, steps.A, steps.tables
    sees_nothing = np.isneginf(steps.lse)[..., None]
    tQ = np.where(sees_nothing, 0, _or_zeros(tangents.q, Q))
    tK = per_query_head(_or_zeros(tangents.k, K), Q, tables)
    tV = per_query_head(_or_zeros(tangents.v, V), Q, tables)
    tsinks = 0 if tangents.sinks is None else tangents.sinks[..., None, None]

    takes_part = tables.visible & ~sees_nothing
    tproducts = np.where(takes_part, (tQ @ K.mT + Q @ tK.mT) * tables.scale, 0)
    tS = np.where(takes_part, steps.cap_slope * tproducts + _or_zeros(tangents.bias, A), 0)

    tlse = (A * tS).sum(axis=-1, keepdims=True) + steps.A_sink * tsinks  # ∂lse/∂S is A
    tA, tA_sink = A * (tS - tlse), steps.A_sink * (tsinks - tlse)  # A is exp(S - lse)
    tO = (tA * tables.keep) @ V + (A * tables.keep) @ tV
    return TangentSteps(tQ, tK, tV, tproducts, tS, tA, tA_sink, tO, tlse[..., 0])


def curvature(dO: NDArray, steps: ForwardSteps, tangents: Tangents, dlse: NDArray | None = None) -> Gradients:
    """The tangent of each gradient."""
    K, V, A, tables = steps.K, steps.V, steps.A, steps.tables
    back, moved = backward(dO, steps, dlse), tangent(steps, tangents)
    sees_nothing = np.isneginf(steps.lse)[..., None]
    Q, dO, tdO = (np.where(sees_nothing, 0, x) for x in (steps.Q, dO, _or_zeros(tangents.dout, dO)))

    tdV = (moved.tA * tables.keep).mT @ dO + (A * tables.keep).mT @ tdO
    tdA = (tdO @ V.mT + dO @ moved.tV.mT) * tables.keep

    mean = (back.row_term - _or_zeros(dlse, steps.lse))[..., None]
    tmean = ((tdA * A + back.dA * moved.tA).sum(axis=-1) - _or_zeros(tangents.dlse, steps.lse))[..., None]
    takes_part = tables.visible & ~sees_nothing
    tdS = np.where(takes_part, moved.tA * (back.dA - mean) + A * (tdA - tmean), 0)
    tdsinks = -(moved.tA_sink * mean + steps.A_sink * tmean).sum(axis=(-2, -1))

    tcap_slope: NDArray | float = 0.0
    if tables.softcap is not None:  # the slope is 1 - tanh², whose own slope is -2 tanh (1 - tanh²)
        squashed = np.tanh(Q @ K.mT * tables.scale / tables.softcap)
        tcap_slope = -2 * squashed * steps.cap_slope * moved.tproducts / tables.softcap
    dproducts = np.where(takes_part, back.dS * steps.cap_slope * tables.scale, 0)
    tdproducts = np.where(takes_part, (tdS * steps.cap_slope + back.dS * tcap_slope) * tables.scale, 0)

    return Gradients(
        q=tdproducts @ K + dproducts @ moved.tK,
        k=sum_groups(tdproducts.mT @ Q + dproducts.mT @ moved.tQ, steps.k_shape),
        v=sum_groups(tdV, steps.v_shape),
        bias=None if tables.bias_shape is None else sum_to_shape(tdS, tables.bias_shape),
        sinks=None if tables.sinks_shape is None else sum_to_shape(tdsinks, tables.sinks_shape),
    )


def _or_zeros(array: NDArray | None, like: NDArray) -> NDArray:
    return np.zeros_like(like) if array is None else array
