"""What the layers' kernels share: how they are started, and how their threads get tasks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from attngrad.cpu.compiler import compiled
from attngrad.cpu.ir.system import atomic_add
from attngrad.cpu.ir.tile import address_of
from attngrad.cpu.kernel import CACHE_LINE, extra_words, launch

_LINE = [0] * (CACHE_LINE // 8)


def run_tasks(
    body: Any, plan_type: Any, fields: tuple, dtype: np.dtype, tasks: int, threads: int, words: Sequence[int]
) -> None:
    """The plan's last fields are `tasks`, `threads` and `counters`: where, after `words`, each thread has its own."""
    if tasks:
        threads = min(threads, tasks)
        plan = plan_type(*fields, tasks, threads, len(words) + len(_LINE))
        launch(body, plan, dtype, threads, [*words, *_LINE * (threads + 1)])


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
