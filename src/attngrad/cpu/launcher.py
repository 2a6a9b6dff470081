"""Turns a problem into a plan: how its work is cut up and shared out, and where its arrays lie."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from attngrad import dropout
from attngrad.cpu.host import HAS_BFLOAT16_DOT, LANES
from attngrad.cpu.ir.storage import BFLOAT16, STORAGE
from attngrad.cpu.kernel import CACHE_LINE, launch
from attngrad.cpu.plan import QUERY_TILE, Plan
from attngrad.cpu.threads import thread_count
from attngrad.layout import wide_dtype
from attngrad.problem import Array, Problem, Settings

KEY_TILE = 128
_UNBOUNDED = 2**62 - 2**32
_SMALLEST_CAP, _LARGEST_CAP = 1e-30, 1e30  # these and their inverses fit float32, and going further changes nothing
_BLOCK_BYTES = 2**18  # of Q and dO in a block: with their copies and dQ they stay in the second cache level
_WORK_A_THREAD = 2**19  # multiply-adds that repay waking one
_SMALL_TABLE = 2048  # scores
_TASKS_A_THREAD = 6  # enough that threads finish at about the same time


def make_plan(problem: Problem) -> tuple[Plan, int]:
    """The plan, for a problem that has queries, and the number of threads to run it on."""
    q, seed_axes = problem.q, 0 if problem.seed is None else problem.seed.ndim
    return _plan(problem.settings, q.shape, problem.v.shape, q.dtype, seed_axes, thread_count())


@functools.lru_cache(maxsize=64)
def _plan(
    settings: Settings, q_shape: tuple, v_shape: tuple, dtype: np.dtype, seed_axes: int, most_threads: int
) -> tuple[Plan, int]:
    *batch, query_heads, queries, key_size = q_shape
    key_heads, keys, value_size = v_shape[-3:]
    heads, group = math.prod(batch) * key_heads, query_heads // key_heads
    rows, sizes = queries * group, key_size + value_size
    worth = heads * max(rows, LANES) * keys * sizes // _WORK_A_THREAD
    threads = max(min(most_threads, worth), 1)

    tiles = -(-rows // QUERY_TILE)
    blocks = -(-tiles // max(_BLOCK_BYTES // (QUERY_TILE * max(sizes, 128) * max(dtype.itemsize, 4)), 1))
    if threads > 1:  # a long block reuses each key tile more, so shorten it only as far as sharing the work needs
        blocks = max(blocks, min(-(-_TASKS_A_THREAD * threads // heads), tiles // 2), min(-(-threads // heads), tiles))
    block_tiles = -(-tiles // blocks)
    plan = Plan(
        len(batch),
        key_heads,
        heads,
        group,
        rows,
        keys,
        key_size,
        value_size,
        settings.scale,
        0.0 if settings.softcap is None else min(max(settings.softcap, _SMALLEST_CAP), _LARGEST_CAP),
        _UNBOUNDED if settings.left is None else settings.left,
        _UNBOUNDED if settings.right is None else settings.right,
        settings.q_offset,
        dropout.threshold(settings.dropout),
        dropout.keep_factor(settings.dropout),
        settings.query_start,
        settings.key_start,
        math.prod(batch[seed_axes:]),
        HAS_BFLOAT16_DOT and rows > LANES and STORAGE[dtype] == BFLOAT16,
        _longest_sum(queries, keys, dtype),
        KEY_TILE,
        block_tiles,
        -(-tiles // block_tiles),
        min(threads, heads),
    )
    return plan, threads


def _longest_sum(queries: int, keys: int, dtype: np.dtype) -> int:
    """A chain of additions loses accuracy as it grows, and past 128 terms its factor leaves the cache.

    For one query or a small table, the plain formula's BLAS sums across the lanes, and only short chains match it.
    """
    return 16 if dtype.itemsize > 2 and (queries == 1 or queries * keys <= _SMALL_TABLE) else 128


def run(
    body: Any,
    plan: Plan,
    threads: int,
    problem: Problem,
    statistics: Array,
    own: Sequence[Array | None],
    shared: int = 0,
    counters: int = 0,
) -> None:
    """Launch an attention kernel, with that many shared numbers and counters."""
    wide = wide_dtype(problem.q.dtype)
    common = (np.empty(shared + CACHE_LINE, wide), np.zeros(counters, np.int64)) if counters else (None, None)
    arrays = (*_problem_arrays(problem, plan), statistics, *common, *own)
    words = [0 if array is None else id(array) for array in arrays]
    launch(body, plan, wide, min(threads, plan.heads * plan.blocks * plan.splits), words)


def _problem_arrays(problem: Problem, plan: Plan) -> tuple[Array | None, ...]:
    """In the order of the names in plan.py."""
    _, q, k, v, bias, sinks, alibi, mask, key_mask, query_ids, key_ids, offsets, seed = problem
    return (
        q,
        k,
        v,
        bias,
        None if sinks is None else sinks[..., None, None],
        None if alibi is None else alibi[..., None, None],
        mask,
        None if key_mask is None else key_mask[..., None, :, None],
        None if query_ids is None else _words(query_ids)[..., None, :, None],
        None if key_ids is None else _words(key_ids)[..., None, :, None],
        None if offsets is None else _words(offsets)[..., None, :, None],
        None if seed is None else _words(seed).reshape(seed.shape + (1,) * (q.ndim - seed.ndim)),
        None if key_ids is None else _id_ranges(_words(key_ids), plan.key_tile)[..., None, :, :],
        None if bias is None else _survey(bias, plan),
        None if mask is None else _survey(mask, plan),
    )


def _words(integers: Array) -> Array:
    return np.require(integers, np.int64, "A")


def _id_ranges(ids: Array, key_tile: int) -> Array:
    """For each key tile: its lowest id, its highest, the highest up to it and the lowest from it on."""
    starts = np.arange(0, ids.shape[-1], key_tile)
    lowest, highest = np.minimum.reduceat(ids, starts, axis=-1), np.maximum.reduceat(ids, starts, axis=-1)
    from_here_on = np.minimum.accumulate(lowest[..., ::-1], axis=-1)[..., ::-1]
    return np.stack([lowest, highest, np.maximum.accumulate(highest, axis=-1), from_here_on], axis=-1)


def _survey(table: Array, plan: Plan) -> Array | None:
    """A byte for each tile of a dense mask or bias. One that is constant along an axis is quick to read anyway."""
    *outer, queries, keys = (size if stride else 1 for size, stride in zip(table.shape, table.strides, strict=True))
    if queries == 1 or keys == 1:
        return None
    outer[-1] = min(outer[-1], plan.key_heads)
    return np.zeros((*outer, -(-plan.rows // QUERY_TILE), -(-plan.keys // plan.key_tile)), np.int8)
