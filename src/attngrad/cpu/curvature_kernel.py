"""The curvature pass: the tangent of each line of the backward pass, after the tangent pass has given tO and tlse.

tA = A ⊙ (tS - tlse)      tdA = tdO Vᵀ + dO tVᵀ      tdS = tA ⊙ (dA - dO·O) + A ⊙ (tdA - tdO·O - dO·tO)
tdV += tAᵀ dO + Aᵀ tdO      tdK += tdSᵀ Q + dSᵀ tQ      tdQ += tdS K + dS tK
"""

from typing import NamedTuple

from attngrad.cpu.backward_kernel import add_bias_gradient, clear_bias_gradient
from attngrad.cpu.compiler import compiled
from attngrad.cpu.direction import (
    DLSE,
    DOUT,
    OUT,
    TDLSE,
    TDOUT,
    TK,
    TLSE,
    TOUT,
    TQ,
    TSINKS,
    TV,
    Rows,
    Scores,
    match_tangent,
    read_key_tile,
    read_queries,
    read_row_numbers,
    read_statistics,
    score_with_tangent,
    take_key_sides,
    take_query_sides,
    take_row_numbers,
    take_rows,
    take_scores,
    weight_and_tscore,
)
from attngrad.cpu.host import LANES
from attngrad.cpu.ir.lanes import Real, fma, splat, sum_lanes, where
from attngrad.cpu.ir.product import add_product
from attngrad.cpu.ir.storage import write
from attngrad.cpu.ir.system import free, local_word
from attngrad.cpu.ir.tile import Pointer, Tile, load, part, transposed
from attngrad.cpu.kernel import allocate, claim_thread_number, round_up, take_tile
from attngrad.cpu.patches import Patch, patch_at, survey_keys
from attngrad.cpu.pattern import Pattern, hash_keys, hash_rows, is_kept, take_pattern
from attngrad.cpu.plan import QUERY_TILE, SEED, K, Plan, Q, V, has, locate, next_task, query_table
from attngrad.cpu.scores import QuerySide, match, read_slopes, take_patch, take_scoring
from attngrad.cpu.table import cell, read_rows, write_rows
from attngrad.cpu.tiles import clear
from attngrad.cpu.turns import DQ, ROW_GRADIENTS, await_turn, close_sums, open_sums, reach
from attngrad.cpu.visibility import Block, open_block, take_view


class Means(NamedTuple):
    """For each row of a block, what the softmax's derivatives subtract."""

    tlse: Pointer
    mean: Pointer  # dO·O - dlse
    tmean: Pointer
    tsink: Pointer
    tdlse: Pointer


@compiled
def _take_means(cursor: Pointer, plan: Plan, like: Real) -> Means:
    tlse, mean = take_row_numbers(cursor, plan, like), take_row_numbers(cursor, plan, like)
    tmean, tsink = take_row_numbers(cursor, plan, like), take_row_numbers(cursor, plan, like)
    return Means(tlse, mean, tmean, tsink, take_row_numbers(cursor, plan, like))


@compiled
def _take_scratch(cursor: Pointer, plan: Plan, like: Real) -> tuple:
    return (
        take_view(cursor, plan, like),
        take_scoring(cursor, plan, like),
        take_pattern(cursor, plan),
        take_query_sides(cursor, plan, plan.key_size, like),
        take_query_sides(cursor, plan, plan.value_size, like),
        take_key_sides(cursor, plan, plan.key_size, like),
        take_key_sides(cursor, plan, plan.value_size, like),
        take_scores(cursor, plan, like),
        take_patch(cursor, plan, like),
        take_patch(cursor, plan, like),
        take_tile(cursor, min(plan.block_tiles * QUERY_TILE, plan.rows), max(plan.key_size, plan.value_size), like),
        take_rows(cursor, plan, like),
        _take_means(cursor, plan, like),
    )


@compiled
def curvature(plan: Plan, like: Real) -> None:
    cursor, settled, thread = local_word(), local_word(), claim_thread_number(plan)
    _take_scratch(cursor, plan, like)
    memory = allocate(plan, cursor)
    scratch = _take_scratch(cursor, plan, like)
    view, scoring, pattern, q, dout, k_sides, v_sides, scores, dscores, tdscores, tdq, rows, means = scratch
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
        read_statistics(plan, rows, block)
        for side, array in (q[0], Q), (q[1], TQ), (dout[0], DOUT), (dout[1], TDOUT):
            read_queries(plan, side, array, rows, block)
        _prepare_means(plan, means, rows, block, dout, tdq)
        clear(tdq, round_up(block.rows, LANES), plan.key_size)
        clear_bias_gradient(plan, view, block)

        for first_key in range(block.first_key, block.end_key, plan.key_tile):
            reach(plan, task, first_key)
            patches = survey_keys(plan, view, block, first_key)
            if not patches:
                continue
            hash_keys(plan, pattern, first_key)
            k = read_key_tile(plan, k_sides, view, K, TK, head, first_key)
            v = read_key_tile(plan, v_sides, view, V, TV, head, first_key)
            await_turn(plan, task, first_key, settled)
            for number in range(patches - 1, -1, -1):  # downwards like the blocks, so their size changes no bits
                patch = patch_at(plan, view, number)
                score_with_tangent(plan, scores, scoring, view, block, patch, k, q)
                match_tangent(plan, tdscores, dscores, v, dout, has(plan, TDOUT), patch, plan.keep_factor)
                match(plan, dscores, v.pairs, dout[0], patch, plan.keep_factor)
                _softmax_curvature(plan, scores, dscores, tdscores, rows, means, pattern, patch)
                add_bias_gradient(plan, tdscores, view, block, patch)
                if plan.softcap:
                    _undo_cap(dscores, tdscores, scoring.cap_slopes, scores.cap_bend, patch)

                _add_to_keys(sums.v, scores.values, scores.tangents, dout, has(plan, TDOUT), patch, plan.keep_factor)
                _add_to_keys(sums.k, dscores, tdscores, q, has(plan, TQ), patch, plan.scale)
                target, shape = part(tdq, patch.lane, 0), (patch.rows, patch.keys, plan.key_size)
                add_product(target, transposed(tdscores), part(k.rows, patch.offset, 0), shape, plan.scale, False)
                if k.moves:
                    add_product(target, transposed(dscores), part(k.trows, patch.offset, 0), shape, plan.scale, False)

        close_sums(plan, sums, task, block)
        write_rows(query_table(plan, DQ, head), tdq, block.first_row, block.rows, 0, plan.key_size, 0)
    free(memory)


