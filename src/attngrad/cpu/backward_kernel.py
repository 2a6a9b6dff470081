"""The backward pass: it recomputes each patch's weights from the saved row statistics, and takes five products.

S = Q Kᵀ      dA = dO Vᵀ      dS = A ⊙ (dA - dO·O)      dV += Aᵀ dO      dK += dSᵀ Q      dQ += dS K
"""

import math
from typing import NamedTuple

from attngrad.cpu.compiler import compiled
from attngrad.cpu.host import LANES
from attngrad.cpu.ir.exponential import exp
from attngrad.cpu.ir.lanes import Real, fma, splat, sum_lanes, where
from attngrad.cpu.ir.product import add_product
from attngrad.cpu.ir.storage import read_number, write
from attngrad.cpu.ir.system import free, local_word
from attngrad.cpu.ir.tile import Pointer, Tile, load, part, tile_of, transposed
from attngrad.cpu.kernel import allocate, claim_thread_number, round_up, take, take_tile
from attngrad.cpu.lookahead import expect_block, expect_keys, expect_next_task, expect_patch
from attngrad.cpu.patches import Patch, patch_at, survey_keys
from attngrad.cpu.pattern import Pattern, hash_keys, hash_rows, is_kept, take_pattern
from attngrad.cpu.plan import (
    BIAS,
    QUERY_TILE,
    SEED,
    SINKS,
    STATISTICS,
    K,
    Plan,
    Q,
    V,
    has,
    key_table,
    locate,
    next_task,
    query_table,
)
from attngrad.cpu.scores import (
    adjust_scores,
    has_weight,
    match,
    read_keys,
    read_slopes,
    take_key_side,
    take_patch,
    take_query_side,
    take_scoring,
    turn_queries,
)
from attngrad.cpu.table import cell, expect_rows, read_rows, take_lines, write_rows
from attngrad.cpu.tiles import clear, pair_columns, pair_rows, transpose
from attngrad.cpu.turns import (
    AFTER_GRADIENTS,
    DBIAS,
    DK,
    DQ,
    DV,
    ROW_GRADIENTS,
    await_turn,
    close_sums,
    open_sums,
    reach,
)
from attngrad.cpu.visibility import Block, View, open_block, take_view

OUT, DOUT, DLSE = range(AFTER_GRADIENTS, AFTER_GRADIENTS + 3)


class Rows(NamedTuple):
    """For each row of a block: A = exp(S - largest) · inverse, and dS = A ⊙ (dA - mean)."""

    largest: Pointer
    inverse: Pointer
    mean: Pointer


@compiled
def _take_scratch(cursor: Pointer, plan: Plan, like: Real) -> tuple:
    rows = min(plan.block_tiles * QUERY_TILE, plan.rows)
    return (
        take_lines(cursor),
        take_view(cursor, plan, like),
        take_scoring(cursor, plan, like),
        take_pattern(cursor, plan),
        take_query_side(cursor, plan, plan.key_size, like),
        take_query_side(cursor, plan, plan.value_size, like),
        take_key_side(cursor, plan, plan.key_size, like),
        take_key_side(cursor, plan, plan.value_size, like),
        take_patch(cursor, plan, like),
        take_patch(cursor, plan, like),
        take_tile(cursor, rows, max(plan.key_size, plan.value_size), like),
        Rows(take(cursor, rows, like), take(cursor, rows, like), take(cursor, rows, like)),
    )


