"""Cuts a key tile into patches, so that hidden keys cost nothing and visible ones pay nothing for masking."""

import math
from typing import NamedTuple

from attngrad.cpu.compiler import compiled, inlined
from attngrad.cpu.host import LANES
from attngrad.cpu.ir.lanes import count_lanes
from attngrad.cpu.ir.product import ROW_MULTIPLE
from attngrad.cpu.ir.tile import Tile, pointer_at
from attngrad.cpu.kernel import round_up
from attngrad.cpu.ndarray import INT8
from attngrad.cpu.plan import (
    BIAS,
    BIAS_SURVEY,
    KEY_ID_RANGES,
    KEY_IDS,
    KEY_MASK,
    MASK,
    MASK_SURVEY,
    QUERY_TILE,
    Plan,
    has,
    key_table,
    query_table,
)
from attngrad.cpu.table import cell, read_rows
from attngrad.cpu.visibility import (
    ALL_FROM,
    ALL_TO,
    ANY_FROM,
    ANY_TO,
    FIRST_HALF_TO,
    HALF_TILE,
    HIGHEST_ID,
    LOWEST_ID,
    SECOND_HALF_FROM,
    Block,
    View,
    read_word,
)

# What a patch's scores need beyond the product.
NEEDS_RANGE, NEEDS_IDS, NEEDS_PADDING, NEEDS_MASK, NEEDS_BIAS = 1, 2, 4, 8, 16
_UNKNOWN, _HIDDEN, _NEUTRAL, _MIXED = range(4)  # a tile of a dense mask or bias
_WORTH_A_PATCH = 24  # keys


class Patch(NamedTuple):
    """Keys that a query tile, or half of one, sees. Its scores are held as (keys, rows): queries lie along lanes."""

    lane: int  # the first row, within the block
    rows: int
    first_key: int
    offset: int  # of first_key within the key tile
    keys: int  # a multiple of ROW_MULTIPLE, so it may pass the last key
    needs: int


@compiled
def survey_keys(plan: Plan, view: View, block: Block, first_key: int) -> int:
    """List the block's patches in the key tile at `first_key`, by rising query tile. Returns how many there are."""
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

    count = 0
    for tile in range(block.tiles):
        known = view.tiles[tile]
        start, end = max(known[ANY_FROM], real_from), min(known[ANY_TO], real_to)
        if start >= end or known[LOWEST_ID] > highest_id or known[HIGHEST_ID] < lowest_id:
            continue
        needs = NEEDS_IDS * (min(lowest_id, known[LOWEST_ID]) < max(highest_id, known[HIGHEST_ID]))
        if needs:  # leave out other documents at either end
            while start < end and not known[LOWEST_ID] <= view.key_ids[start - first_key] <= known[HIGHEST_ID]:
                start += 1
            while start < end and not known[LOWEST_ID] <= view.key_ids[end - 1 - first_key] <= known[HIGHEST_ID]:
                end -= 1
        needs += NEEDS_PADDING * (real_keys < keys)
        for array in MASK, BIAS:
            if has(plan, array) and start < end:
                verdict = _survey_dense(plan, view.spare, block, tile, first_key, array)
                needs += (NEEDS_MASK if array == MASK else NEEDS_BIAS) * (verdict == _MIXED)
                end = start if verdict == _HIDDEN else end
        if start < end:
            count = _list_patches(view, block, tile, start & -ROW_MULTIPLE, round_up(end, ROW_MULTIPLE), needs, count)
    return count


@compiled
def _list_patches(view: View, block: Block, tile: int, start: int, end: int, needs: int, count: int) -> int:
    """Keys that only one half of the tile's rows sees, as along a causal diagonal, get a patch of that half."""
    known, lane = view.tiles[tile], tile * QUERY_TILE
    rows, shared_from, shared_to = min(QUERY_TILE, block.rows - lane), start, end
    if rows > HALF_TILE:
        if min(known[SECOND_HALF_FROM], end) - start >= _WORTH_A_PATCH:
            shared_from = min(known[SECOND_HALF_FROM], end) & -ROW_MULTIPLE
        if end - max(known[FIRST_HALF_TO], shared_from) >= _WORTH_A_PATCH:
            shared_to = round_up(max(known[FIRST_HALF_TO], shared_from), ROW_MULTIPLE)
    for first_row, height, first, last in (
        (lane, HALF_TILE, start, shared_from),
        (lane, rows, shared_from, shared_to),
        (lane + HALF_TILE, rows - HALF_TILE, shared_to, end),
    ):
        if first < last:
            entry, count = view.patches[count], count + 1
            entry[0], entry[1], entry[2], entry[3] = first_row, height, first, last - first
            entry[4] = needs + NEEDS_RANGE * (first < known[ALL_FROM] or last > known[ALL_TO])
    return count


@inlined
def patch_at(plan: Plan, view: View, index: int) -> Patch:
    """In the list that `survey_keys` last made."""
    entry = view.patches[index]
    return Patch(entry[0], entry[1], entry[2], entry[2] & (plan.key_tile - 1), entry[3], entry[4])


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
