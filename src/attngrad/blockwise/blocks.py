"""A call cut into blocks of whole query rows, with each block's weights made in PyTorch operations."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attngrad import dropout
from attngrad.problem import Problem

BLOCK_SCORES = 2**24  # enough to keep a GPU busy; a float32 table of them takes 67 MB


class Block(NamedTuple):
    """Some queries and the keys within their window. The names are those of the reference."""

    rows: slice
    keys: slice
    takes_part: Tensor  # the key is visible, and the query sees something
    sees_something: Tensor  # (..., rows, 1)
    A: Tensor
    A_sink: Tensor  # (..., rows, 1)
    squashed: Any  # the soft cap's tanh, or 0
    keep: Any  # dropout's factors, or 1

    def of_scores(self, table: Tensor) -> Tensor:
        return _cut(table, self.rows, self.keys)

    def of_rows(self, array: Tensor) -> Tensor:
        """The block's part of a (..., Lq, D) array, widened. A query that sees nothing takes no part."""
        return array[..., self.rows, :].to(self.A.dtype).where(self.sees_something, 0)


def per_query_head(problem: Problem, array: Tensor) -> Tensor:
    """An array like k or v, widened, with zeros for padding and a head for each query head."""
    array = array.to(torch.promote_types(problem.q.dtype, torch.float32))
    if problem.key_mask is not None:
        array = array.where(problem.key_mask[..., None, :, None], 0)
    group = problem.q.shape[-3] // max(array.shape[-3], 1)
    return array if group == 1 else array.repeat_interleave(group, dim=-3)


def blocks(problem: Problem, K: Tensor) -> Iterator[Block]:
    settings, (*heads, queries, _), key_count = problem.settings, problem.q.shape, K.shape[-2]
    step = max(1, BLOCK_SCORES // max(1, math.prod(heads) * key_count))
    for start in range(0, queries, step):
        stop, first, end = min(start + step, queries), 0, key_count
        if problem.offsets is None and settings.left is not None:
            first = min(max(start + settings.q_offset - settings.left, 0), key_count)
        if problem.offsets is None and settings.right is not None:
            end = min(max(stop + settings.q_offset + settings.right, first), key_count)
        yield _block(problem, K, slice(start, stop), slice(first, end))


def _block(problem: Problem, K: Tensor, rows: slice, keys: slice) -> Block:
    settings = problem.settings
    position = _numbers(rows, K)[:, None] + settings.q_offset
    if problem.offsets is not None:
        position = position + _cut(problem.offsets[..., None, :, None], rows, keys).long()
    ahead = _numbers(keys, K) - position

    S = problem.q[..., rows, :].to(K.dtype) @ K[..., keys, :].mT * settings.scale
    squashed: Any = 0
    if settings.softcap is not None:
        squashed = torch.tanh(S / settings.softcap)
        S = settings.softcap * squashed
    if problem.bias is not None:
        S += _cut(problem.bias, rows, keys)
    if problem.alibi is not None:
        S -= problem.alibi[..., None, None].to(K.dtype) * ahead.abs()
    visible = _visible(problem, ahead, rows, keys)

    sinks = S.new_full((*S.shape[:-1], 1), -math.inf)
    if problem.sinks is not None:
        sinks[...] = problem.sinks[..., None, None]
    with_sink = torch.cat([S.where(visible, -math.inf), sinks], dim=-1)
    sees_something = with_sink.amax(dim=-1, keepdim=True) != -math.inf
    weights = with_sink.softmax(dim=-1).where(sees_something, 0)
    keep = _kept(problem, rows, keys).to(K.dtype) * dropout.keep_factor(settings.dropout) if settings.dropout else 1
    return Block(
        rows, keys, visible & sees_something, sees_something, weights[..., :-1], weights[..., -1:], squashed, keep
    )


def _visible(problem: Problem, ahead: Tensor, rows: slice, keys: slice) -> Tensor:
    settings, visible = problem.settings, torch.ones_like(ahead, dtype=torch.bool)
    if settings.left is not None:
        visible &= -ahead <= settings.left
    if settings.right is not None:
        visible &= ahead <= settings.right
    if problem.key_mask is not None:
        visible = visible & problem.key_mask[..., None, None, keys]
    if problem.query_ids is not None and problem.key_ids is not None:
        visible = visible & (problem.query_ids[..., None, rows, None] == problem.key_ids[..., None, None, keys])
    return visible if problem.mask is None else visible & _cut(problem.mask, rows, keys)


def _cut(table: Tensor, rows: slice, keys: slice) -> Tensor:
    """A view of a table whose last two axes may broadcast."""
    return table[..., slice(None) if table.shape[-2] == 1 else rows, slice(None) if table.shape[-1] == 1 else keys]


def _numbers(span: slice, like: Tensor) -> Tensor:
    return torch.arange(span.start, span.stop, device=like.device)


def _kept(problem: Problem, rows: slice, keys: slice) -> Tensor:
    """A block of `attngrad.dropout.kept`, in signed integers: PyTorch has little arithmetic on unsigned ones."""
    q, settings, seed = problem.q, problem.settings, torch.as_tensor(problem.seed)
    numbered = q.shape[seed.ndim : -3]
    entries = _numbers(slice(0, math.prod(numbered)), q).reshape(*numbered, 1, 1, 1)
    stream = _absorb(_absorb(0, seed[(..., *[None] * entries.ndim)]), entries)
    head = _absorb(stream, _numbers(slice(0, q.shape[-3]), q)[:, None, None])
    row = _absorb(head, _numbers(rows, q)[:, None] + settings.query_start)
    key = _absorb(0, _numbers(keys, q) + settings.key_start)
    x = (row.int() ^ key.int()) * _signed(dropout.DRAW_FIRST)
    x = (x ^ _shifted(x, 16) ^ (row >> 32).int()) * _signed(dropout.DRAW_SECOND)
    # With the top bit flipped, signed numbers are in the order of the unsigned ones.
    return (x ^ -(2**31)) >= dropout.threshold(settings.dropout) - 2**31


def _absorb(state: Tensor | int, number: Tensor) -> Tensor:
    x = state + (number + 1) * _signed(dropout.INCREMENT)
    x = (x ^ _shifted(x, 30)) * _signed(dropout.MIX_FIRST)
    x = (x ^ _shifted(x, 27)) * _signed(dropout.MIX_SECOND)
    return x ^ _shifted(x, 31)


def _shifted(x: Tensor, bits: int) -> Tensor:
    """A right shift that brings in zeros."""
    return (x >> bits) & (2 ** (8 * x.itemsize - bits) - 1)


def _signed(constant: np.unsignedinteger) -> int:
    return int(constant.view(f"i{constant.itemsize}"))