@compiled
def backward(plan: Plan, like: Real) -> None:
    cursor, settled, thread, paired = local_word(), local_word(), claim_thread_number(plan), plan.paired
    _take_scratch(cursor, plan, like)
    memory = allocate(plan, cursor)
    lines, view, scoring, pattern, q, dout, k_side, v_side, weights, dscores, dq, rows = _take_scratch(
        cursor, plan, like
    )
    while memory:
        task = next_task(plan, thread)
        if task < 0:
            break
        head, index = locate(plan, task)
        sums = open_sums(plan, head, index, thread, like)
        block = open_block(plan, view, head, index)
        reach(plan, task, block.first_key)
        read_slopes(plan, scoring, block)
        hash_rows(plan, pattern, block)
        for array, tile, size in (Q, q.rows, q.size), (DOUT, dout.rows, dout.size), (OUT, dq, dout.size):
            read_rows(tile, query_table(plan, array, head), block.first_row, block.rows, 0, size)
        _prepare_rows(plan, rows, block, q.rows, dout.rows, dq)
        for side in q, dout:
            turn_queries(plan, side, block)
            pair_rows(side.rows, block.rows, side.size, paired)
        clear(dq, round_up(block.rows, LANES), q.size)
        clear_bias_gradient(plan, view, block)

        for first_key in range(block.first_key, block.end_key, plan.key_tile):
            reach(plan, task, first_key)
            patches = survey_keys(plan, view, block, first_key)
            if not patches:
                continue
            hash_keys(plan, pattern, first_key)
            keys = round_up(min(plan.key_tile, plan.keys - first_key), LANES)
            k_rows = read_keys(plan, k_side, view, K, head, first_key)
            k = pair_columns(k_side.pairs, k_rows, keys, q.size, paired)
            pair_rows(k_rows, keys, q.size, paired)
            v = read_keys(plan, v_side, view, V, head, first_key)
            v = pair_columns(v_side.pairs, v, keys, dout.size, paired)
            lines[0] = 0
            if first_key + plan.key_tile < block.end_key:
                expect_keys(plan, lines, head, first_key + plan.key_tile)
            else:
                expect_next_task(plan, lines, task, ((OUT, dout.size), (DOUT, dout.size), (Q, q.size)))
                expect_block(plan, lines, DQ, block, q.size)
                if plan.keys <= 2 * plan.key_tile and index == 0:
                    for array, size in (DK, q.size), (DV, dout.size):
                        expect_rows(lines, key_table(plan, array, head), 0, plan.keys, 0, size)
            await_turn(plan, task, first_key, settled)
            for number in range(patches - 1, -1, -1):  # downwards like the blocks, so their size changes no bits
                patch = patch_at(plan, view, number)
                for array in DBIAS, BIAS:
                    expect_patch(plan, lines, array, block, patch, -1)
                match(plan, weights, k, q, patch, plan.scale, lines)
                adjust_scores(plan, weights, scoring, view, block, patch)
                if not has_weight(weights, rows.largest, patch):
                    continue
                match(plan, dscores, v, dout, patch, plan.keep_factor, lines)
                _softmax_backward(plan, weights, dscores, rows, pattern, patch)
                add_bias_gradient(plan, dscores, view, block, patch)
                if plan.softcap:
                    _multiply(dscores, scoring.cap_slopes, patch)

                lane, spare = patch.lane >> paired, scoring.turned
                left, shape = pair_columns(spare, weights, patch.keys, patch.rows, paired), (patch.keys, patch.rows)
                dv, dk = part(sums.v, patch.first_key, 0), part(sums.k, patch.first_key, 0)
                add_product(dv, left, part(dout.rows, lane, 0), (*shape, dout.size), plan.keep_factor, paired, lines)
                left = pair_columns(spare, dscores, patch.keys, patch.rows, paired)
                add_product(dk, left, part(q.rows, lane, 0), (*shape, q.size), plan.scale, paired, lines)
                pair_rows(dscores, patch.keys, patch.rows, paired)
                right, turned = part(k_rows, patch.offset >> paired, 0), (patch.rows, patch.keys, q.size)
                add_product(part(dq, patch.lane, 0), transposed(dscores), right, turned, plan.scale, paired, lines)

        close_sums(plan, sums, task, block)
        write_rows(query_table(plan, DQ, head), dq, block.first_row, block.rows, 0, q.size, 0)
    free(memory)


