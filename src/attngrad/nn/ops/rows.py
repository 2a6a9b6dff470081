"""Runs a formula for one row over all the rows of some arrays.

A formula is `formula(settings, row, width, arrays)`. `arrays` holds a pointer to that row of each array, in the wide
dtype and in whole lanes: to the array itself where it is so already, and else to a copy padded with zeros. One kernel
does that for all formulas and calls them by address, so that each is quick to compile.
"""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from attngrad.cpu.compiler import compiled, entry_point, inlined
from attngrad.cpu.host import LANES
from attngrad.cpu.ir.lanes import Real
from attngrad.cpu.ir.storage import SIZE_BITS, read_lanes, read_number, write
from attngrad.cpu.ir.system import call_address, free, local_word, record_at
from attngrad.cpu.ir.tile import Pointer, Tile, address_of, load, pointer_at, size_of, store, tile_of
from attngrad.cpu.kernel import (
    allocate,
    claim_task,
    claim_thread_number,
    extra_words,
    launch,
    record_of,
    round_up,
    take,
)
from attngrad.cpu.ndarray import describe
from attngrad.cpu.threads import thread_count
from attngrad.layout import wide_dtype

FLAT_WIDTH = 1024  # an element-wise formula takes its arrays as rows of this many, and a shorter last one
_TASK_SIZE = 16384  # numbers of each array
_LEAST_ROWS = 8  # in a task, so that sums by task are small beside the arrays

# How an array is used.
SCRATCH = 0  # a spare row; the array itself is never touched
READ, WRITE = 1, 2  # row by row
UPDATE = READ | WRITE
SAME_ROW = READ | 4  # it is one row, the same for all
SUMS = UPDATE | 8  # it has a row of sums for each task

# A launch's words are the uses, the settings, and for each group of arrays these, then each array's id.
_FIRST_TASK, _END_TASK, _SIZE, _ARRAYS = range(4)
_SETTINGS, _ROW, _WIDTH, _POINTERS, _FRAME_WORDS = 0, 1, 2, 3, 9  # the words that a formula is called with


class NoSettings(NamedTuple):
    pass


class _Rows(NamedTuple):
    formula: int  # an address
    arrays: int  # in a group
    groups_at: int
    width: int
    task_rows: int
    tasks: int
    threads: int


def row_kernel(*uses: int) -> Callable[[Any], Callable[..., None]]:
    """Turns a formula into `run(settings, width, *groups)`, where a group is a tuple with an array for each use.

    A group's first array sets its size, and the first group's the dtype to compute in.
    """

    def build(formula: Any) -> Callable[..., None]:
        def run(settings: Any, width: int, *groups: Sequence[NDArray], threads: int | None = None) -> None:
            dtype = wide_dtype(groups[0][0].dtype)
            function, layout = _compile(formula, settings.__class__, len(uses), dtype)
            words, tasks = [*uses, *memoryview(layout.pack(*settings)).cast("q")], 0
            groups_at = len(words)
            for group in groups:
                first, size = tasks, group[0].size
                tasks += task_count(size, width)
                words += first, tasks, size, *map(id, group)
            if threads := min(threads or thread_count(), tasks):
                plan = _Rows(function.address, len(uses), groups_at, width, _task_rows(width), tasks, threads)
                launch(layers, plan, dtype, threads, words)

        return run

    return build


def sums_by_task(x: NDArray) -> NDArray:
    """The array for SUMS over x's rows. Tasks, unlike threads, always get the same rows."""
    width = x.shape[-1]
    return np.zeros((task_count(x.size, width), width), wide_dtype(x.dtype))


