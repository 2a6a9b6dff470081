"""The forward pass: each row keeps a running maximum, sum and output while the key tiles go by."""

import math
from typing import NamedTuple

from attngrad.cpu.compiler import compiled
from attngrad.cpu.host import LANES
from attngrad.cpu.ir.exponential import exp
from attngrad.cpu.ir.lanes import Real, fma, lane_of, lowest, max_lanes, maximum, splat, sum_lanes, to_real, where
from attngrad.cpu.ir.prefetch import fetch
from attngrad.cpu.ir.product import ROW_MULTIPLE, shrink_and_add_product
from attngrad.cpu.ir.storage import read_number, write
from attngrad.cpu.ir.system import atomic_add, free, local_word
from attngrad.cpu.ir.tile import Pointer, Tile, load, part, pointer_at, store, tile_of, transposed
from attngrad.cpu.kernel import allocate, claim_thread_number, pitch_for, round_up, take, take_tile
from attngrad.cpu.lookahead import expect_block, expect_keys, expect_next_task, expect_patch
from attngrad.cpu.patches import Patch, patch_at, survey_keys
from attngrad.cpu.pattern import Pattern, hash_keys, hash_rows, is_kept, take_pattern
from attngrad.cpu.plan import (
    BIAS,
    FEW_ROWS,
    FEWEST_ROWS,
    OWN_ARRAYS,
    QUERY_TILE,
    SEED,
    SINKS,
    STATISTICS,
    K,
    Plan,
    Q,
    V,
    counter,
    has,
    locate,
    next_task,
    query_table,
    shared_address,
)
from attngrad.cpu.scores import (
    adjust_scores,
    has_weight,
    match,
    match_few,
    needs_adjusting,
    read_keys,
    read_slopes,
    take_key_side,
    take_patch,
    take_query_side,
    take_scoring,
    turn_queries,
)
from attngrad.cpu.table import cell, read_rows, take_lines, write_rows
from attngrad.cpu.tiles import clear, pair_columns, pair_rows, transpose
from attngrad.cpu.visibility import Block, open_block, take_view

OUT, WIDE_OUT, LSE = range(OWN_ARRAYS, OWN_ARRAYS + 3)


class Running(NamedTuple):
    """The softmax of each row of a block, over the keys so far."""

    largest: Pointer
    total: Pointer  # of exp(score - largest); float64, as its rounding error would go into every weight of the row
    out: Tile  # the values, summed with those weights
    shrink: Pointer  # for a query tile: what the last patch's new maxima did to the earlier weights


@compiled
def _take_scratch(cursor: Pointer, plan: Plan, like: Real) -> tuple:
    rows = min(plan.block_tiles * QUERY_TILE, plan.rows)
    out = take_tile(cursor, rows, plan.value_size, like)
    return (
        take_lines(cursor),
        take_view(cursor, plan, like),
        take_scoring(cursor, plan, like),
        take_pattern(cursor, plan),
        take_query_side(cursor, plan, plan.key_size, like),
        take_key_side(cursor, plan, plan.key_size, like),
        take_key_side(cursor, plan, plan.value_size, like),
        take_patch(cursor, plan, like),
        Running(take(cursor, rows, like), take(cursor, rows, 0.0), out, take(cursor, QUERY_TILE, like)),
    )


