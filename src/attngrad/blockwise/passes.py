"""The tangent and curvature passes for GPUs: the formulas of reference/higher.py, on one block of queries at a time.

A block holds whole rows, so it makes its own softmax and does not depend on how the fused kernel rounded its scores.
"""

from typing import Any

import torch
from torch import Tensor

from attngrad.blockwise.blocks import Block, blocks, per_query_head
from attngrad.problem import Gradients, Problem, Tangents


def tangent(
    problem: Problem, wide_out: Tensor, statistics: Tensor, tangents: Tangents, tout: Tensor, tlse: Tensor
) -> None:
    with torch.autocast(tout.device.type, enabled=False):
        K, V, tK, tV = _keys_and_values(problem, tangents)
        for block in blocks(problem, K):
            _, tA, _, moved_lse = _tangent_of_weights(problem, tangents, block, K, tK)
            keys, keep = block.keys, block.keep
            tout[..., block.rows, :] = (tA * keep) @ V[..., keys, :] + (block.A * keep) @ tV[..., keys, :]
            tlse[..., block.rows] = moved_lse[..., 0]


def curvature(
    problem: Problem,
    wide_out: Tensor,
    statistics: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    tangents: Tangents,
    tout: Tensor,
    tlse: Tensor,
    tgrads: Gradients,
) -> None:
    scale, softcap = problem.settings.scale, problem.settings.softcap
    with torch.autocast(tout.device.type, enabled=False):
        all_K, all_V, all_tK, _ = by_key = _keys_and_values(problem, tangents)
        tdK, tdV = torch.zeros_like(all_K), torch.zeros_like(all_V)
        tdbias, tdsinks = (None if x is None else tout.new_zeros(x.shape) for x in (tgrads.bias, tgrads.sinks))
        for block in blocks(problem, all_K):
            rows, keys, A, keep = block.rows, block.keys, block.A, block.keep
            K, V, tK, tV = (x[..., keys, :] for x in by_key)
            Q, tQ = block.of_rows(problem.q), block.of_rows(_or_zeros(tangents.q, problem.q))
            dO, tdO = block.of_rows(dout), block.of_rows(_or_zeros(tangents.dout, dout))
            tproducts, tA, tA_sink, _ = _tangent_of_weights(problem, tangents, block, all_K, all_tK)

            dA, tdA = dO @ V.mT * keep, (tdO @ V.mT + dO @ tV.mT) * keep
            mean = _row_sums(dA * A) - _or_zeros(dlse, tlse)[..., rows, None]
            tmean = _row_sums(tdA * A + dA * tA) - _or_zeros(tangents.dlse, tlse)[..., rows, None]
            dproducts = (A * (dA - mean)).where(block.takes_part, 0)
            tdproducts = tdS = (tA * (dA - mean) + A * (tdA - tmean)).where(block.takes_part, 0)
            if softcap is not None:
                squashed = block.squashed.where(block.takes_part, 0)
                tdproducts = (tdS - dproducts * tproducts * squashed * (2 / softcap)) * (1 - squashed**2)
                dproducts = dproducts * (1 - squashed**2)

            tgrads.q[..., rows, :] = (tdproducts @ K + dproducts @ tK) * scale
            tdK[..., keys, :] += (tdproducts.mT @ Q + dproducts.mT @ tQ) * scale
            tdV[..., keys, :] += (tA * keep).mT @ dO + (A * keep).mT @ tdO
            if tdbias is not None:
                part = block.of_scores(tdbias)
                part += tdS.sum_to_size(part.shape)
            if tdsinks is not None:
                tdsinks -= (tA_sink * mean + block.A_sink * tmean).sum(dim=(-2, -1)).sum_to_size(tdsinks.shape)

        key_heads = problem.k.shape[-3]
        groups = key_heads, problem.q.shape[-3] // max(key_heads, 1)
        sums = tdK.unflatten(-3, groups).sum(dim=-3), tdV.unflatten(-3, groups).sum(dim=-3), tdbias, tdsinks
        for target, value in zip(tgrads[1:], sums, strict=True):
            if target is not None:
                target.copy_(value)


def _keys_and_values(problem: Problem, tangents: Tangents) -> list[Tensor]:
    arrays = problem.k, problem.v, _or_zeros(tangents.k, problem.k), _or_zeros(tangents.v, problem.v)
    return [per_query_head(problem, array) for array in arrays]


def _tangent_of_weights(problem: Problem, tangents: Tangents, block: Block, K: Tensor, tK: Tensor) -> tuple[Any, ...]:
    """tproducts, tA, tA_sink and tlse."""
    Q, tQ = block.of_rows(problem.q), block.of_rows(_or_zeros(tangents.q, problem.q))
    tproducts = (tQ @ K[..., block.keys, :].mT + Q @ tK[..., block.keys, :].mT) * problem.settings.scale
    tS = tproducts * (1 - block.squashed**2)
    if tangents.bias is not None:
        tS += block.of_scores(tangents.bias)
    tS = tS.where(block.takes_part, 0)
    tsinks = 0 if tangents.sinks is None else tangents.sinks[..., None, None].to(K.dtype)
    tlse = _row_sums(block.A * tS) + block.A_sink * tsinks
    return tproducts.where(block.takes_part, 0), block.A * (tS - tlse), block.A_sink * (tsinks - tlse), tlse


def _row_sums(table: Tensor) -> Tensor:
    return table.sum(dim=-1, keepdim=True)


def _or_zeros(array: Tensor | None, like: Tensor) -> Tensor:
    return like.new_zeros(()).expand(like.shape) if array is None else array
