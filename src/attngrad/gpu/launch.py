"""Starts kernels: the choice of tiles, the spans that they walk and the grid."""

import functools
import math
from typing import Any

import torch
import triton
from torch import Tensor

from attngrad import dropout
from attngrad.gpu import tiles
from attngrad.gpu.arithmetic import INTERPRETED
from attngrad.gpu.call import Dropout, batch_shape, describe, table
from attngrad.gpu.pattern import hash_tokens
from attngrad.gpu.spans import find_spans
from attngrad.problem import Problem

_HASH_BLOCK = 512


@functools.cache
def architecture(device: torch.device) -> int:
    """The compute capability, as in sm_90. The interpreter takes Hopper's tiles."""
    if INTERPRETED:
        return 90
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


class Launcher:
    """Runs the kernels of one pass over one problem."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.call = describe(problem, None if problem.seed is None else _hash_tokens(problem, problem.seed))
        self._spans: dict[tuple[bool, int], Any] = {}

    def run(self, kernel: Any, matrices: int, *arguments: Any, owns: str) -> None:
        """One program for each block of the "queries" or "keys", or each tile of "scores", of so many matrices."""
        call, q, v = self.call, self.problem.q, self.problem.v
        busy = any(option is not None for option in (call.bias, call.mask, call.dropout, call.softcap, call.alibi))
        head_size = max(q.shape[-1], v.shape[-1])
        ladder = tiles.choices(kernel.__name__, architecture(q.device), q.element_size(), head_size, busy)
        for choice in ladder:
            size, step, warps, stages = choice
            programs = matrices * _blocks((call.keys if owns == "keys" else call.queries).length, size)
            if owns == "scores":
                programs *= _blocks(call.keys.length, step)
            try:
                spans = self._spans_for(owns == "keys", size)
                _start(kernel, programs, call, *arguments, spans, size, step, num_warps=warps, num_stages=stages)
                return
            except triton.OutOfResources:
                if choice is ladder[-1]:
                    raise

    def _spans_for(self, of_keys: bool, size: int) -> Any:
        call, mask = self.call, self.problem.mask
        if all(array is None for array in (mask, call.keys.real, call.keys.ids, call.queries.offsets)):
            return None
        if (of_keys, size) not in self._spans:
            own, other = (call.keys, call.queries) if of_keys else (call.queries, call.keys)
            own_mask = table(mask.mT) if of_keys and mask is not None else call.mask
            shape = (*call.batch_shape, 1 if mask is None else mask.shape[-3], _blocks(own.length, size))
            spans = self._spans[of_keys, size] = table(self.problem.q.new_empty((*shape, 4), dtype=torch.int32))
            _start(find_spans, math.prod(shape), own, other, own_mask, spans, call.batch_shape, shape[-2], size)
        return self._spans[of_keys, size]


def _hash_tokens(problem: Problem, seed: Tensor) -> Dropout:
    settings, q, k = problem[:3]
    batch, (heads, queries, _), keys = batch_shape(q), q.shape[-3:], k.shape[-2]
    words = Dropout(
        table(q.new_empty((*batch, heads, 2, queries), dtype=torch.uint32).mT),
        table(q.new_empty((*[1] * len(batch), keys), dtype=torch.uint32), "r"),
        dropout.threshold(settings.dropout) - 2**31,
        dropout.keep_factor(settings.dropout),
    )
    seeds = table(seed[(..., *[None] * (len(batch) - seed.ndim))], "")
    programs = math.prod(batch) * heads * _blocks(max(queries, keys), _HASH_BLOCK)
    counts = batch, heads, math.prod(batch[seed.ndim :]), queries, keys
    _start(hash_tokens, programs, words, seeds, *counts, settings.query_start, settings.key_start, _HASH_BLOCK)
    return words


def _blocks(length: int, size: int) -> int:
    return -(-length // size)


def _start(kernel: Any, programs: int, *arguments: Any, **options: int) -> Any:
    """Returns the compiled kernel. arithmetic.py says why fusion is off."""
    return kernel[(programs,)](*arguments, enable_fp_fusion=False, **options) if programs else None
