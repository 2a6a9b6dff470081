"""Which keys a tile of queries sees, so that hidden ones cost nothing and visible ones pay nothing for masking."""

import math
from typing import NamedTuple

from attngrad.cpu.compiler import compiled, inlined
from attngrad.cpu.host import LANES
from attngrad.cpu.ir.lanes import Real, count_lanes
from attngrad.cpu.ir.product import ROW_MULTIPLE
from attngrad.cpu.ir.tile import Pointer, Tile, pointer_at
from attngrad.cpu.kernel import round_up, take, take_tile
from attngrad.cpu.ndarray import INT8, INT32, INT64
from attngrad.cpu.plan import (
    BIAS,
    BIAS_SURVEY,
    KEY_ID_RANGES,
    KEY_IDS,
    KEY_MASK,
    MASK,
    MASK_SURVEY,
    OFFSETS,
    QUERY_IDS,
    QUERY_TILE,
    Plan,
    has,
    key_table,
    query_table,
)
from attngrad.cpu.table import Table, cell, read_rows

_FARTHEST = 2**61  # offsets are held to this, so that adding a window's bound cannot overflow
# What is known of each query tile: columns of View.tiles. The first six hold for the task, the rest for one key tile.
_ANY_FROM, _ALL_FROM, _ALL_TO, _ANY_TO, _LOWEST_ID, _HIGHEST_ID, _FIRST_KEY, _KEYS, _NEEDS = range(9)
# What a patch's scores need beyond the product.
NEEDS_RANGE, NEEDS_IDS, NEEDS_PADDING, NEEDS_MASK, NEEDS_BIAS = 1, 2, 4, 8, 16
_UNKNOWN, _HIDDEN, _NEUTRAL, _MIXED = range(4)  # a tile of a dense mask or bias


class View(NamedTuple):
    """A thread's scratch for what its block sees."""

    position: Pointer  # for each row
    first_key: Pointer  # for each row, int32
    end_key: Pointer
    query_ids: Pointer
    key_ids: Pointer  # for each key of the current tile
    is_real: Pointer  # for each key of the current tile, where there is a key_mask
    tiles: Tile
    spare: Tile  # (QUERY_TILE, key_tile), for a piece of the mask or bias


class Block(NamedTuple):
    head: int
    first_row: int
    rows: int
    tiles: int
    first_key: int  # the start of the first key tile that any row may see
    end_key: int


class Patch(NamedTuple):
    """The part of a key tile that one query tile sees. Its scores are held as (keys, rows): queries lie along lanes."""

    lane: int  # the first row, within the block
    rows: int
    first_key: int
    offset: int  # of first_key within the key tile
    keys: int  # a multiple of ROW_MULTIPLE, so it may pass the last key; 0 if nothing is seen
    needs: int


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
        take_tile(cursor, plan.block_tiles, _NEEDS + 1, INT64),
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
        for lane in range(tile * QUERY_TILE, min(rows, (tile + 1) * QUERY_TILE)):
            row = first_row + lane
            position = row // plan.group + plan.q_offset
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
            lowest_id, highest_id = min(lowest_id, segment), max(highest_id, segment)
        known = view.tiles[tile]
        known[_ANY_FROM], known[_ALL_FROM], known[_ALL_TO], known[_ANY_TO] = any_from, all_from, all_to, any_to
        known[_LOWEST_ID], known[_HIGHEST_ID] = lowest_id, highest_id
        block_from, block_to = min(block_from, any_from), max(block_to, any_to)
    for lane in range(rows, round_up(rows, LANES)):  # lanes with no query must still give finite numbers
        view.position[lane], view.first_key[lane], view.end_key[lane], view.query_ids[lane] = 0, 0, 0, 0
    if has(plan, KEY_IDS):
        lowest_id, highest_id, ranges = 2**63 - 1, -(2**63), key_table(plan, KEY_ID_RANGES, head)
        for tile in range(tiles):
            lowest_id = min(lowest_id, view.tiles[tile][_LOWEST_ID])
            highest_id = max(highest_id, view.tiles[tile][_HIGHEST_ID])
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


