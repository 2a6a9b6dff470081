"""A kernel is a compiled function `body(plan, like)` that every thread runs, claiming tasks until none is left.

`plan` is a NamedTuple of ints (addresses too) and floats, whose fields the body reads by name; `like` is a zero of the
dtype to compute in.
"""

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np

from attngrad.cpu.compiler import compiled, entry_point, inlined
from attngrad.cpu.host import LANES
from attngrad.cpu.ir.lanes import Real
from attngrad.cpu.ir.system import (
    atomic_add,
    atomic_load,
    atomic_store,
    flush_subnormals,
    malloc,
    record_at,
    restore_mode,
)
from attngrad.cpu.ir.tile import Pointer, Tile, address_of, pointer_at, size_of, tile_of
from attngrad.cpu.threads import parallel

CACHE_LINE = 64
# A launch's memory holds a cache line for each thread's count of claimed tasks, then these words, then the plan.
_NEXT_THREAD, _OUT_OF_MEMORY, _EXTRA_WORDS = 0, 1, 15
_HEADER = 2 * CACHE_LINE

_BODY: Any = None  # each variant of `_enter` has its own three
_RECORD: Any = None
_LIKE: Any = None


def _enter(launch: int) -> None:
    mode = flush_subnormals()
    _BODY(record_at(launch + _HEADER, _RECORD), _LIKE)
    restore_mode(mode)


def record_of(tuple_type: Any) -> tuple[Any, str]:
    """For a NamedTuple of ints and floats: the type that compiled code reads it as, and its `struct` format."""
    codes = {name: "d" if kind is float else "q" for name, kind in tuple_type.__annotations__.items()}
    return numba.from_dtype(np.dtype(list(codes.items()), align=True)), "".join(codes.values())


@functools.cache
def _build(body: Any, plan_type: Any, dtype: np.dtype) -> tuple[Any, str]:
    record, codes = record_of(plan_type)
    constants = {"_BODY": body, "_RECORD": record, "_LIKE": dtype.type(0)}
    label = f"{dtype} {body.__name__}"
    function = entry_point(_enter, numba.void(numba.int64), label, source=body.py_func, announce=True, **constants)
    return function, codes


@functools.cache
def _prepare(body: Any, plan_type: Any, dtype: np.dtype, threads: int, extra: int) -> tuple[Any, Any, Any]:
    function, codes = _build(body, plan_type, dtype)
    words = (threads * CACHE_LINE + _HEADER) // 8 + len(codes) + extra
    return function, ctypes.c_int64 * words, struct.Struct(f"q{codes}{extra}q").pack_into


def launch(body: Any, plan: Any, dtype: np.dtype, threads: int, extra: Sequence[int] = ()) -> None:
    """Run a kernel, compiling it at first. The caller keeps alive the arrays whose addresses it passes."""
    function, memory_type, pack_into = _prepare(body, plan.__class__, dtype, threads, len(extra))
    memory, start = memory_type(), threads * CACHE_LINE
    address = ctypes.addressof(memory) + start
    pack_into(memory, start + 8 * _EXTRA_WORDS, address + _HEADER + 8 * len(plan), *plan, *extra)
    parallel(function, address, threads)
    if wanted := memory[start // 8 + _OUT_OF_MEMORY]:
        raise MemoryError(f"the {body.__name__} kernel could not get {wanted:,} bytes for a thread")


@compiled
def claim_task(plan: Any, thread: int, shares: int, runs: int, run_length: int) -> int:
    """Each of `runs * run_length` tasks goes to one thread, and then all get -1.

    Whole runs are dealt into adjacent shares, no more of them than threads, and each share is claimed in order. A
    thread keeps to its own share, whose data its cache may hold, and then helps with whichever has most left.
    """
    counters, share = address_of(plan) - _HEADER - CACHE_LINE, thread % shares
    while share >= 0:
        task = share * runs // shares * run_length + atomic_add(counters - CACHE_LINE * share, 1)
        if task < (share + 1) * runs // shares * run_length:
            return task
        share, most = -1, 0
        for other in range(shares):
            size = ((other + 1) * runs // shares - other * runs // shares) * run_length
            left = size - atomic_load(counters - CACHE_LINE * other)
            if left > most:
                share, most = other, left
    return -1


@inlined
def claim_thread_number(plan: Any) -> int:
    return atomic_add(address_of(plan) - _HEADER + 8 * _NEXT_THREAD, 1)


@inlined
def extra_words(plan: Any) -> Pointer:
    """The `extra` of the launch."""
    return pointer_at(pointer_at(address_of(plan) - _HEADER, np.int64(0))[_EXTRA_WORDS], np.int64(0))


@inlined
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@inlined
def pitch_for(columns: int) -> int:
    """Whole lanes, and never a large power of two, whose rows would all compete for a few sets of the cache."""
    pitch = round_up(columns, LANES)
    return pitch if pitch % 128 else pitch + LANES


@inlined
def take(cursor: Pointer, count: int, like: Real) -> Pointer:
    """Carve numbers out of scratch memory, with room for lanes that start at the last of them."""
    start = cursor[0]
    cursor[0] += round_up((count + LANES) * size_of(like), CACHE_LINE)
    return pointer_at(start, like)


@compiled
def take_tile(cursor: Pointer, rows: int, columns: int, like: Real) -> Tile:
    """Carve a tile with whole lanes in both directions."""
    pitch = pitch_for(columns)
    return tile_of(take(cursor, round_up(rows, LANES) * pitch, like), pitch)


@compiled
def allocate(plan: Any, cursor: Pointer) -> int:
    """Scratch is carved twice. After the first time, from a cursor at 0, this gets that much memory and points the
    cursor at it. Returns what to `free`; 0 if there is no memory, which `launch` then reports."""
    memory = malloc(cursor[0] + CACHE_LINE)
    if not memory:
        atomic_store(address_of(plan) - _HEADER + 8 * _OUT_OF_MEMORY, cursor[0])
    cursor[0] = round_up(memory, CACHE_LINE)
    return memory