@compiled
def _prepare_rows(plan: Plan, rows: Rows, block: Block, q: Tile, dout: Tile, out: Tile) -> None:
    statistics, dlses = query_table(plan, STATISTICS, block.head), query_table(plan, DLSE, block.head)
    sinks, row_gradients = query_table(plan, SINKS, block.head), query_table(plan, ROW_GRADIENTS, block.head)
    for lane in range(block.rows):
        row = block.first_row + lane
        largest = read_number(cell(statistics, row, 0), statistics.storage, q)
        total = read_number(cell(statistics, row, 1), statistics.storage, q)
        dlse = read_number(cell(dlses, row, 0), dlses.storage, q) if has(plan, DLSE) else 0
        products = splat(0, q)
        for column in range(0, plan.value_size, LANES):
            products = fma(dout[lane, column], out[lane, column], products)
        inverse, mean = 1 / total, sum_lanes(products) - dlse
        if total == 0:  # the row sees no key, and takes no part whatever it holds
            inverse, mean, dlse = 0, 0, 0
            clear(part(q, lane, 0), 1, plan.key_size)
            clear(part(dout, lane, 0), 1, plan.value_size)
        rows.largest[lane], rows.inverse[lane], rows.mean[lane] = largest, inverse, mean
        if has(plan, ROW_GRADIENTS):
            sink = read_number(cell(sinks, row, 0), sinks.storage, q) if has(plan, SINKS) else -math.inf
            dsink = -math.exp(sink - largest) * inverse * mean
            write(cell(row_gradients, row, 0), row_gradients.storage, dsink)
            write(cell(row_gradients, row, 1), row_gradients.storage, dlse - dsink)  # the sum of the row's dS
    for lane in range(block.rows, round_up(block.rows, LANES)):
        rows.largest[lane], rows.inverse[lane], rows.mean[lane] = math.inf, 0, 0


@compiled
def _softmax_backward(plan: Plan, scores: Tile, dweights: Tile, rows: Rows, pattern: Pattern, patch: Patch) -> None:
    """In place: scores become the weights that dropout keeps, and dweights become dS."""
    dropping, threshold = has(plan, SEED), plan.threshold
    for lane in range(0, patch.rows, LANES):
        at = patch.lane + lane
        largest, inverse, mean = load(rows.largest, at), load(rows.inverse, at), load(rows.mean, at)
        for key in range(patch.keys):
            weight = kept_weight = exp(scores[key, lane] - largest) * inverse
            dweight = dweights[key, lane]
            if dropping:
                kept = is_kept(pattern, threshold, patch, key, lane)
                kept_weight, dweight = where(kept, weight, 0), where(kept, dweight, 0)
            scores[key, lane], dweights[key, lane] = kept_weight, weight * (dweight - mean)


@compiled
def _multiply(target: Tile, factors: Tile, patch: Patch) -> None:
    for lane in range(0, patch.rows, LANES):
        for key in range(patch.keys):
            target[key, lane] *= factors[key, lane]


@compiled
def clear_bias_gradient(plan: Plan, view: View, block: Block) -> None:
    """Of a block's own rows. Where tasks share them, the launcher has done it."""
    if has(plan, DBIAS) and not plan.shares_bias:
        clear(view.spare, 1, plan.key_tile)
        dbias, zeros = query_table(plan, DBIAS, block.head), tile_of(view.spare[0], 0)
        for row in range(block.first_row, block.first_row + block.rows):
            for first_key in range(0, plan.keys, plan.key_tile):
                write_rows(dbias, zeros, row, 1, first_key, min(plan.key_tile, plan.keys - first_key), 0)


@compiled
def add_bias_gradient(plan: Plan, dscores: Tile, view: View, block: Block, patch: Patch) -> None:
    if has(plan, DBIAS):
        dbias, keys = query_table(plan, DBIAS, block.head), min(patch.keys, plan.keys - patch.first_key)
        transpose(view.spare, dscores, keys, patch.rows)
        write_rows(dbias, view.spare, block.first_row + patch.lane, patch.rows, patch.first_key, keys, 1)
