"""The dropout pattern of `attngrad.dropout`, a patch at a time."""

from typing import NamedTuple

import numpy as np

from attngrad import dropout
from attngrad.cpu.compiler import compiled, inlined
from attngrad.cpu.ir.lanes import Lanes
from attngrad.cpu.ir.tile import Pointer, load
from attngrad.cpu.kernel import take
from attngrad.cpu.patches import Patch
from attngrad.cpu.plan import QUERY_TILE, SEED, Plan, has, key_table
from attngrad.cpu.visibility import Block, read_word

UINT32 = np.uint32(0)
_absorb, _draw = inlined(dropout.absorb), inlined(dropout.draw)


class Pattern(NamedTuple):
    row_low: Pointer
    row_high: Pointer
    keys: Pointer  # for the current key tile


@inlined
def take_pattern(cursor: Pointer, plan: Plan) -> Pattern:
    rows = plan.block_tiles * QUERY_TILE
    return Pattern(take(cursor, rows, UINT32), take(cursor, rows, UINT32), take(cursor, plan.key_tile, UINT32))


@compiled
def hash_rows(plan: Plan, pattern: Pattern, block: Block) -> None:
    if has(plan, SEED):
        entry, key_head = divmod(block.head, plan.key_heads)
        stream = _absorb(np.uint64(0), np.uint64(read_word(key_table(plan, SEED, block.head), 0, 0)))
        stream = _absorb(stream, np.uint64(entry % plan.numbered_entries))
        for lane in range(block.rows):
            query, member = divmod(block.first_row + lane, plan.group)
            head = np.uint64(key_head * plan.group + member)
            row = _absorb(_absorb(stream, head), np.uint64(query + plan.query_start))
            pattern.row_low[lane], pattern.row_high[lane] = row, row >> np.uint64(32)


@compiled
def hash_keys(plan: Plan, pattern: Pattern, first_key: int) -> None:
    if has(plan, SEED):
        for key in range(plan.key_tile):
            pattern.keys[key] = _absorb(np.uint64(0), np.uint64(first_key + key + plan.key_start))


@inlined
def is_kept(pattern: Pattern, threshold: int, patch: Patch, key: int, lane: int) -> Lanes:
    low, high = load(pattern.row_low, patch.lane + lane), load(pattern.row_high, patch.lane + lane)
    return _draw(low, high, pattern.keys[patch.offset + key]) >= threshold
