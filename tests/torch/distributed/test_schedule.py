import itertools

import numpy as np
import pytest

from attngrad.problem import Settings
from attngrad.torch.distributed.schedule import Schedule, chunks, shard_lengths

CAUSAL = Settings(1.0, right=0)


def positions(*spans):
    return np.array([span.start + index for span in spans for index in range(span.size)], int)


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_shards_cover_the_sequence_evenly(ranks):
    for length in range(40):
        held = [chunk for rank in range(ranks) for chunk in chunks(length, rank, ranks)]
        assert sorted(positions(*held)) == list(range(length))
        assert np.ptp(shard_lengths(length, ranks)) <= 1


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_causal_work_is_even_across_the_ranks_in_every_step(ranks):
    schedule = Schedule(CAUSAL, 10_007, 10_007, ranks)
    work = [
        [
            sum(q.size * k.size for k in step.borrowed for q in schedule.viewers(rank, k))
            for step in schedule.steps(rank)
        ]
        for rank in range(ranks)
    ]
    assert np.max(work) < 1.02 * np.min(work)


@pytest.mark.parametrize(
    ("left", "right", "q_offset"), list(itertools.product([None, 0, 5], [None, 0, 3], [0, -9, 20]))
)
def test_exactly_the_queries_that_see_a_block_are_given_it(left, right, q_offset):
    schedule = Schedule(Settings(1.0, left, right, q_offset), 41, 53, 3)
    for rank, owner, index in itertools.product(range(3), range(3), range(2)):
        queries, keys = positions(*chunks(41, rank, 3)), chunks(53, owner, 3)[index]
        ahead = positions(keys) - queries[:, None] - q_offset
        sees = ((left is None or -ahead <= left) & (right is None or ahead <= right) & np.ones_like(ahead, bool)).any(
            axis=1
        )
        assert positions(*schedule.viewers(rank, keys)).tolist() == queries[sees].tolist()


def test_a_narrow_window_borrows_only_from_neighbours():
    steps = Schedule(Settings(1.0, left=100, right=0), 65_536, 65_536, 8).steps(3)
    assert [(step.owner, span.size) for step in steps for span in step.borrowed] == [(2, 1024), (4, 1024)]


def test_no_rank_holds_all_the_keys_even_with_two_ranks():
    steps = Schedule(Settings(1.0), 4096, 4096, 2).steps(0)
    in_flight = [sum(span.size for span in a.borrowed + b.borrowed) for a, b in itertools.pairwise(steps)]
    assert 2048 + max(in_flight) == 0.75 * 4096
