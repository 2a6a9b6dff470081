"""What the tangent and curvature kernels share: where their arrays are, and the tangent of a patch's scores."""

import math
from typing import NamedTuple

from attngrad.cpu.compiler import compiled, inlined
from attngrad.cpu.host import LANES
from attngrad.cpu.ir.exponential import exp, tanh
from attngrad.cpu.ir.lanes import Lanes, Real, where
from attngrad.cpu.ir.storage import read_number
from attngrad.cpu.ir.tile import Pointer, Tile, load, part
from attngrad.cpu.kernel import round_up, take
from attngrad.cpu.patches import Patch
from attngrad.cpu.plan import QUERY_TILE, SINKS, STATISTICS, Plan, has, query_table
from attngrad.cpu.scores import (
    KeySide,
    QuerySide,
    Scoring,
    adjust_scores,
    match,
    read_keys,
    read_patch,
    take_key_side,
    take_patch,
    take_query_side,
    turn_queries,
)
from attngrad.cpu.table import cell, read_rows
from attngrad.cpu.tiles import clear, pair_columns
from attngrad.cpu.turns import AFTER_GRADIENTS
from attngrad.cpu.visibility import Block, View

# TQ to TDLSE are in the order of `Tangents`. The tangent of each array that has one is absent where it is zero.
OUT, TOUT, TLSE, TQ, TK, TV, TBIAS, TSINKS, TDOUT, TDLSE, DOUT, DLSE = range(AFTER_GRADIENTS, AFTER_GRADIENTS + 12)


class Rows(NamedTuple):
    """For each row of a block: A = exp(S - largest) · inverse."""

    largest: Pointer
    inverse: Pointer  # 0 for a row that sees nothing
    sink_weight: Pointer


class KeyTile(NamedTuple):
    """A key tile of K or V, and of its tangent."""

    rows: Tile
    pairs: Tile  # the same, as `match` takes it
    trows: Tile
    tpairs: Tile
    moves: bool


class Scores(NamedTuple):
    """A patch's scores and their tangents."""

    values: Tile
    tangents: Tile
    cap_bend: Tile  # for the curvature: the tangent of the soft cap's slope, divided by that slope


@inlined
def take_row_numbers(cursor: Pointer, plan: Plan, like: Real) -> Pointer:
    return take(cursor, plan.block_tiles * QUERY_TILE, like)


@compiled
def take_rows(cursor: Pointer, plan: Plan, like: Real) -> Rows:
    largest, inverse = take_row_numbers(cursor, plan, like), take_row_numbers(cursor, plan, like)
    return Rows(largest, inverse, take_row_numbers(cursor, plan, like))


@compiled
def take_scores(cursor: Pointer, plan: Plan, like: Real) -> Scores:
    return Scores(take_patch(cursor, plan, like), take_patch(cursor, plan, like), take_patch(cursor, plan, like))


@compiled
def take_query_sides(cursor: Pointer, plan: Plan, size: int, like: Real) -> tuple[QuerySide, QuerySide]:
    """For an array and its tangent."""
    return take_query_side(cursor, plan, size, like), take_query_side(cursor, plan, size, like)


@compiled
def take_key_sides(cursor: Pointer, plan: Plan, size: int, like: Real) -> tuple[KeySide, KeySide]:
    return take_key_side(cursor, plan, size, like), take_key_side(cursor, plan, size, like)


@compiled
def read_row_numbers(plan: Plan, target: Pointer, array: int, column: int, block: Block, absent: float) -> None:
    """One number for each row. `absent` stands in for an array that is not there, and fills the last lanes."""
    table, present = query_table(plan, array, block.head), block.rows if has(plan, array) else 0
    for lane in range(present):
        target[lane] = read_number(cell(table, block.first_row + lane, column), table.storage, target)
    for lane in range(present, round_up(block.rows, LANES)):
        target[lane] = absent


