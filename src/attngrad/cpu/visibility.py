"""The range of keys that each row of a block sees, and the extremes of those ranges in each query tile."""

from typing import NamedTuple

from attngrad.cpu.compiler import compiled, inlined
from attngrad.cpu.host import LANES
from attngrad.cpu.ir.lanes import Real
from attngrad.cpu.ir.tile import Pointer, Tile, pointer_at
from attngrad.cpu.kernel import round_up, take, take_tile
from attngrad.cpu.ndarray import INT32, INT64
from attngrad.cpu.plan import (
    KEY_ID_RANGES,
    KEY_IDS,
    OFFSETS,
    QUERY_IDS,
    QUERY_TILE,
    Plan,
    has,
    key_table,
    query_table,
)
from attngrad.cpu.table import Table, cell

_FARTHEST = 2**61  # offsets are held to this, so that adding a window's bound cannot overflow
HALF_TILE = QUERY_TILE // 2
# The columns of View.tiles: where the keys that any or all of a tile's rows see begin and end, and so on.
ANY_FROM, ALL_FROM, ALL_TO, ANY_TO, FIRST_HALF_TO, SECOND_HALF_FROM, LOWEST_ID, HIGHEST_ID = range(8)


class View(NamedTuple):
    """A thread's scratch for what its block sees."""

    position: Pointer  # for each row
    first_key: Pointer  # for each row, int32
    end_key: Pointer
    query_ids: Pointer
    key_ids: Pointer  # for each key of the current tile
    is_real: Pointer  # for each key of the current tile, where there is a key_mask
    tiles: Tile
    patches: Tile  # a row for each patch of the current key tile; a query tile has up to three
    spare: Tile  # (QUERY_TILE, key_tile), for a piece of the mask or bias


class Block(NamedTuple):
    head: int
    first_row: int
    rows: int
    tiles: int
    first_key: int  # the start of the first key tile that any row may see
    end_key: int


@inlined
def take_view(cursor: Pointer, plan: Plan, like: Real) -> View:
    rows = plan.block_tiles * QUERY_TILE
    return View(
        take(cursor, rows, INT64),
        take(cursor, rows, INT32),
        take(cursor, rows, INT32),
        take(cursor, rows, INT64),
        take(cursor, plan.key_tile, INT64),
        take(cursor, plan.key_tile, INT32),
        take_tile(cursor, plan.block_tiles, LANES, INT64),
        take_tile(cursor, 3 * plan.block_tiles, LANES, INT64),
        take_tile(cursor, QUERY_TILE, plan.key_tile, like),
    )


@inlined
def read_word(table: Table, row: int, column: int) -> int:
    return pointer_at(cell(table, row, column), INT64)[0]


@compiled
def open_block(plan: Plan, view: View, head: int, index: int) -> Block:
    """Work out the range of keys and the id of each row, and their extremes in each query tile."""
    first_row = index * plan.block_tiles * QUERY_TILE
    rows = min(plan.block_tiles * QUERY_TILE, plan.rows - first_row)
    offsets, query_ids = query_table(plan, OFFSETS, head), query_table(plan, QUERY_IDS, head)
    tiles, block_from, block_to = (rows + QUERY_TILE - 1) // QUERY_TILE, plan.keys, 0
    for tile in range(tiles):
        any_from, all_from, all_to, any_to, lowest_id, highest_id = plan.keys, 0, plan.keys, 0, 2**63 - 1, -(2**63)
        first_half_to, second_half_from = 0, plan.keys
        for lane in range(tile * QUERY_TILE, min(rows, (tile + 1) * QUERY_TILE)):
            row = first_row + lane
            position = (row // plan.group if plan.group > 1 else row) + plan.q_offset
            if has(plan, OFFSETS):
                position += min(max(read_word(offsets, row, 0), -_FARTHEST), _FARTHEST)
            first = min(max(position - plan.left, 0), plan.keys)
            end = min(max(position + plan.right + 1, 0), plan.keys)
            segment = read_word(query_ids, row, 0) if has(plan, QUERY_IDS) else 0
            view.position[lane], view.query_ids[lane] = position, segment
            view.first_key[lane], view.end_key[lane] = first, end
            all_from, all_to = max(all_from, first), min(all_to, end)
            if first < end:
                any_from, any_to = min(any_from, first), max(any_to, end)
                if lane & HALF_TILE:
                    second_half_from = min(second_half_from, first)
                else:
                    first_half_to = any_to
            lowest_id, highest_id = min(lowest_id, segment), max(highest_id, segment)
        known = view.tiles[tile]
        known[ANY_FROM], known[ALL_FROM], known[ALL_TO], known[ANY_TO] = any_from, all_from, all_to, any_to
        known[FIRST_HALF_TO], known[SECOND_HALF_FROM] = first_half_to, second_half_from
        known[LOWEST_ID], known[HIGHEST_ID] = lowest_id, highest_id
        block_from, block_to = min(block_from, any_from), max(block_to, any_to)
    for lane in range(rows, round_up(rows, LANES)):  # lanes with no query must still give finite numbers
        view.position[lane], view.first_key[lane], view.end_key[lane], view.query_ids[lane] = 0, 0, 0, 0
    if has(plan, KEY_IDS):
        lowest_id, highest_id, ranges = 2**63 - 1, -(2**63), key_table(plan, KEY_ID_RANGES, head)
        for tile in range(tiles):
            lowest_id = min(lowest_id, view.tiles[tile][LOWEST_ID])
            highest_id = max(highest_id, view.tiles[tile][HIGHEST_ID])
        # Key ids need not be sorted, so their ranges come with the highest so far and the lowest from there on.
        block_from = max(block_from, _first_at_least(plan, ranges, 2, lowest_id) * plan.key_tile)
        if highest_id < 2**63 - 1:
            block_to = min(block_to, _first_at_least(plan, ranges, 3, highest_id + 1) * plan.key_tile)
    return Block(head, first_row, rows, tiles, block_from // plan.key_tile * plan.key_tile, block_to)


@compiled
def _first_at_least(plan: Plan, ranges: Table, column: int, segment: int) -> int:
    """Bisect a rising column that has a row for each key tile."""
    low, high = 0, (plan.keys + plan.key_tile - 1) // plan.key_tile
    while low < high:
        middle = (low + high) >> 1
        low, high = (low, middle) if read_word(ranges, middle, column) >= segment else (middle + 1, high)
    return low
