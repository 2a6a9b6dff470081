"""The scores of one patch: product, cap, bias and hiding. Every pass calls this, so all of them get the same bits."""

import math
from typing import NamedTuple

from attngrad.cpu.compiler import compiled, inlined
from attngrad.cpu.host import LANES
from attngrad.cpu.ir.dots import set_dot_products
from attngrad.cpu.ir.exponential import tanh, vanishing_point
from attngrad.cpu.ir.lanes import Real, count_lanes, fma, lane_numbers, splat, to_real, where
from attngrad.cpu.ir.product import add_product, set_product
from attngrad.cpu.ir.storage import read_number
from attngrad.cpu.ir.tile import Pointer, Tile, load, part, pointer_at, size_of, tile_of
from attngrad.cpu.kernel import round_up, take, take_tile
from attngrad.cpu.patches import NEEDS_BIAS, NEEDS_IDS, NEEDS_MASK, NEEDS_PADDING, NEEDS_RANGE, Patch
from attngrad.cpu.plan import (
    ALIBI,
    BIAS,
    FEW_ROWS,
    FEWEST_ROWS,
    KEY_MASK,
    MASK,
    QUERY_TILE,
    Plan,
    has,
    key_table,
    query_table,
)
from attngrad.cpu.table import cell, read_rows
from attngrad.cpu.tiles import clear, pair_columns, transpose
from attngrad.cpu.visibility import Block, View


class QuerySide(NamedTuple):
    """A block's rows of Q, or of anything else that meets keys as Q does, such as dO."""

    rows: Tile  # (block rows, size)
    columns: Tile  # each query tile transposed, (size, QUERY_TILE), one under another
    pairs: Tile
    products: Tile  # (LANES, key_tile): those of few rows, with the keys along the lanes
    size: int


class KeySide(NamedTuple):
    """Room for one key tile of K, V or the like."""

    rows: Tile  # (key_tile, size)
    pairs: Tile
    size: int


class Scoring(NamedTuple):
    slopes: Pointer  # ALiBi's, for each row
    cap_slopes: Tile  # a result: the soft cap's derivative at each score
    turned: Tile  # a piece of the mask or bias, as (keys, rows)


@compiled
def take_query_side(cursor: Pointer, plan: Plan, size: int, like: Real) -> QuerySide:
    rows = take_tile(cursor, min(plan.block_tiles * QUERY_TILE, plan.rows), size, like)
    columns = take_tile(cursor, plan.block_tiles * round_up(size, LANES), QUERY_TILE, like)
    pairs = take_tile(cursor, QUERY_TILE * plan.paired, size, like)
    return QuerySide(rows, columns, pairs, take_tile(cursor, LANES, plan.key_tile, like), size)


@compiled
def take_key_side(cursor: Pointer, plan: Plan, size: int, like: Real) -> KeySide:
    rows = take_tile(cursor, plan.key_tile, size, like)
    return KeySide(rows, take_tile(cursor, plan.key_tile * plan.paired, size, like), size)


@inlined
def take_patch(cursor: Pointer, plan: Plan, like: Real) -> Tile:
    """Room for one number a score."""
    return take_tile(cursor, plan.key_tile, min(QUERY_TILE, plan.rows), like)


@inlined
def take_scoring(cursor: Pointer, plan: Plan, like: Real) -> Scoring:
    slopes = take(cursor, plan.block_tiles * QUERY_TILE, like)
    return Scoring(slopes, take_patch(cursor, plan, like), take_patch(cursor, plan, like))


@compiled
def read_slopes(plan: Plan, scoring: Scoring, block: Block) -> None:
    if has(plan, ALIBI):
        alibi = query_table(plan, ALIBI, block.head)
        for lane in range(round_up(block.rows, LANES)):
            at = cell(alibi, block.first_row + min(lane, block.rows - 1), 0)
            scoring.slopes[lane] = read_number(at, alibi.storage, scoring.slopes)


@compiled
def turn_queries(plan: Plan, side: QuerySide, block: Block) -> None:
    """Make the side ready for `match`, once `rows` is filled."""
    if plan.rows > FEW_ROWS:
        for tile in range(block.tiles):
            rows = round_up(min(QUERY_TILE, block.rows - tile * QUERY_TILE), LANES)
            source = pair_columns(side.pairs, part(side.rows, tile * QUERY_TILE, 0), rows, side.size, plan.paired)
            target = part(side.columns, tile * round_up(side.size, LANES), 0)
            transpose(target, source, rows, (side.size + plan.paired) >> plan.paired)
    else:
        clear(side.products, LANES, min(plan.keys, plan.key_tile))


