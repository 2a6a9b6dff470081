"""`Table`: a matrix in the caller's memory, of any dtype and strides. Only this file touches the caller's floats."""

from typing import NamedTuple

import numpy as np

from attngrad.cpu.compiler import compiled, inlined
from attngrad.cpu.host import LANES
from attngrad.cpu.ir.lanes import lane_numbers
from attngrad.cpu.ir.prefetch import BATCH
from attngrad.cpu.ir.storage import SIZE_BITS, read_lanes, read_number, write
from attngrad.cpu.ir.tile import Pointer, Tile, part, store, transpose_square
from attngrad.cpu.kernel import CACHE_LINE, round_up, take

_MOST_LINES = 4096  # a quarter of a small second-level cache
_SHORT_ROW = 4  # lines; such rows are listed a vector of rows at a time, and longer ones fetch better in order


class Table(NamedTuple):
    """Steps are in bytes. With grouped heads, row r is token r // group of the group's head r % group."""

    address: int
    storage: int
    group: int
    head_step: int
    row_step: int
    column_step: int


@inlined
def cell(table: Table, row: int, column: int) -> int:
    """The address of one number."""
    address = table.address + column * table.column_step
    if table.group == 1:
        return address + row * table.row_step
    token = row // table.group
    return address + token * table.row_step + (row - token * table.group) * table.head_step


@inlined
def _in_whole_lanes(table: Table, columns: int) -> int:
    """How many of a row's numbers can move as vectors."""
    return columns & -LANES if table.column_step == table.storage & SIZE_BITS else 0


@inlined
def _in_whole_squares(table: Table, rows: int, columns: int) -> tuple[int, int]:
    """How many rows and columns of a table that is stored by columns can move as transposed squares."""
    size = table.storage & SIZE_BITS
    by_columns = table.group == 1 and table.row_step == size and table.column_step != size and table.column_step != 0
    return (rows & -LANES, columns & -LANES) if by_columns else (0, 0)


@compiled
def read_rows(tile: Tile, table: Table, first_row: int, rows: int, first_column: int, columns: int) -> None:
    """Copy part of a table into a tile, with zeros up to whole lanes in both directions."""
    storage, step, whole = table.storage, table.column_step, _in_whole_lanes(table, columns)
    square_rows, square_columns = _in_whole_squares(table, rows, columns)
    for column in range(0, square_columns, LANES):
        for row in range(0, square_rows, LANES):
            square, start = part(tile, row, column), cell(table, first_row + row, first_column + column)
            for line in range(LANES):
                square[line, 0] = read_lanes(start + line * step, storage, tile)
            transpose_square(square, square)
    for row in range(rows):
        start = cell(table, first_row + row, first_column)
        for column in range(0, whole, LANES):
            tile[row, column] = read_lanes(start + column * step, storage, tile)
        done = square_columns if row < square_rows else whole
        if done < columns:
            tile[row, (columns - 1) & -LANES] = 0
            repeated = columns & -LANES if step == 0 else 0  # as in the gradient of a sum
            for column in range(0, repeated, LANES):
                tile[row, column] = read_number(start, storage, tile)
            for column in range(done + repeated, columns):
                tile[row][column] = read_number(start + column * step, storage, tile)
    for row in range(rows, round_up(rows, LANES)):
        for column in range(0, columns, LANES):
            tile[row, column] = 0


@compiled
def write_rows(
    table: Table, tile: Tile, first_row: int, rows: int, first_column: int, columns: int, adding: int
) -> None:
    """Copy a tile into part of a table, or add it to what is there."""
    storage, step, whole = table.storage, table.column_step, _in_whole_lanes(table, columns)
    square_rows, square_columns = _in_whole_squares(table, 0 if adding else rows, columns)
    for column in range(0, square_columns, LANES):
        for row in range(0, square_rows, LANES):
            square, start = part(tile, row, column), cell(table, first_row + row, first_column + column)
            transpose_square(square, square)
            for line in range(LANES):
                write(start + line * step, storage, square[line, 0])
            transpose_square(square, square)
    for row in range(rows):
        start = cell(table, first_row + row, first_column)
        for column in range(0, whole, LANES):
            at, lanes = start + column * step, tile[row, column]
            write(at, storage, lanes + read_lanes(at, storage, tile) if adding else lanes)
        for column in range(square_columns if row < square_rows else whole, columns):
            at, number = start + column * step, tile[row][column]
            write(at, storage, number + read_number(at, storage, tile) if adding else number)


@inlined
def take_lines(cursor: Pointer) -> Pointer:
    """Room for the stack of ir/prefetch.py. Set its count before use."""
    return take(cursor, BATCH + _MOST_LINES, np.int64(0))


@compiled
def expect_rows(lines: Pointer, table: Table, first_row: int, rows: int, first_column: int, columns: int) -> None:
    """Put part of a table on the stack of lines to fetch."""
    if table.column_step != table.storage & SIZE_BITS or table.row_step == 0 or columns <= 0:
        return
    count, span = max(lines[0], 0), columns * table.column_step
    if table.group == 1 and table.row_step == span:  # one run of memory
        span, rows = span * rows, min(rows, 1)
    short = table.group == 1 and span <= _SHORT_ROW * CACHE_LINE
    while short and rows >= LANES and count + LANES * (_SHORT_ROW + 1) <= _MOST_LINES:
        rows -= LANES
        start = cell(table, first_row + rows, first_column)
        slack = CACHE_LINE - 1 if table.row_step % CACHE_LINE else start % CACHE_LINE
        for offset in range(0, span + slack, CACHE_LINE):
            store(lines, BATCH + count, lane_numbers() * table.row_step + (start + offset))
            count += LANES
    for row in range(rows - 1, -1, -1):
        start = cell(table, first_row + row, first_column)
        top = (start + span - 1) & -CACHE_LINE
        fresh = min((top - start + 2 * CACHE_LINE - 1) // CACHE_LINE, _MOST_LINES - count)
        for line in range(0, fresh, LANES):
            store(lines, BATCH + count + line, lane_numbers() * -CACHE_LINE + (top - line * CACHE_LINE))
        count += fresh
    lines[0] = count
