"""What the layers' kernels share: how they are started, find their arrays and get their tasks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from attngrad.cpu.compiler import compiled, inlined
from attngrad.cpu.ir.system import atomic_add
from attngrad.cpu.ir.tile import address_of, pointer_at
from attngrad.cpu.kernel import CACHE_LINE, extra_words, launch

_LINE = [0] * (CACHE_LINE // 8)
_OBJECT_HEADER = object.__basicsize__


def run_tasks(
    body: Any, plan_type: Any, fields: tuple, dtype: np.dtype, tasks: int, threads: int, words: Sequence[int]
) -> None:
    """The plan's last fields are `tasks`, `threads` and `counters`: where, after `words`, each thread has its own."""
    if tasks:
        threads = min(threads, tasks)
        plan = plan_type(*fields, tasks, threads, len(words) + len(_LINE))
        launch(body, plan, dtype, threads, [*words, *_LINE * (threads + 1)])


@inlined
def data_of(array: int) -> int:
    """The address of the numbers of `id(array)`, which NumPy's C interface puts first in the object.

    `array.ctypes.data` takes a microsecond, and a small model's step passes a thousand arrays.
    """
    return pointer_at(array + _OBJECT_HEADER, array)[0]


@compiled
def next_task(plan: Any, thread: int) -> int:
    """A task of the thread's own share, whose rows its cache still holds; failing that another's; -1 at the end."""
    counters = address_of(extra_words(plan)) + 8 * plan.counters
    for turn in range(plan.threads):
        share = (thread + turn) % plan.threads
        task = share * plan.tasks // plan.threads + atomic_add(counters + CACHE_LINE * share, 1)
        if task < (share + 1) * plan.tasks // plan.threads:
            return task
    return -1
