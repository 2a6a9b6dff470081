"""Timing several functions fairly on a machine whose speed drifts."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

Job = Callable[[], object]

_SAMPLE_SECONDS = 0.02  # quicker calls are repeated for this long, which hides the waking of their threads
_IDLE_CHECK_SECONDS, _IDLE_CHECKS = 0.008, 40


@dataclass(frozen=True)
class Timings:
    samples: dict[str, list[float]]  # the seconds of one call, in each round

    def median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def ratio(self, numerator: str, denominator: str) -> float:
        """The median, over the rounds, of the first one's time divided by the second's."""
        rounds = zip(self.samples[numerator], self.samples[denominator], strict=True)
        return statistics.median(first / second for first, second in rounds)


def interleaved(jobs: Mapping[str, Job], seconds: float = 1.0, min_rounds: int = 3) -> Timings:
    """Run the jobs in turn for about so many seconds, after an untimed call of each. Jobs must wait for results."""
    for job in jobs.values():
        job()
    repeats = dict.fromkeys(jobs, 1)
    samples: dict[str, list[float]] = {name: [] for name in jobs}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < min_rounds or time.perf_counter() < deadline:
        for name, job in jobs.items():
            _wait_for_idle_threads()
            while (each := seconds_a_call(job, repeats[name])) * repeats[name] < _SAMPLE_SECONDS / 2:
                repeats[name] = math.ceil(_SAMPLE_SECONDS / max(each, 1e-8))
            samples[name].append(each)
        rounds += 1
    return Timings(samples)


def seconds_a_call(job: Job, repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        job()
    return (time.perf_counter() - start) / repeats


def _wait_for_idle_threads() -> None:
    """Thread pools spin after their work, OpenBLAS's for a tenth of a second, and would take the next job's cores."""
    for _ in range(_IDLE_CHECKS):
        used = time.process_time()
        time.sleep(_IDLE_CHECK_SECONDS)
        if time.process_time() - used < _IDLE_CHECK_SECONDS / 4:
            return