def task_count(size: int, width: int) -> int:
    return -(-size // (_task_rows(width) * width))


def _task_rows(width: int) -> int:
    return max(_TASK_SIZE // width, _LEAST_ROWS)


_FORMULA: Any = None  # each variant of `_enter` has its own four
_RECORD: Any = None
_LIKE: Any = None
_COUNT = 0


def _enter(address: int) -> None:
    frame = pointer_at(address, address)
    arrays = (
        pointer_at(frame[_POINTERS], _LIKE),
        pointer_at(frame[_POINTERS + 1], _LIKE),
        pointer_at(frame[_POINTERS + 2], _LIKE),
        pointer_at(frame[_POINTERS + 3], _LIKE),
        pointer_at(frame[_POINTERS + 4], _LIKE),
        pointer_at(frame[_POINTERS + 5], _LIKE),
    )
    _FORMULA(record_at(frame[_SETTINGS], _RECORD), frame[_ROW], frame[_WIDTH], arrays[:_COUNT])


@functools.cache
def _compile(formula: Any, settings_type: Any, count: int, dtype: np.dtype) -> tuple[Any, struct.Struct]:
    record, codes = record_of(settings_type)
    constants = {"_FORMULA": inlined(formula), "_RECORD": record, "_LIKE": dtype.type(0), "_COUNT": count}
    label = f"{dtype}{formula.__name__}"
    function = entry_point(_enter, numba.void(numba.int64), label, source=formula, announce=False, **constants)
    return function, struct.Struct(codes)


@compiled
def layers(plan: _Rows, like: Real) -> None:
    thread, cursor, pitch = claim_thread_number(plan), local_word(), round_up(plan.width, LANES)
    take(cursor, _FRAME_WORDS, thread)
    take(cursor, plan.arrays * pitch, like)
    memory = allocate(plan, cursor)
    if not memory:
        return
    frame, copies = take(cursor, _FRAME_WORDS, thread), tile_of(take(cursor, plan.arrays * pitch, like), pitch)
    uses = extra_words(plan)
    frame[_SETTINGS] = address_of(uses) + 8 * plan.arrays
    groups = tile_of(pointer_at(address_of(uses) + 8 * plan.groups_at, uses), _ARRAYS + plan.arrays)
    index = 0
    while True:
        task = claim_task(plan, thread, plan.threads, plan.tasks, 1)
        if task < 0:
            break
        if task < groups[index][_FIRST_TASK]:
            index = 0
        while task >= groups[index][_END_TASK]:
            index += 1
        _run_task(plan, groups[index], task - groups[index][_FIRST_TASK], frame, copies)
    free(memory)


@compiled
def _run_task(plan: _Rows, group: Pointer, task: int, frame: Pointer, copies: Tile) -> None:
    uses = extra_words(plan)
    for row in range(task * plan.task_rows, (task + 1) * plan.task_rows):
        width = min(plan.width, group[_SIZE] - row * plan.width)
        if width <= 0:
            return
        frame[_ROW], frame[_WIDTH], copied = row, width, False
        for index in range(plan.arrays):
            address, storage = _locate(plan, group, index, task, row)
            if uses[index] != SCRATCH and storage == size_of(copies) and width % LANES == 0:
                frame[_POINTERS + index] = address
                continue
            frame[_POINTERS + index], copied = address_of(copies[index]), True
            if uses[index] & READ:
                _widen(copies[index], address, storage, width)
        call_address(plan.formula, address_of(frame))
        for index in range(plan.arrays if copied else 0):
            if uses[index] & WRITE and frame[_POINTERS + index] == address_of(copies[index]):
                address, storage = _locate(plan, group, index, task, row)
                _narrow(address, storage, copies[index], width)


@inlined
def _locate(plan: _Rows, group: Pointer, index: int, task: int, row: int) -> tuple[int, int]:
    use, (address, storage, _, _) = extra_words(plan)[index], describe(group[_ARRAYS + index])
    row = 0 if use == SAME_ROW else task if use == SUMS else row
    return address + row * plan.width * (storage & SIZE_BITS), storage


@compiled
def _widen(row: Pointer, address: int, storage: int, count: int) -> None:
    size, whole = storage & SIZE_BITS, count & -LANES
    for at in range(0, whole, LANES):
        store(row, at, read_lanes(address + at * size, storage, row))
    if whole < count:
        store(row, whole, 0)
        for at in range(whole, count):
            row[at] = read_number(address + at * size, storage, row)


@compiled
def _narrow(address: int, storage: int, row: Pointer, count: int) -> None:
    size, whole = storage & SIZE_BITS, count & -LANES
    for at in range(0, whole, LANES):
        write(address + at * size, storage, load(row, at))
    for at in range(whole, count):
        write(address + at * size, storage, row[at])