@compiled
def _prepare_means(
    plan: Plan, means: Means, rows: Rows, block: Block, dout: tuple[QuerySide, QuerySide], spare: Tile
) -> None:
    tlse, mean, tmean, tsink, tdlse = means
    for numbers, array in (tlse, TLSE), (mean, DLSE), (tsink, TSINKS), (tdlse, TDLSE):
        read_row_numbers(plan, numbers, array, 0, block, 0.0)
    for lane in range(round_up(block.rows, LANES)):
        if rows.inverse[lane] == 0:
            mean[lane] = tdlse[lane] = 0
        mean[lane], tmean[lane] = -mean[lane], -tdlse[lane]
    _add_row_products(plan, mean, dout[0].rows, OUT, block, spare)
    _add_row_products(plan, tmean, dout[0].rows, TOUT, block, spare)
    if has(plan, TDOUT):
        _add_row_products(plan, tmean, dout[1].rows, OUT, block, spare)
    if has(plan, ROW_GRADIENTS):
        table = query_table(plan, ROW_GRADIENTS, block.head)
        for lane in range(block.rows):
            tdsink = -rows.sink_weight[lane] * ((tsink[lane] - tlse[lane]) * mean[lane] + tmean[lane])
            write(cell(table, block.first_row + lane, 0), table.storage, tdsink)
            write(cell(table, block.first_row + lane, 1), table.storage, tdlse[lane] - tdsink)  # the sum of tdS


@compiled
def _add_row_products(plan: Plan, totals: Pointer, left: Tile, array: int, block: Block, spare: Tile) -> None:
    """totals[row] += left[row]·array[row]."""
    read_rows(spare, query_table(plan, array, block.head), block.first_row, block.rows, 0, plan.value_size)
    for lane in range(block.rows):
        products = splat(0, left)
        for column in range(0, plan.value_size, LANES):
            products = fma(left[lane, column], spare[lane, column], products)
        totals[lane] += sum_lanes(products)


@compiled
def _softmax_curvature(
    plan: Plan,
    scores: Scores,
    dweights: Tile,
    tdweights: Tile,
    rows: Rows,
    means: Means,
    pattern: Pattern,
    patch: Patch,
) -> None:
    """In place: S and tS become what dropout keeps of A and tA, and dA and tdA become dS and tdS."""
    dropping, threshold = has(plan, SEED), plan.threshold
    for lane in range(0, patch.rows, LANES):
        at = patch.lane + lane
        tlse, mean, tmean = load(means.tlse, at), load(means.mean, at), load(means.tmean, at)
        for key in range(patch.keys):
            weight, tscore = weight_and_tscore(scores, rows, patch, key, lane)
            kept_weight = weight
            kept_tweight = tweight = weight * (tscore - tlse)
            dweight, tdweight = dweights[key, lane], tdweights[key, lane]
            if dropping:
                kept = is_kept(pattern, threshold, patch, key, lane)
                kept_weight, kept_tweight = where(kept, weight, 0), where(kept, tweight, 0)
                dweight, tdweight = where(kept, dweight, 0), where(kept, tdweight, 0)
            scores.values[key, lane], scores.tangents[key, lane] = kept_weight, kept_tweight
            dweights[key, lane] = weight * (dweight - mean)
            tdweights[key, lane] = fma(tweight, dweight - mean, weight * (tdweight - tmean))


@compiled
def _undo_cap(dscores: Tile, tdscores: Tile, slopes: Tile, bend: Tile, patch: Patch) -> None:
    for key in range(patch.keys):
        for lane in range(0, patch.rows, LANES):
            dscore, slope = dscores[key, lane], slopes[key, lane]
            dscores[key, lane] = dscore * slope
            tdscores[key, lane] = fma(dscore, bend[key, lane], tdscores[key, lane]) * slope


@compiled
def _add_to_keys(
    sums: Tile, left: Tile, tleft: Tile, right: tuple[QuerySide, QuerySide], moves: bool, patch: Patch, factor: float
) -> None:
    """Adds the tangent of factor · left right. `moves` says whether the right side has one."""
    target, shape = part(sums, patch.first_key, 0), (patch.keys, patch.rows, right[0].size)
    add_product(target, tleft, part(right[0].rows, patch.lane, 0), shape, factor, False)
    if moves:
        add_product(target, left, part(right[1].rows, patch.lane, 0), shape, factor, False)
