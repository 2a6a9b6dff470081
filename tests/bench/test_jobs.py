"""A comparison is fair only if every job computes the same thing."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from attngrad.bench import Case, jobs
from attngrad.bench.measurement import PEERS


def values(job):
    return [np.asarray(x.detach() if isinstance(x, torch.Tensor) else x) for x in job()]


@pytest.mark.parametrize(
    "case",
    [
        Case(2, 4, 9, 8, key_heads=2, causal=True),
        Case(1, 2, 3, 8, keys=20, causal=True, forward_only=True),
        Case(2, 2, 30, 8, causal=True, documents=7, bias=True),
        Case(1, 2, 30, 8, window=4, softcap=1.5, sinks=True),
        Case(1, 2, 300, 4, causal=True, window=20, sliced_peer=True),
        Case(1, 2, 30, 4, causal=True, documents=7, sliced_peer=True),
    ],
    ids=str,
)
def test_every_route_gives_our_results(case):
    ours = values(jobs.ours_in_numpy(case))
    others = {(peer, name): job for peer, routes in PEERS.items() for name, job in routes(case).items()}
    assert len(others) >= 2
    for route, job in (others | {"ours": jobs.ours_in_pytorch(case)}).items():
        for theirs, expected in zip(values(job), ours, strict=True):
            assert_allclose(theirs, expected, atol=2e-5, err_msg=str(route))


def test_operations_count_the_visible_scores():
    assert Case(2, 3, 10, 4).operations == 14 * 2 * 3 * 100 * 4
    assert Case(1, 1, 10, 4, causal=True, window=1, forward_only=True).operations == 4 * 19 * 4


def test_no_peer_is_asked_for_tables_that_would_exhaust_memory():
    assert not any(routes(Case(1, 1, 40_000, 1, causal=True, softcap=30.0)) for routes in PEERS.values())
