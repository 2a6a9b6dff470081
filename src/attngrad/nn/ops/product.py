"""Matrix products, on the attention kernel's tile product.

A task is one block of a result. It walks the depth in slabs; for each it copies narrow panels of b, which stay close at
hand while the block's rows of a pass over them. Several products of one shape share a launch.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from attngrad.cpu.compiler import compiled, inlined
from attngrad.cpu.host import HAS_BFLOAT16_DOT, LANES
from attngrad.cpu.ir.lanes import Real
from attngrad.cpu.ir.product import add_product, set_product
from attngrad.cpu.ir.storage import BFLOAT16, SIZE_BITS, STORAGE
from attngrad.cpu.ir.system import free, local_word
from attngrad.cpu.ir.tile import Pointer, Tile, part, pointer_at, size_of, tile_of, transposed
from attngrad.cpu.kernel import allocate, claim_task, claim_thread_number, extra_words, launch, take_tile
from attngrad.cpu.ndarray import describe
from attngrad.cpu.table import Table, read_rows, write_rows
from attngrad.cpu.threads import thread_count
from attngrad.cpu.tiles import pair_columns, pair_rows, transpose
from attngrad.layout import wide_dtype

# (a, b): a is (rows, depth) and b (depth, columns), each dense or the transpose of a dense matrix.
Factors: TypeAlias = tuple[NDArray, NDArray]

_BLOCK_ROWS, _BLOCK_COLUMNS, _SLAB, _PANEL = 384, 768, 256, 48
_CLASHING_PITCH = 1024  # rows this far apart compete for a few sets of the cache, and are worth copying
_WORK_A_THREAD = 2**19  # multiply-adds that repay waking one
_A, _B, _C, _ROW, _TERM_WORDS = range(5)  # the ids of a product's arrays; its row is 0 if it has none


class _Products(NamedTuple):
    results: int
    terms: int  # products that add up to each result
    a_transposed: int
    b_transposed: int
    storage: int
    paired: int  # whether the CPU's bfloat16 dot product is used
    rows: int
    depth: int
    columns: int
    block_rows: int
    block_columns: int
    tasks: int
    threads: int


def matmul(a: NDArray, b: NDArray, row: NDArray | None = None) -> NDArray:
    """a @ b + row."""
    return _launch([(a, b)], [row], summed=False)[0]


def matmuls(factors: Sequence[Factors], rows: Sequence[NDArray | None] | None = None) -> list[NDArray]:
    """a @ b + row for each pair."""
    rows = rows or [None] * len(factors)
    if _alike(factors):
        return _launch(factors, rows, summed=False)
    return [matmul(a, b, row) for (a, b), row in zip(factors, rows, strict=True)]


def sum_of_matmuls(factors: Sequence[Factors]) -> NDArray:
    if _alike(factors):
        return _launch(factors, [None] * len(factors), summed=True)[0]
    left, right = zip(*factors, strict=True)
    return matmul(np.concatenate(left, axis=1), np.concatenate(right))


def _alike(factors: Sequence[Factors]) -> bool:
    return len({(a.shape, a.strides, b.shape, b.strides) for a, b in factors}) == 1


def _launch(factors: Sequence[Factors], added_rows: Sequence[NDArray | None], summed: bool) -> list[NDArray]:
    (a, b), count = factors[0], len(factors)
    (rows, depth), columns, dtype = a.shape, b.shape[1], a.dtype
    results = [(np.empty if depth else np.zeros)((rows, columns), dtype) for _ in range(1 if summed else count)]
    if a.size and b.size:
        words: list[int] = []
        for index, ((left, right), row) in enumerate(zip(factors, added_rows, strict=True)):
            words += id(left), id(right), id(results[0 if summed else index]), 0 if row is None else id(row)
        terms, transposes = count // len(results), (not a.flags.c_contiguous, not b.flags.c_contiguous)
        plan = _plan(len(results), terms, transposes, STORAGE[dtype], (rows, depth, columns), thread_count())
        launch(product, plan, wide_dtype(dtype), plan.threads, words)
    return results


@functools.lru_cache(256)
def _plan(
    results: int, terms: int, transposes: tuple[bool, bool], storage: int, shape: tuple[int, int, int], threads: int
) -> _Products:
    """Chooses the blocks that end soonest: large ones copy less, and equal ones share out well."""
    rows, depth, columns = shape
    threads = min(threads, 1 + results * terms * max(rows, LANES) * depth * columns // _WORK_A_THREAD)

    def sizes(whole: int, largest: int) -> set[int]:
        fewest = -(-whole // largest)
        return {-(-whole // (count * LANES)) * LANES for count in range(fewest, fewest + 2 * threads)}

    def tasks(height: int, width: int) -> int:
        return results * -(-rows // height) * -(-columns // width)

    def cost(block: tuple[int, int]) -> int:
        height, width = block  # a number takes about as long to copy as to use 12 or 16 times
        return -(-tasks(height, width) // threads) * (height * width + 12 * height + 16 * width)

    blocks = ((height, width) for height in sizes(rows, _BLOCK_ROWS) for width in sizes(columns, _BLOCK_COLUMNS))
    block, paired = min(blocks, key=cost), HAS_BFLOAT16_DOT and storage == BFLOAT16
    count = tasks(*block)
    return _Products(results, terms, *transposes, storage, paired, *shape, *block, count, min(threads, count))


class _Block(NamedTuple):
    top: int
    rows: int
    left: int
    columns: int


class _Scratch(NamedTuple):
    a: Tile
    b: Tile
    c: Tile
    spare: Tile


@compiled
def product(plan: _Products, like: Real) -> None:
    thread, cursor = claim_thread_number(plan), local_word()
    _carve(plan, cursor, like)
    memory = allocate(plan, cursor)
    if not memory:
        return
    scratch, across = _carve(plan, cursor, like), -(-plan.columns // plan.block_columns)
    while True:
        task = claim_task(plan, thread, plan.threads, plan.tasks, 1)
        if task < 0:
            break
        place, result = task // plan.results, task % plan.results
        top, left = place // across * plan.block_rows, place % across * plan.block_columns
        block = _Block(top, min(plan.block_rows, plan.rows - top), left, min(plan.block_columns, plan.columns - left))
        _fill_block(plan, part(tile_of(extra_words(plan), _TERM_WORDS), result, 0), block, scratch)
    free(memory)


@compiled
def _carve(plan: _Products, cursor: Pointer, like: Real) -> _Scratch:
    slab = min(_SLAB, plan.depth)
    a_rows, a_columns = (slab, plan.block_rows) if plan.a_transposed else (plan.block_rows, slab)
    return _Scratch(
        take_tile(cursor, a_rows, a_columns, like),
        take_tile(cursor, slab, _PANEL, like),
        take_tile(cursor, plan.block_rows, plan.block_columns, like),
        take_tile(cursor, LANES, slab, like),
    )


@compiled
def _fill_block(plan: _Products, terms: Tile, block: _Block, scratch: _Scratch) -> None:
    top, rows, left, columns = block
    result, row = terms[0][_C], terms[0][_ROW]
    in_place = _needs_no_copy(plan, block, scratch.c) and columns % LANES == 0
    c = part(_tile(result, plan.columns, scratch.c), top, left) if in_place else scratch.c
    if row:
        read_rows(c, _table(row, 0), top, rows, left, columns)
    for term in range(plan.terms):
        for start in range(0, plan.depth, _SLAB):
            depth = min(_SLAB, plan.depth - start)
            a = _slab_of_a(plan, terms[term][_A], block, start, depth, scratch.a)
            adding = (row | term | start) != 0  # c holds the row, an earlier term or an earlier slab
            for column in range(0, columns, _PANEL):
                width = min(_PANEL, columns - column)
                _copy_panel_of_b(plan, terms[term][_B], start, depth, left + column, width, scratch)
                _multiply(plan, part(c, 0, column), a, scratch.b, (rows, depth, width), adding)
    if not in_place:
        write_rows(_table(result, plan.columns), c, top, rows, left, columns, False)


@inlined
def _needs_no_copy(plan: _Products, block: _Block, like: Any) -> bool:
    return plan.storage == size_of(like) and block.rows % LANES == 0


@compiled
def _slab_of_a(plan: _Products, a: int, block: _Block, start: int, depth: int, copy: Tile) -> Tile:
    if plan.a_transposed:
        if _needs_no_copy(plan, block, copy) and plan.rows % _CLASHING_PITCH:
            return part(_tile(a, plan.rows, copy), start, block.top)
        read_rows(copy, _table(a, plan.rows), start, depth, block.top, block.rows)
        pair_rows(copy, depth, block.rows, plan.paired)
        return copy
    if _needs_no_copy(plan, block, copy):
        return part(_tile(a, plan.depth, copy), block.top, start)
    read_rows(copy, _table(a, plan.depth), block.top, block.rows, start, depth)
    return pair_columns(copy, copy, block.rows, depth, plan.paired)


@compiled
def _copy_panel_of_b(plan: _Products, b: int, start: int, depth: int, left: int, width: int, scratch: _Scratch) -> None:
    if plan.b_transposed:
        for column in range(0, width, LANES):
            read_rows(scratch.spare, _table(b, plan.depth), left + column, min(LANES, width - column), start, depth)
            transpose(part(scratch.b, 0, column), scratch.spare, LANES, depth)
    else:
        read_rows(scratch.b, _table(b, plan.columns), start, depth, left, width)
    pair_rows(scratch.b, depth, width, plan.paired)


@inlined
def _multiply(plan: _Products, c: Tile, a: Tile, b: Tile, shape: tuple[int, int, int], adding: bool) -> None:
    if plan.a_transposed and adding:
        add_product(c, transposed(a), b, shape, 1, plan.paired)
    elif plan.a_transposed:
        set_product(c, transposed(a), b, shape, 1, plan.paired)
    elif adding:
        add_product(c, a, b, shape, 1, plan.paired)
    else:
        set_product(c, a, b, shape, 1, plan.paired)


@inlined
def _tile(array: int, pitch: int, like: Any) -> Tile:
    return tile_of(pointer_at(describe(array)[0], like), pitch)


@inlined
def _table(array: int, pitch: int) -> Table:
    address, storage, _, _ = describe(array)
    size = storage & SIZE_BITS
    return Table(address, storage, 1, 0, pitch * size, size)
