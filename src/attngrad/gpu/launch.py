"""Starts kernels: the choice of tiles, the spans that they walk and the grid."""

import functools
import math
from typing import Any

import torch
import triton

from attngrad.gpu import tiles
from attngrad.gpu.arithmetic import INTERPRETED
from attngrad.gpu.call import Call, batch_shape, describe, table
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
        self.call = describe(problem, None) if problem.seed is None else _with_dropout(problem)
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
                return _start(kernel, programs, call, *arguments, spans, size, step, num_warps=warps, num_stages=stages)
            except triton.OutOfResources:
                if choice is ladder[-1]:
                    raise

    def _spans_for(self, of_keys: bool, size: int) -> Any:
        problem, call = self.problem, self.call
        per_token = [
            x for x in (problem.key_mask, problem.query_ids, problem.key_ids, problem.offsets) if x is not None
        ]
        if not per_token and problem.mask is None:
            return None
        if (of_keys, size) not in self._spans:
            heads = 1 if problem.mask is None else problem.mask.shape[-3]
            own, other = (call.keys, call.queries) if of_keys else (call.queries, call.keys)
            blocks = _blocks(own.length, size)
            spans = problem.q.new_empty((*call.batch_shape, heads, blocks, 4), dtype=torch.int32)
            self._spans[of_keys, size] = found = table(spans)
            _start(find_spans, spans.numel() // 4, call, own, other, found, heads, of_keys, size)
        return self._spans[of_keys, size]


def _with_dropout(problem: Problem) -> Call:
    settings, q, k = problem[:3]
    seed: Any = problem.seed
    batch, (heads, queries, _), keys = batch_shape(q), q.shape[-3:], k.shape[-2]
    query_words = q.new_empty((*batch, heads, 2, queries), dtype=torch.uint32).mT
    key_words = q.new_empty((*[1] * len(batch), 1, keys, 1), dtype=torch.uint32)
    call = describe(problem, (query_words, key_words))
    seeds = table(seed[(..., *[None] * (len(batch) - seed.ndim))], "")
    programs = math.prod(batch) * heads * _blocks(max(queries, keys), _HASH_BLOCK)
    entries = math.prod(batch[seed.ndim :])
    _start(
        hash_tokens, programs, call, call.dropout, seeds, entries, settings.query_start, settings.key_start, _HASH_BLOCK
    )
    return call


def _blocks(length: int, size: int) -> int:
    return -(-length // size)


def _start(kernel: Any, programs: int, *arguments: Any, **options: int) -> None:
    if programs:
        kernel[(programs,)](*arguments, enable_fp_fusion=False, **options)  # see arithmetic.py
