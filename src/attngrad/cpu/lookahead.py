"""What a pass will touch next, so that it comes from memory while the products run."""

from attngrad.cpu.compiler import compiled
from attngrad.cpu.ir.tile import Pointer
from attngrad.cpu.patches import Patch
from attngrad.cpu.plan import QUERY_TILE, K, Plan, V, has, key_table, locate, query_table
from attngrad.cpu.table import expect_rows
from attngrad.cpu.visibility import Block


@compiled
def expect_keys(plan: Plan, lines: Pointer, head: int, first_key: int) -> None:
    keys = min(plan.key_tile, plan.keys - first_key)
    expect_rows(lines, key_table(plan, V, head), first_key, keys, 0, plan.value_size)
    expect_rows(lines, key_table(plan, K, head), first_key, keys, 0, plan.key_size)


@compiled
def expect_block(plan: Plan, lines: Pointer, array: int, block: Block, size: int) -> None:
    if has(plan, array):
        expect_rows(lines, query_table(plan, array, block.head), block.first_row, block.rows, 0, size)


@compiled
def expect_next_task(plan: Plan, lines: Pointer, task: int, arrays: tuple[tuple[int, int], ...]) -> None:
    """Of the task that this thread is likely to claim: its first keys, and its rows of each (array, size)."""
    if task + 1 < plan.heads * plan.blocks:
        head, index = locate(plan, task + 1)
        first_row = index * plan.block_tiles * QUERY_TILE
        rows = min(plan.block_tiles * QUERY_TILE, plan.rows - first_row)
        if index == plan.blocks - 1:
            expect_keys(plan, lines, head, 0)
        for array, size in arrays:
            expect_rows(lines, query_table(plan, array, head), first_row, rows, 0, size)


@compiled
def expect_patch(plan: Plan, lines: Pointer, array: int, block: Block, patch: Patch, direction: int) -> None:
    """Of an array with a number for each score: the patch after this one, as query tiles go up (1) or down (-1)."""
    if has(plan, array):
        lane, first_key = (patch.lane & -QUERY_TILE) + direction * QUERY_TILE, patch.first_key - patch.offset
        if not 0 <= lane < block.rows:
            lane, first_key = 0 if direction > 0 else (block.tiles - 1) * QUERY_TILE, first_key + plan.key_tile
        rows, keys = min(QUERY_TILE, block.rows - lane), min(plan.key_tile, block.end_key - first_key)
        expect_rows(lines, query_table(plan, array, block.head), block.first_row + lane, rows, first_key, keys)
