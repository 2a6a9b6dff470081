"""What the launcher tells the attention kernels, and how they find their arrays and tasks in it.

A *head* is one key head of one batch entry. Its *rows* are the queries of all the query heads that read it, so grouped
heads share each tile of K and V. A task is a *block* of a head's rows: a few tiles of QUERY_TILE.
"""

from typing import NamedTuple

from attngrad.cpu.compiler import compiled, inlined
from attngrad.cpu.host import LANES
from attngrad.cpu.kernel import CACHE_LINE, claim_task, extra_words, round_up
from attngrad.cpu.ndarray import describe
from attngrad.cpu.table import Table

QUERY_TILE = 64
FEW_ROWS = LANES // 2  # up to this many rows would leave most lanes empty, and take their scores by dot products
FEWEST_ROWS = 3  # and up to this many weigh the values one row at a time


class Plan(NamedTuple):
    batch_axes: int
    key_heads: int
    heads: int
    group: int
    rows: int
    keys: int
    key_size: int
    value_size: int

    scale: float
    softcap: float  # 0 for none
    left: int
    right: int
    q_offset: int
    threshold: int  # of dropout
    keep_factor: float
    query_start: int
    key_start: int
    numbered_entries: int  # batch entries that share a seed

    paired: int  # 1 where products take bfloat16 pairs
    longest_sum: int  # terms in one chain of additions of a score
    key_tile: int
    block_tiles: int
    blocks: int  # in a head
    shares: int  # of the heads, for `claim_task`

    splits: int = 1  # forward: the parts that a head's keys are divided into, each a task
    slots: int = 0  # backward: for how many heads of a share there is room to sum dK and dV
    shares_bias: int = 0  # backward: 1 if the bias is broadcast, so that tasks add to the same gradients


# The launch's extra words are the `id` of each of these arrays, or 0; a kernel's own arrays follow them. All have
# the axes (*batch, heads, rows, columns), any of size 1 to broadcast.
Q, K, V, BIAS, SINKS, ALIBI, MASK, KEY_MASK, QUERY_IDS, KEY_IDS, OFFSETS, SEED = range(12)
KEY_ID_RANGES, BIAS_SURVEY, MASK_SURVEY, STATISTICS = range(12, 16)
# But for these two, which are flat: wide numbers that tasks share (partial outputs, or dK and dV), and zeroed words.
_SHARED, _COUNTERS, OWN_ARRAYS = range(16, 19)


@inlined
def has(plan: Plan, array: int) -> bool:
    return extra_words(plan)[array] != 0


@inlined
def shared_address(plan: Plan) -> int:
    return round_up(describe(extra_words(plan)[_SHARED])[0], CACHE_LINE)


@inlined
def counter(plan: Plan, index: int) -> int:
    """The address of a word that starts at 0."""
    return describe(extra_words(plan)[_COUNTERS])[0] + 8 * index


@compiled
def _table(plan: Plan, array: int, head: int, group: int) -> Table:
    address, storage, shape, strides = describe(extra_words(plan)[array])
    sizes, axis = describe(extra_words(plan)[Q])[2], plan.batch_axes
    entry, key_head = divmod(head, plan.key_heads)
    for outer in range(axis - 1, -1, -1):
        entry, index = divmod(entry, sizes[outer])
        address += index * strides[outer] * (shape[outer] > 1)
    head_step, row_step = strides[axis] * (shape[axis] > 1), strides[axis + 1] * (shape[axis + 1] > 1)
    column_step = strides[axis + 2] * (shape[axis + 2] > 1)
    return Table(address + key_head * group * head_step, storage, group, head_step, row_step, column_step)


@inlined
def query_table(plan: Plan, array: int, head: int) -> Table:
    """One head of an array that has a row for each query. Of an absent array, a table that must not be read."""
    return _table(plan, array if has(plan, array) else Q, head, plan.group)


@inlined
def key_table(plan: Plan, array: int, head: int) -> Table:
    """One head of an array that has key heads."""
    return _table(plan, array if has(plan, array) else K, head, 1)


@inlined
def next_task(plan: Plan, thread: int) -> int:
    """-1 at the end. With splits, it is `task * splits + split`."""
    return claim_task(plan, thread, plan.shares, plan.heads, plan.blocks * plan.splits)


@inlined
def locate(plan: Plan, task: int) -> tuple[int, int]:
    """(head, block). A head's last blocks come first: under a causal mask they are the longest."""
    head, step = divmod(task, plan.blocks)
    return head, plan.blocks - 1 - step