@compiled
def read_keys(plan: Plan, side: KeySide, view: View, array: int, head: int, first_key: int) -> Tile:
    """One key tile, with zeros for padding, to be read only. Where a copy would not be reused, the caller's memory."""
    table, keys = key_table(plan, array, head), min(plan.key_tile, plan.keys - first_key)
    padding = 0
    if has(plan, KEY_MASK):
        for key in range(keys):
            padding += not view.is_real[key]
    itemsize = size_of(side.rows)
    dense = table.storage == table.column_step == itemsize and (table.address | table.row_step) % itemsize == 0
    if plan.rows <= LANES and dense and not (padding or plan.paired or (keys | side.size) % LANES):
        return tile_of(pointer_at(cell(table, first_key, 0), side.rows), table.row_step // itemsize)
    read_rows(side.rows, table, first_key, keys, 0, side.size)
    if padding:
        for key in range(keys):
            if not view.is_real[key]:
                clear(part(side.rows, key, 0), 1, side.size)
    return side.rows


@compiled
def match(
    plan: Plan, target: Tile, keys: Tile, queries: QuerySide, patch: Patch, factor: float, lines: Pointer = None
) -> None:
    """target[key, row] = factor · keys[key]·queries[row]. `keys` is a key tile after `pair_columns`."""
    if plan.rows > FEW_ROWS:
        keys, size = part(keys, patch.offset, 0), queries.size
        columns = part(queries.columns, patch.lane // QUERY_TILE * round_up(size, LANES), patch.lane % QUERY_TILE)
        shape = (patch.keys, min(size, plan.longest_sum), patch.rows)
        set_product(target, keys, columns, shape, factor, plan.paired, lines)
        for done in range(plan.longest_sum, size, plan.longest_sum):
            at, shape = done >> plan.paired, (patch.keys, min(size - done, plan.longest_sum), patch.rows)
            add_product(target, part(keys, 0, at), part(columns, at, 0), shape, factor, plan.paired, lines)
    else:
        match_few(keys, queries, patch, factor, lines)
        transpose(target, queries.products, patch.rows, patch.keys)


@compiled
def match_few(keys: Tile, queries: QuerySide, patch: Patch, factor: float, lines: Pointer) -> None:
    """queries.products[row, key] = factor · queries[row]·keys[key], for up to FEW_ROWS rows."""
    shape = (patch.rows, queries.size, patch.keys)
    period = 2 * patch.rows if patch.rows <= FEWEST_ROWS else patch.rows  # the fewest fetch half while they read V
    set_dot_products(queries.products, queries.rows, part(keys, patch.offset, 0), shape, factor, lines, period)


@compiled
def read_patch(plan: Plan, target: Tile, view: View, array: int, block: Block, patch: Patch) -> None:
    """A patch of an array with a number for each score."""
    table, keys = query_table(plan, array, block.head), min(patch.keys, plan.keys - patch.first_key)
    read_rows(view.spare, table, block.first_row + patch.lane, patch.rows, patch.first_key, keys)
    transpose(target, view.spare, patch.rows, keys)


@inlined
def needs_adjusting(plan: Plan, patch: Patch) -> bool:
    return patch.needs != 0 or plan.softcap != 0 or has(plan, ALIBI)


@compiled
def adjust_scores(plan: Plan, scores: Tile, scoring: Scoring, view: View, block: Block, patch: Patch) -> None:
    """From the scaled products that `match` gave to scores, -inf where hidden."""
    lanes, keys, needs = range(0, patch.rows, LANES), range(patch.keys), patch.needs
    if plan.softcap:
        cap, inverse = splat(plan.softcap, scores), splat(1 / plan.softcap, scores)
        for key in keys:
            for lane in lanes:
                squashed = tanh(scores[key, lane] * inverse)
                scores[key, lane], scoring.cap_slopes[key, lane] = squashed * cap, 1 - squashed * squashed
    for array in BIAS, MASK:
        if needs & (NEEDS_BIAS if array == BIAS else NEEDS_MASK):
            read_patch(plan, scoring.turned, view, array, block, patch)
            for lane in lanes:
                for key in keys:
                    score, entry = scores[key, lane], scoring.turned[key, lane]
                    scores[key, lane] = score + entry if array == BIAS else where(entry > 0, score, -math.inf)
    if has(plan, ALIBI):
        for lane in lanes:
            slope = 0 - load(scoring.slopes, patch.lane + lane)
            behind = to_real(load(view.position, patch.lane + lane) - patch.first_key, scores)
            for key in keys:
                scores[key, lane] = fma(slope, abs(behind - key), scores[key, lane])
    if needs & NEEDS_RANGE:
        for lane in lanes:
            first = load(view.first_key, patch.lane + lane) - patch.first_key
            end = load(view.end_key, patch.lane + lane) - patch.first_key
            for key in keys:
                scores[key, lane] = where((first <= key) & (end > key), scores[key, lane], -math.inf)
    if needs & NEEDS_IDS:
        for lane in lanes:
            ids = load(view.query_ids, patch.lane + lane)
            for key in keys:
                scores[key, lane] = where(ids == view.key_ids[patch.offset + key], scores[key, lane], -math.inf)
    if needs & NEEDS_PADDING:
        for key in keys:
            if not view.is_real[patch.offset + key]:
                for lane in lanes:
                    scores[key, lane] = -math.inf


@compiled
def has_weight(scores: Tile, largest: Pointer, patch: Patch) -> bool:
    """False if every exp(score - largest) is 0, as under a bias of -1e9. Otherwise the first key usually tells."""
    for lane in range(0, patch.rows, LANES):
        top, real = load(largest, patch.lane + lane), lane_numbers() < patch.rows - lane
        for key in range(patch.keys):
            if count_lanes(real & (scores[key, lane] - top < vanishing_point(scores))) < count_lanes(real):
                return True
    return False