@compiled
def forward(plan: Plan, like: Real) -> None:
    cursor, thread = local_word(), claim_thread_number(plan)
    _take_scratch(cursor, plan, like)
    memory = allocate(plan, cursor)
    lines, view, scoring, pattern, q, k_side, v_side, weights, running = _take_scratch(cursor, plan, like)
    split_keys = round_up((plan.keys + plan.splits - 1) // plan.splits, plan.key_tile)
    while memory:
        task, split = divmod(next_task(plan, thread), plan.splits)
        if task < 0:
            break
        head, index = locate(plan, task)
        block = open_block(plan, view, head, index)
        read_slopes(plan, scoring, block)
        hash_rows(plan, pattern, block)
        read_rows(q.rows, query_table(plan, Q, head), block.first_row, block.rows, 0, q.size)
        turn_queries(plan, q, block)
        _start(plan, running, block, split == 0)

        start, end = max(block.first_key, split * split_keys), min(block.end_key, (split + 1) * split_keys)
        for first_key in range(start, end, plan.key_tile):
            patches = survey_keys(plan, view, block, first_key)
            if not patches:
                continue
            hash_keys(plan, pattern, first_key)
            keys = round_up(min(plan.key_tile, plan.keys - first_key), LANES)
            k = read_keys(plan, k_side, view, K, head, first_key)
            k = pair_columns(k_side.pairs, k, keys, k_side.size, plan.paired)
            v = read_keys(plan, v_side, view, V, head, first_key)
            pair_rows(v, keys, v_side.size, plan.paired)
            lines[0] = 0
            if first_key + plan.key_tile < end:
                expect_keys(plan, lines, head, first_key + plan.key_tile)
            else:
                expect_next_task(plan, lines, task, ((Q, q.size),))
                for array in OUT, WIDE_OUT:
                    expect_block(plan, lines, array, block, v_side.size)
            for number in range(patches):
                patch = patch_at(plan, view, number)
                expect_patch(plan, lines, BIAS, block, patch, 1)
                out, values = part(running.out, patch.lane, 0), part(v, patch.offset >> plan.paired, 0)
                shape = (patch.rows, patch.keys, v_side.size)
                if plan.rows <= FEW_ROWS and not has(plan, SEED):  # as in generation: the keys lie along the lanes
                    match_few(k, q, patch, plan.scale, lines)
                    if needs_adjusting(plan, patch):
                        transpose(weights, q.products, patch.rows, patch.keys)
                        adjust_scores(plan, weights, scoring, view, block, patch)
                        transpose(q.products, weights, patch.keys, patch.rows)
                    _softmax_step_by_rows(q.products, running, patch)
                    _weigh_values(out, q.products, values, shape, running.shrink, lines)
                    continue
                match(plan, weights, k, q, patch, plan.scale, lines)
                adjust_scores(plan, weights, scoring, view, block, patch)
                if has_weight(weights, running.largest, patch):
                    _softmax_step(plan, weights, running, pattern, patch)
                    pair_rows(weights, patch.keys, patch.rows, plan.paired)
                    shrink_and_add_product(out, transposed(weights), values, shape, running.shrink, plan.paired, lines)

        if plan.splits == 1 or _merge_splits(plan, running, block, task, split):
            _finish(plan, running, block)
    free(memory)


@compiled
def _start(plan: Plan, running: Running, block: Block, with_sink: bool) -> None:
    """A row starts at the lowest finite number and not -inf, so that `score - largest` is never NaN."""
    clear(running.out, round_up(block.rows, LANES), plan.value_size)
    for lane in range(0, block.rows, LANES):
        store(running.largest, lane, lowest(running.out))
        store(running.total, lane, 0)
    if with_sink and has(plan, SINKS):
        sinks = query_table(plan, SINKS, block.head)
        for lane in range(block.rows):
            sink = read_number(cell(sinks, block.first_row + lane, 0), sinks.storage, running.out)
            if sink != -math.inf:
                running.largest[lane], running.total[lane] = sink, 1 + (sink - sink)


@compiled
def _softmax_step(plan: Plan, scores: Tile, running: Running, pattern: Pattern, patch: Patch) -> None:
    """Turn a patch's scores, in place, into weights that are not yet divided by their total."""
    dropping, threshold = has(plan, SEED), plan.threshold
    for lane in range(0, patch.rows, LANES):
        old = largest = load(running.largest, patch.lane + lane)
        for key in range(0, patch.keys, 4):
            first, second = maximum(scores[key, lane], scores[key + 1, lane]), scores[key + 2, lane]
            largest = maximum(maximum(first, maximum(second, scores[key + 3, lane])), largest)
        shrink = exp(old - largest)
        total = load(running.total, patch.lane + lane) * to_real(shrink, running.total)
        for first in range(0, patch.keys, ROW_MULTIPLE):
            few = splat(0, scores)
            for key in range(first, first + ROW_MULTIPLE):
                weight = exp(scores[key, lane] - largest)
                few += weight
                if dropping:
                    weight = where(is_kept(pattern, threshold, patch, key, lane), weight, 0)
                scores[key, lane] = weight
            total += to_real(few, total)
        store(running.shrink, lane, shrink)
        store(running.largest, patch.lane + lane, largest)
        store(running.total, patch.lane + lane, total)


@compiled
def _softmax_step_by_rows(scores: Tile, running: Running, patch: Patch) -> None:
    """The same for scores that are held as (rows, keys)."""
    for row in range(patch.rows):
        scores[row, patch.keys] = -math.inf
        old = largest = splat(running.largest[row], scores)
        for key in range(0, patch.keys, LANES):
            largest = maximum(scores[row, key], largest)
        largest, total = splat(max_lanes(largest), scores), splat(0, running.total)
        for key in range(0, patch.keys, LANES):
            scores[row, key] = weight = exp(scores[row, key] - largest)
            total += to_real(weight, total)
        running.largest[row], running.shrink[row] = lane_of(largest, 0), lane_of(exp(old - largest), 0)
        running.total[row] = running.total[row] * running.shrink[row] + sum_lanes(total)


@compiled
def _weigh_values(out: Tile, weights: Tile, values: Tile, shape: tuple, shrink: Pointer, lines: Pointer) -> None:
    """The product with V for few rows. With the fewest, memory is the limit, and they go one by one."""
    rows, keys, size = shape
    if rows > FEWEST_ROWS:
        shrink_and_add_product(out, weights, values, shape, shrink, False, lines)
        return
    wait = 0
    for first in range(0, keys, ROW_MULTIPLE):
        for row in range(rows):
            factors, keep = weights[row, first], splat(shrink[row], out) if first == 0 else splat(1, out)
            for column in range(0, size, LANES):
                if wait == 0:  # a line for each that is read, which keeps memory busy throughout
                    fetch(lines)
                    wait = 2 * rows
                wait -= 1
                few = splat(0, out)
                for key in range(ROW_MULTIPLE):
                    few = fma(values[first + key, column], lane_of(factors, key), few)
                out[row, column] = fma(out[row, column], keep, few)


@compiled
def _merge_splits(plan: Plan, running: Running, block: Block, task: int, split: int) -> bool:
    """Hand in this split of the keys. The last to do so merges them all, in a fixed order, and gets True."""
    size = round_up(plan.value_size, LANES)
    parts = tile_of(pointer_at(shared_address(plan), running.out), pitch_for(size + LANES))
    first = (block.head * plan.rows + block.first_row) * plan.splits  # a row's parts are adjacent
    for row in range(block.rows):
        own = first + row * plan.splits + split
        parts[own][size], parts[own][size + 1] = running.largest[row], running.total[row]
        for column in range(0, size, LANES):
            parts[own, column] = running.out[row, column]
    if atomic_add(counter(plan, task), 1) < plan.splits - 1:
        return False
    clear(running.out, block.rows, size)
    for row in range(block.rows):
        others = range(first + row * plan.splits, first + (row + 1) * plan.splits)
        largest, total = running.largest[row], 0.0
        for other in others:
            largest = max(largest, parts[other][size])
        for other in others:
            weight = math.exp(parts[other][size] - largest)
            total += weight * parts[other][size + 1]
            for column in range(0, size, LANES):
                running.out[row, column] = fma(parts[other, column], weight, running.out[row, column])
        running.largest[row], running.total[row] = largest, total
    return True


@compiled
def _finish(plan: Plan, running: Running, block: Block) -> None:
    statistics, lse = query_table(plan, STATISTICS, block.head), query_table(plan, LSE, block.head)
    for lane in range(block.rows):
        row, largest, total = block.first_row + lane, running.largest[lane], running.total[lane]
        factor = plan.keep_factor / total
        for column in range(0, plan.value_size, LANES):
            running.out[lane, column] = running.out[lane, column] * factor if total else splat(0, largest)
        write(cell(statistics, row, 0), statistics.storage, largest)
        write(cell(statistics, row, 1), statistics.storage, total)
        if has(plan, LSE):
            write(cell(lse, row, 0), lse.storage, largest + math.log(total))
    for array in OUT, WIDE_OUT:
        if has(plan, array):
            table = query_table(plan, array, block.head)
            write_rows(table, running.out, block.first_row, block.rows, 0, plan.value_size, 0)
