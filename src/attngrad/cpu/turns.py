"""How the tasks of a backward pass add to the same gradients: in task order, one key tile behind each other.

The sums therefore have the same bits on any number of threads, and no thread needs a dK and dV of its own. Tasks wait
only for earlier ones of their share, which were claimed before them, so the earliest never waits.

The counters hold, for each task, 1 + the key that it has reached (0 before it starts), and then, for each head,
how many of its blocks are done (one more when its sums are written out).
"""

from typing import NamedTuple

from attngrad.cpu.compiler import compiled, inlined
from attngrad.cpu.host import LANES
from attngrad.cpu.ir.lanes import Real
from attngrad.cpu.ir.system import atomic_add, atomic_load, atomic_store, pause
from attngrad.cpu.ir.tile import Pointer, Tile, pointer_at, size_of, tile_of
from attngrad.cpu.kernel import pitch_for, round_up
from attngrad.cpu.plan import OWN_ARRAYS, Plan, counter, key_table, query_table, shared_address
from attngrad.cpu.table import write_rows
from attngrad.cpu.tiles import clear
from attngrad.cpu.visibility import Block

DQ, DK, DV, DBIAS, ROW_GRADIENTS, AFTER_GRADIENTS = range(OWN_ARRAYS, OWN_ARRAYS + 6)
_DONE = 2**62


class KeySums(NamedTuple):
    """dK and dV of a head while its blocks add to them."""

    k: Tile
    v: Tile


def slot_size(keys: int, key_size: int, value_size: int) -> int:
    """The numbers in one head's KeySums."""
    return -(-keys // LANES) * LANES * (-(-key_size // LANES) + -(-value_size // LANES) + 2) * LANES


_slot_size = inlined(slot_size)


@inlined
def _head_counter(plan: Plan, head: int) -> int:
    return counter(plan, plan.heads * plan.blocks + head)


@compiled
def _await_above(address: int, bound: int) -> None:
    waited = 0
    while atomic_load(address) <= bound:
        waited = pause(waited)


@compiled
def open_sums(plan: Plan, head: int, index: int, thread: int, like: Real) -> KeySums:
    """The head's first task clears them. A head of one block borrows the thread's own slot, which is in its cache."""
    share = ((head + 1) * plan.shares - 1) // plan.heads
    member, keys = head - share * plan.heads // plan.shares, round_up(plan.keys, LANES)
    slot = thread if plan.blocks == 1 else share * plan.slots + member % plan.slots
    start = shared_address(plan) + slot * _slot_size(plan.keys, plan.key_size, plan.value_size) * size_of(like)
    k = tile_of(pointer_at(start, like), pitch_for(plan.key_size))
    v = tile_of(k[keys], pitch_for(plan.value_size))
    if index == plan.blocks - 1:
        if plan.blocks > 1 and member >= plan.slots:
            _await_above(_head_counter(plan, head - plan.slots), plan.blocks)
        clear(k, keys, plan.key_size)
        clear(v, keys, plan.value_size)
    return KeySums(k, v)


@inlined
def reach(plan: Plan, task: int, key: int) -> None:
    """Say that this task has finished with the keys before `key`."""
    atomic_store(counter(plan, task), key + 1)


@compiled
def await_turn(plan: Plan, task: int, first_key: int, settled: Pointer) -> None:
    """Wait for earlier tasks that add where this one does to leave the key tile. The search starts at `settled[0]`."""
    if not plan.shares_bias and not task - task % plan.blocks <= settled[0] <= task:
        settled[0] = task - task % plan.blocks  # only the head's own blocks matter
    while atomic_load(counter(plan, settled[0])) > _DONE:
        settled[0] += 1
    for earlier in range(settled[0], task):
        progress = counter(plan, earlier)
        if atomic_load(progress) <= first_key + 1 and _collide(plan, task, earlier):
            _await_above(progress, first_key + 1)


@inlined
def _collide(plan: Plan, task: int, other_task: int) -> bool:
    head, other = task // plan.blocks, other_task // plan.blocks
    return head == other or query_table(plan, DBIAS, head).address == query_table(plan, DBIAS, other).address


@compiled
def close_sums(plan: Plan, sums: KeySums, task: int, block: Block) -> None:
    """The head's last task to finish writes them out."""
    reach(plan, task, _DONE)
    if atomic_add(_head_counter(plan, block.head), 1) == plan.blocks - 1:
        for array, tile, size in (DK, sums.k, plan.key_size), (DV, sums.v, plan.value_size):
            write_rows(key_table(plan, array, block.head), tile, 0, plan.keys, 0, size, 0)
        atomic_add(_head_counter(plan, block.head), 1)