@compiled
def survey_keys(plan: Plan, view: View, block: Block, first_key: int) -> bool:
    """Work out each query tile's patch in the key tile at `first_key`. False if they are all empty."""
    keys = min(plan.key_tile, plan.keys - first_key)
    real_from, real_to, real_keys = first_key, first_key + keys, keys
    if has(plan, KEY_MASK):
        key_mask, real_from, real_to, real_keys = key_table(plan, KEY_MASK, block.head), real_to, real_from, 0
        for key in range(round_up(keys, ROW_MULTIPLE)):
            view.is_real[key] = key < keys and pointer_at(cell(key_mask, first_key + key, 0), INT8)[0] != 0
            if view.is_real[key]:
                real_from, real_to, real_keys = min(real_from, first_key + key), first_key + key + 1, real_keys + 1
    lowest_id, highest_id = 0, 0
    if has(plan, KEY_IDS):
        ranges, key_ids = key_table(plan, KEY_ID_RANGES, block.head), key_table(plan, KEY_IDS, block.head)
        lowest_id = read_word(ranges, first_key // plan.key_tile, 0)
        highest_id = read_word(ranges, first_key // plan.key_tile, 1)
        for key in range(round_up(keys, ROW_MULTIPLE)):
            view.key_ids[key] = read_word(key_ids, first_key + min(key, keys - 1), 0)

    anything = False
    for tile in range(block.tiles):
        known = view.tiles[tile]
        start, end = max(known[_ANY_FROM], real_from), min(known[_ANY_TO], real_to)
        known[_KEYS] = 0
        if start >= end or known[_LOWEST_ID] > highest_id or known[_HIGHEST_ID] < lowest_id:
            continue
        start, end = start & -ROW_MULTIPLE, round_up(end, ROW_MULTIPLE)
        needs = NEEDS_RANGE * (start < known[_ALL_FROM] or end > known[_ALL_TO])
        needs += NEEDS_IDS * (min(lowest_id, known[_LOWEST_ID]) < max(highest_id, known[_HIGHEST_ID]))
        needs += NEEDS_PADDING * (real_keys < keys)
        for array in MASK, BIAS:
            if has(plan, array) and start < end:
                verdict = _survey_dense(plan, view.spare, block, tile, first_key, array)
                needs += (NEEDS_MASK if array == MASK else NEEDS_BIAS) * (verdict == _MIXED)
                end = start if verdict == _HIDDEN else end
        known[_FIRST_KEY], known[_KEYS], known[_NEEDS] = start, end - start, needs
        anything |= start < end
    return anything


@compiled
def _survey_dense(plan: Plan, spare: Tile, block: Block, tile: int, first_key: int, array: int) -> int:
    """Whether a tile of the mask or bias hides all, changes nothing or is mixed. Heads that share it share this."""
    first_row, survey = block.first_row + tile * QUERY_TILE, MASK_SURVEY if array == MASK else BIAS_SURVEY
    memo = pointer_at(
        cell(key_table(plan, survey, block.head), first_row // QUERY_TILE, first_key // plan.key_tile), INT8
    )
    if has(plan, survey) and memo[0] != _UNKNOWN:
        return memo[0]
    table, keys = query_table(plan, array, block.head), min(plan.key_tile, plan.keys - first_key)
    rows = min(QUERY_TILE, plan.rows - first_row)
    if table.row_step == 0:
        rows = min(rows, plan.group if table.head_step else 1)
    hiding, neutral = (0.0, 1.0) if array == MASK else (-math.inf, 0.0)
    verdict, row = _MIXED, 0
    while row < rows:
        count = min(rows - row, 1 + (LANES - 1) * row)  # the first row alone tells a learned bias
        read_rows(spare, table, first_row + row, count, first_key, keys)
        first = spare[0][0]
        found = _HIDDEN if first == hiding else _NEUTRAL if first == neutral else _MIXED
        equal = -count * (round_up(keys, LANES) - keys) * (first == 0)  # the tile's padding is zeros
        for at in range(count):
            for column in range(0, keys, LANES):
                equal += count_lanes(spare[at, column] == first)
        verdict = found if equal == count * keys and (row == 0 or found == verdict) else _MIXED
        row = rows if verdict == _MIXED else row + count
    if has(plan, survey):
        memo[0] = verdict
    return verdict


@inlined
def patch_of(plan: Plan, view: View, block: Block, tile: int) -> Patch:
    """In the key tile that was last surveyed."""
    known, lane = view.tiles[tile], tile * QUERY_TILE
    first_key = known[_FIRST_KEY]
    offset = first_key & (plan.key_tile - 1)
    return Patch(lane, min(QUERY_TILE, block.rows - lane), first_key, offset, known[_KEYS], known[_NEEDS])
