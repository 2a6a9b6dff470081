"""The options of a call, written out as full tables so that the formulas need only `+`, `*` and `where`."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike, NDArray

from attngrad import dropout
from attngrad.problem import Problem


@dataclass(frozen=True)
class Tables:
    scale: float
    softcap: float | None
    visible: NDArray  # (..., Lq, Lk), bool
    real_keys: NDArray  # (..., Lk, 1), False for padding
    bias: NDArray  # (..., Lq, Lk), with ALiBi's penalty
    sinks: NDArray  # (..., Lq, 1), -inf for no sink
    keep: NDArray  # (..., Lq, Lk), 0 where dropout removes a weight and 1 / (1 - rate) elsewhere
    bias_shape: tuple[int, ...] | None  # the shapes that their gradients take
    sinks_shape: tuple[int, ...] | None


def write_out(problem: Problem, dtype: DTypeLike, plain_tables: bool = False) -> Tables:
    """With `plain_tables`, the only head's axis is left out."""
    settings = problem.settings
    rows, keys = problem.q.shape[:-1], problem.k.shape[-2]
    position = np.arange(rows[-1])[:, None] + settings.q_offset
    if problem.offsets is not None:
        position = position + problem.offsets.astype(np.int64)[..., None, :, None]
    ahead = np.arange(keys) - position  # how far each key lies after each query

    real_keys = np.ones(keys, bool) if problem.key_mask is None else problem.key_mask[..., None, :]
    visible = real_keys[..., None, :]
    if settings.left is not None:
        visible = visible & (-ahead <= settings.left)
    if settings.right is not None:
        visible = visible & (ahead <= settings.right)
    if problem.query_ids is not None and problem.key_ids is not None:
        visible = visible & (problem.query_ids[..., None, :, None] == problem.key_ids[..., None, None, :])
    if problem.mask is not None:
        visible = visible & problem.mask

    bias = np.zeros((), dtype) if problem.bias is None else problem.bias.astype(dtype)
    if problem.alibi is not None:
        bias = bias - problem.alibi.astype(dtype)[..., None, None] * np.abs(ahead).astype(dtype)
    sinks = np.asarray(-np.inf if problem.sinks is None else problem.sinks[..., None, None]).astype(dtype)
    keep = np.asarray(dropout.kept(problem) * dropout.keep_factor(settings.dropout) if settings.dropout else 1, dtype)

    def spread(table: NDArray, shape: tuple[int, ...]) -> NDArray:
        table = np.broadcast_to(table, shape)
        return table[0] if plain_tables else table

    return Tables(
        scale=settings.scale,
        softcap=settings.softcap,
        visible=spread(visible, (*rows, keys)),
        real_keys=spread(real_keys[..., None], (*rows[:-1], keys, 1)),
        bias=spread(bias, (*rows, keys)),
        sinks=spread(sinks, (*rows, 1)),
        keep=spread(keep, (*rows, keys)),
        bias_shape=None if problem.bias is None else problem.bias.shape,
        sinks_shape=None if problem.sinks is None else problem.sinks.shape,
    )


def per_query_head(x: NDArray, Q: NDArray, tables: Tables) -> NDArray:
    """An array like K or V, with each head repeated for every query head in its group, and zeros for padding."""
    if x.shape[:-2] != Q.shape[:-2]:
        x = np.repeat(x, Q.shape[-3] // x.shape[-3], axis=-3)
    return np.where(tables.real_keys, x, 0)  # padding may hold NaN, and 0 · NaN is NaN


def sum_groups(gradient: NDArray, shape: tuple[int, ...]) -> NDArray:
    """Undoes `per_query_head`: a key head collects the gradient of every query head that read it."""
    if gradient.shape == shape:
        return gradient
    return gradient.reshape(*shape[:-2], gradient.shape[-3] // shape[-3], *shape[-2:]).sum(axis=-3)
