"""The tangent pass. Taking the row's mean tS out at the end lets it visit each patch once, for five products.

S = Q Kᵀ      tS = tQ Kᵀ + Q tKᵀ      tlse = A·tS      tO = (A ⊙ tS) V + A tV - tlse · O
"""

from attngrad.cpu.compiler import compiled
from attngrad.cpu.direction import (
    OUT,
    TK,
    TLSE,
    TOUT,
    TQ,
    TSINKS,
    TV,
    Rows,
    Scores,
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
from attngrad.cpu.ir.lanes import Real, fma, splat, where
from attngrad.cpu.ir.product import add_product
from attngrad.cpu.ir.storage import write
from attngrad.cpu.ir.system import free, local_word
from attngrad.cpu.ir.tile import Pointer, Tile, load, part, store, transposed
from attngrad.cpu.kernel import allocate, claim_thread_number, round_up, take_tile
from attngrad.cpu.patches import Patch, patch_at, survey_keys
from attngrad.cpu.pattern import Pattern, hash_keys, hash_rows, is_kept, take_pattern
from attngrad.cpu.plan import QUERY_TILE, SEED, K, Plan, Q, V, has, locate, next_task, query_table
from attngrad.cpu.scores import read_slopes, take_scoring
from attngrad.cpu.table import cell, read_rows, write_rows
from attngrad.cpu.tiles import clear
from attngrad.cpu.visibility import Block, open_block, take_view


@compiled
def _take_scratch(cursor: Pointer, plan: Plan, like: Real) -> tuple:
    return (
        take_view(cursor, plan, like),
        take_scoring(cursor, plan, like),
        take_pattern(cursor, plan),
        take_query_sides(cursor, plan, plan.key_size, like),
        take_key_sides(cursor, plan, plan.key_size, like),
        take_key_sides(cursor, plan, plan.value_size, like),
        take_scores(cursor, plan, like),
        take_rows(cursor, plan, like),
        take_tile(cursor, min(plan.block_tiles * QUERY_TILE, plan.rows), plan.value_size, like),
        take_row_numbers(cursor, plan, like),
    )


@compiled
def tangent(plan: Plan, like: Real) -> None:
    cursor, thread = local_word(), claim_thread_number(plan)
    _take_scratch(cursor, plan, like)
    memory = allocate(plan, cursor)
    view, scoring, pattern, q, k_sides, v_sides, scores, rows, tout, tlse = _take_scratch(cursor, plan, like)
    while memory:
        task = next_task(plan, thread)
        if task < 0:
            break
        head, index = locate(plan, task)
        block = open_block(plan, view, head, index)
        read_slopes(plan, scoring, block)
        hash_rows(plan, pattern, block)
        read_statistics(plan, rows, block)
        read_queries(plan, q[0], Q, rows, block)
        read_queries(plan, q[1], TQ, rows, block)
        clear(tout, round_up(block.rows, LANES), plan.value_size)
        read_row_numbers(plan, tlse, TSINKS, 0, block, 0.0)
        for lane in range(0, block.rows, LANES):
            store(tlse, lane, load(tlse, lane) * load(rows.sink_weight, lane))

        for first_key in range(block.first_key, block.end_key, plan.key_tile):
            patches = survey_keys(plan, view, block, first_key)
            if not patches:
                continue
            hash_keys(plan, pattern, first_key)
            k = read_key_tile(plan, k_sides, view, K, TK, head, first_key)
            v = read_key_tile(plan, v_sides, view, V, TV, head, first_key)
            for number in range(patches):
                patch = patch_at(plan, view, number)
                score_with_tangent(plan, scores, scoring, view, block, patch, k, q)
                _weigh(plan, scores, rows, tlse, pattern, patch)
                target, factor = part(tout, patch.lane, 0), plan.keep_factor
                shape = (patch.rows, patch.keys, plan.value_size)
                add_product(target, transposed(scores.tangents), part(v.rows, patch.offset, 0), shape, factor, False)
                if v.moves:
                    add_product(target, transposed(scores.values), part(v.trows, patch.offset, 0), shape, factor, False)

        _finish(plan, tout, tlse, v_sides[0].rows, block)
    free(memory)


@compiled
def _weigh(plan: Plan, scores: Scores, rows: Rows, tlse: Pointer, pattern: Pattern, patch: Patch) -> None:
    """In place, S and tS become what dropout keeps of A and A ⊙ tS."""
    dropping, threshold = has(plan, SEED), plan.threshold
    for lane in range(0, patch.rows, LANES):
        total = splat(0, tlse)
        for key in range(patch.keys):
            weight, tscore = weight_and_tscore(scores, rows, patch, key, lane)
            weighted = weight * tscore
            total += weighted
            if dropping:
                kept = is_kept(pattern, threshold, patch, key, lane)
                weight, weighted = where(kept, weight, 0), where(kept, weighted, 0)
            scores.values[key, lane], scores.tangents[key, lane] = weight, weighted
        store(tlse, patch.lane + lane, load(tlse, patch.lane + lane) + total)


@compiled
def _finish(plan: Plan, tout: Tile, tlse: Pointer, spare: Tile, block: Block) -> None:
    outs, tlses = query_table(plan, OUT, block.head), query_table(plan, TLSE, block.head)
    for lane in range(block.rows):
        if lane % LANES == 0:
            read_rows(spare, outs, block.first_row + lane, min(LANES, block.rows - lane), 0, plan.value_size)
        for column in range(0, plan.value_size, LANES):
            tout[lane, column] = fma(spare[lane % LANES, column], -tlse[lane], tout[lane, column])
        write(cell(tlses, block.first_row + lane, 0), tlses.storage, tlse[lane])
    write_rows(query_table(plan, TOUT, block.head), tout, block.first_row, block.rows, 0, plan.value_size, 0)