@compiled
def read_statistics(plan: Plan, rows: Rows, block: Block) -> None:
    read_row_numbers(plan, rows.largest, STATISTICS, 0, block, math.inf)
    read_row_numbers(plan, rows.inverse, STATISTICS, 1, block, 0.0)
    read_row_numbers(plan, rows.sink_weight, SINKS, 0, block, -math.inf)
    for lane in range(round_up(block.rows, LANES)):
        inverse = 1 / rows.inverse[lane] if rows.inverse[lane] else 0
        rows.inverse[lane], rows.sink_weight[lane] = (
            inverse,
            math.exp(rows.sink_weight[lane] - rows.largest[lane]) * inverse,
        )


@compiled
def read_queries(plan: Plan, side: QuerySide, array: int, rows: Rows, block: Block) -> None:
    """If the array is present. A row that sees nothing takes no part, whatever it holds."""
    if has(plan, array):
        read_rows(side.rows, query_table(plan, array, block.head), block.first_row, block.rows, 0, side.size)
        for lane in range(block.rows):
            if rows.inverse[lane] == 0:
                clear(part(side.rows, lane, 0), 1, side.size)
        turn_queries(plan, side, block)


@compiled
def read_key_tile(
    plan: Plan, sides: tuple[KeySide, KeySide], view: View, array: int, tangent: int, head: int, first_key: int
) -> KeyTile:
    side, tside = sides
    keys = round_up(min(plan.key_tile, plan.keys - first_key), LANES)
    trows = rows = read_keys(plan, side, view, array, head, first_key)
    tpairs = pairs = pair_columns(side.pairs, rows, keys, side.size, plan.paired)
    if has(plan, tangent):
        trows = read_keys(plan, tside, view, tangent, head, first_key)
        tpairs = pair_columns(tside.pairs, trows, keys, side.size, plan.paired)
    return KeyTile(rows, pairs, trows, tpairs, has(plan, tangent))


@compiled
def match_tangent(
    plan: Plan,
    target: Tile,
    spare: Tile,
    keys: KeyTile,
    queries: tuple[QuerySide, QuerySide],
    queries_move: bool,
    patch: Patch,
    factor: float,
) -> None:
    """The tangent of `match`, by the product rule."""
    if queries_move:
        match(plan, target, keys.pairs, queries[1], patch, factor)
    if keys.moves:
        match(plan, spare if queries_move else target, keys.tpairs, queries[0], patch, factor)
    if queries_move and keys.moves:
        _add(target, spare, patch)
    elif not (queries_move or keys.moves):
        clear(target, patch.keys, patch.rows)


@compiled
def score_with_tangent(
    plan: Plan,
    scores: Scores,
    scoring: Scoring,
    view: View,
    block: Block,
    patch: Patch,
    k: KeyTile,
    q: tuple[QuerySide, QuerySide],
) -> None:
    values, tangents, lanes = scores.values, scores.tangents, range(0, patch.rows, LANES)
    match_tangent(plan, tangents, values, k, q, has(plan, TQ), patch, plan.scale)
    match(plan, values, k.pairs, q[0], patch, plan.scale)
    if plan.softcap and has(plan, DOUT):  # the slope is 1 - tanh², whose own slope is -2 tanh (1 - tanh²)
        inverse, factor = 1 / plan.softcap, -2 / plan.softcap
        for key in range(patch.keys):
            for lane in lanes:
                scores.cap_bend[key, lane] = tanh(values[key, lane] * inverse) * tangents[key, lane] * factor
    adjust_scores(plan, values, scoring, view, block, patch)
    if plan.softcap:
        for key in range(patch.keys):
            for lane in lanes:
                tangents[key, lane] *= scoring.cap_slopes[key, lane]
    if has(plan, TBIAS):
        read_patch(plan, scoring.turned, view, TBIAS, block, patch)
        _add(tangents, scoring.turned, patch)


@inlined
def weight_and_tscore(scores: Scores, rows: Rows, patch: Patch, key: int, lane: int) -> tuple[Lanes, Lanes]:
    """A and tS, both 0 where the key is hidden."""
    score, at = scores.values[key, lane], patch.lane + lane
    weight = exp(score - load(rows.largest, at)) * load(rows.inverse, at)
    return weight, where(score == -math.inf, 0, scores.tangents[key, lane])


@compiled
def _add(target: Tile, other: Tile, patch: Patch) -> None:
    for key in range(patch.keys):
        for lane in range(0, patch.rows, LANES):
            target[key, lane] += other[key, lane]
