"""A call as the kernels take it. Triton compiles a copy of a kernel for each set of fields that are None.

Each tuple ends with a constant (to Triton, any integer that is 1 is one). Triton 3.6 records an inner tuple's
constants only on meeting a later constant in the outer tuple, and otherwise takes them for None in loops.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from attngrad.problem import Problem

_INT32, _INT64 = tl.constexpr(tl.int32), tl.constexpr(tl.int64)


class Table(NamedTuple):
    """A tensor as one matrix for each batch entry and head. A stride is 0 where it broadcasts."""

    pointer: Any
    batch: tuple[int, ...]
    head: int
    row: int
    column: int
    index_type: tl.constexpr  # wide enough for an offset within one matrix


class Side(NamedTuple):
    """The queries or the keys. Token i stands at position start + i + offsets[i]."""

    length: int
    start: int
    offsets: Table | None
    ids: Table | None
    real: Table | None  # False for padding
    # A token meets those of the other side from this far before its position to this far after. None is no bound.
    before: int | None
    after: int | None
    end: int = 1


class Dropout(NamedTuple):
    query_words: Table  # (..., Lq, 2)
    key_words: Table  # (..., Lk)
    threshold: int  # less 2³¹, so that every rate is an int32 and shares one compiled kernel
    factor: float
    end: int = 1


class Call(NamedTuple):
    batch_shape: tuple[int, ...]
    heads: int
    group: int  # query heads for each key head
    key_size: tl.constexpr
    value_size: tl.constexpr
    tf32: tl.constexpr
    q: Table
    k: Table
    v: Table
    queries: Side
    keys: Side
    scale: float  # divided by the soft cap, if there is one
    softcap: float | None
    bias: Table | None
    alibi: Table | None
    sinks: Table | None
    mask: Table | None
    dropout: Dropout | None
    end: int = 1


def table(tensor: Tensor | None, axes: str = "hrc") -> Any:
    """`axes` names those that follow the batch axes, out of head, row and column."""
    if tensor is None:
        return None
    if tensor.is_neg() or tensor._is_zerotensor():  # their memory does not hold their values
        tensor = tensor.clone()
    shape = tensor.shape
    strides = [stride if size > 1 else 0 for size, stride in zip(shape, tensor.stride(), strict=True)]
    column = strides.pop() if "c" in axes else 0
    row = strides.pop() if "r" in axes else 0
    head = strides.pop() if "h" in axes else 0
    extent = (column * shape[-1] if column else 0) + (row * shape[-2 if "c" in axes else -1] if row else 0)
    return Table(tensor, tuple(strides) or (0,), head, row, column, _INT32 if extent < 2**31 else _INT64)


def describe(problem: Problem, dropout: Dropout | None) -> Call:
    settings, q, k, v = problem[:4]
    left, right = (None if bound is None else min(bound, 2**31 - 1) for bound in (settings.left, settings.right))
    query_ids, key_ids = problem.query_ids, problem.key_ids
    if query_ids is not None and key_ids is not None and query_ids.dtype != key_ids.dtype:
        query_ids, key_ids = query_ids.long(), key_ids.long()
    # Scalars reach a kernel as float32, where the cap and its reciprocal must both stay finite.
    softcap = None if settings.softcap is None else min(max(settings.softcap, 2.0**-60), 2.0**60)
    return Call(
        batch_shape=batch_shape(q),
        heads=q.shape[-3],
        group=q.shape[-3] // max(k.shape[-3], 1),
        key_size=tl.constexpr(k.shape[-1]),
        value_size=tl.constexpr(v.shape[-1]),
        tf32=tl.constexpr(q.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"),
        q=table(q),
        k=table(k),
        v=table(v),
        queries=Side(
            q.shape[-2], settings.q_offset, table(problem.offsets, "r"), table(query_ids, "r"), None, left, right
        ),
        keys=Side(k.shape[-2], 0, None, table(key_ids, "r"), table(problem.key_mask, "r"), right, left),
        scale=float(settings.scale if softcap is None else settings.scale / softcap),
        softcap=None if softcap is None else float(softcap),
        bias=table(problem.bias),
        alibi=table(problem.alibi, "h"),
        sinks=table(problem.sinks, "h"),
        mask=table(problem.mask),
        dropout=dropout,
    )


def batch_shape(tensor: Tensor) -> tuple[int, ...]:
    """Kernels see at least one batch axis."""
    return tuple(tensor.shape[:-3]) or (1,)
