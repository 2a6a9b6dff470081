import itertools
import time

from attngrad.bench import Timings, interleaved


def test_jobs_take_turns_after_one_untimed_call():
    calls = []

    def job(name):
        calls.append(name)
        time.sleep(0.002)

    timings = interleaved({"a": lambda: job("a"), "b": lambda: job("b")}, seconds=0, min_rounds=2)
    assert "".join(name for name, _ in itertools.groupby(calls)) == "ababab"
    assert [len(samples) for samples in timings.samples.values()] == [2, 2]
    assert timings.median("a") >= 0.002


def test_a_ratio_pairs_the_times_of_one_round():
    timings = Timings({"slow": [2, 20, 4], "fast": [1, 10, 8]})
    assert (timings.median("slow"), timings.ratio("slow", "fast")) == (4, 2)
