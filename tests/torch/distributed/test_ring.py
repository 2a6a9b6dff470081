"""Real gloo processes against one process."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import attngrad
from tests.conformance.cases import Case, Shape
from tests.conformance.judge import assert_accurate
from tests.conformance.route import DTYPES
from tests.torch.distributed import jobs
from tests.torch.distributed.ranks import world

SELF = Shape(batch=(2,), heads=4, key_heads=2, queries=101, keys=101)
OPTIONS = ("causal", "window", "window_ahead", "padding", "segments", "softcap", "alibi", "sinks", "dropout", "lse")
EVERYTHING = ("causal", "key_mask", "segments", "softcap", "alibi", "sinks", "dropout", "lse")
CASES = [
    Case("plain", SELF),
    *(Case(option, SELF, (option,)) for option in OPTIONS),
    Case("everything", SELF, ("window", *EVERYTHING), ("transposed",)),
    Case("long", Shape((), 1, 1, 701, 701), ("causal", "dropout")),
    Case("cross", Shape(queries=37, keys=90), EVERYTHING),
    Case("rows-that-see-nothing", Shape(queries=90, keys=37), ("q_offset", "scattered_segments", "lse")),
    Case("fewer-tokens-than-ranks", Shape(queries=2, keys=2), EVERYTHING),
    Case("no-keys", Shape(keys=0), ("sinks", "lse")),
]


@pytest.fixture(scope="module")
def run():
    with world(4) as run:
        yield run


def assert_no_errors(outcomes):
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome


@pytest.mark.parametrize(
    ("size", "case", "dtype"),
    [(size, case, "float32") for size in (2, 3, 4) for case in CASES]
    + [(1, CASES[11], "float32")]
    + [(3, CASES[11], dtype) for dtype in ("float64", "bfloat16", "float16")],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_ranks_give_the_result_of_one_process(run, size, case, dtype):
    call = case.build(DTYPES[dtype])
    attngrad.attention_backward(*attngrad.attention_forward(call["q"], call["k"], call["v"]))  # compiles once for all
    outcomes = run(jobs.sharded_results, size, case, DTYPES[dtype])
    assert_no_errors(outcomes)
    assert_accurate(outcomes[-1], call)


@pytest.mark.parametrize("wrapper", ["checkpoint", "compile"])
def test_dropout_follows_the_first_ranks_generator(run, wrapper):
    assert_no_errors(run(jobs.equals_one_process_when_wrapped, wrapper))


def test_a_shard_is_an_early_and_a_late_run_and_unshard_undoes_it(run):
    own, whole = zip(*run(jobs.positions, 10), strict=True)
    assert own == ([0, 1, 9], [2, 3, 8], [4, 7], [5, 6])
    assert whole == (list(range(10)),) * 4


def floats(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("everyone", "second_rank", "message"),
    [
        ({}, {"causal": True}, "disagree on causal"),
        ({}, {"scale": 0.5}, "rank 1 has 0.5"),
        ({}, {"q": floats(4, 6, 8)}, "rank 0 has (2, L, 8) but rank 1 has (4, L, 8)"),
        ({}, {"q": floats(2, 9, 8)}, "hold [6, 9, 6, 6] positions of q"),
        ({}, {"key_mask": np.ones(6, bool)}, "disagree on key_mask"),
        ({"sinks": floats(2)}, {"sinks": floats(2) + 1}, "disagree on sinks"),
        ({"dropout": 0.1, "seed": 1}, {"seed": 2}, "disagree on seed"),
        ({}, {"v": floats(2, 7, 8)}, "6 keys but v has 7"),
        ({}, {"window": "é" * 5000}, "window is"),
        ({"mask": np.ones((6, 6), bool)}, {}, "does not support mask"),
        ({"bias": floats(6, 6)}, {}, "does not support bias"),
        ({"q_offset": np.zeros(6, int)}, {}, "array for q_offset"),
        ({"backend": "reference"}, {}, "backend 'reference'"),
        ({"causal": True}, {"q": floats(2, 6, 8), "q_offset": 0}, "disagree on q_offset"),
        ({"causal": True, "q": floats(2, 2, 8)}, {}, "8 queries, 24 keys"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_on_one_rank_is_a_clear_error_on_all(run, everyone, second_rank, message):
    for outcome in run(jobs.call_with, everyone, second_rank):
        assert isinstance(outcome, ValueError | TypeError)
        assert message in str(outcome)


def test_second_derivatives_are_refused(run):
    assert all(isinstance(outcome, NotImplementedError) for outcome in run(jobs.differentiate_twice))


def assert_told_of_the_loss(outcomes):
    for outcome in outcomes[:-1]:
        assert isinstance(outcome, RuntimeError)
        assert "another rank has died" in outcome.__notes__[0]


def test_a_stalled_rank_is_an_error_on_the_others(run):
    assert_told_of_the_loss(run(jobs.lose_the_last_rank, "stalls"))


def test_a_dead_rank_is_an_error_on_the_others():
    with world(2) as run:
        assert_told_of_the_loss(run(jobs.lose_the_last_rank, "dies"))


def test_the_example_trains_alike_alone_under_ddp_and_under_fsdp(run):
    with world(1) as run_alone:
        (alone,) = run_alone(jobs.example_losses, "fsdp")  # which frees the storage of sinks that the kernel has read
    assert alone[-1] < 0.8 * alone[0]
    for wrap in "ddp", "fsdp":
        outcomes = run(jobs.example_losses, wrap)
        assert_no_errors(outcomes)
        assert_allclose(outcomes[0], alone, rtol=1e-4)
