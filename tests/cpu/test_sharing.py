"""Calls long enough to be cut into blocks and splits: right, and the same bits on any number of threads."""

import ml_dtypes
import numpy as np
import pytest

from tests.conformance.cases import Case, Shape
from tests.conformance.judge import assert_accurate
from tests.cpu.harness import CPU, on_threads

ONE_LONG_HEAD = Shape((), 1, 1, 1100, 1100, 24, 17)
MANY_HEADS = Shape((7,), 4, 2, 150, 270, 16, 9)


def assert_right_on_any_threads(arguments):
    with on_threads(1):
        alone = CPU(**arguments)
    assert_accurate(alone, arguments)
    for threads in 2, 3, 16:
        with on_threads(threads):
            shared = CPU(**arguments)
        assert [name for name in alone if alone[name].tobytes() != shared[name].tobytes()] == []


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "case",
    [
        Case("one head", ONE_LONG_HEAD),
        Case("causal", ONE_LONG_HEAD, ("causal", "dropout")),
        Case("window", ONE_LONG_HEAD, ("window", "sinks")),
        Case("documents", ONE_LONG_HEAD, ("segments", "padding")),
        Case("block mask", ONE_LONG_HEAD, ("block_mask", "full_bias")),
        Case("one key head", Shape((), 6, 1, 300, 300, 16, 9), ("causal", "alibi")),
        Case("many heads", MANY_HEADS, ("padding", "softcap")),
        Case("one query", Shape((2,), 3, 3, 1, 4500, 32, 48), ("sinks", "lse")),
        Case("few queries", Shape((2,), 4, 2, 3, 3333, 17, 8), ("padding", "dropout", "bias")),
        Case("some queries", Shape((), 2, 1, 70, 2600, 16, 9), ("own_offsets", "sinks")),
    ],
    ids=lambda case: case.name,
)
def test_shapes(case, dtype):
    assert_right_on_any_threads(case.build(dtype))


@pytest.mark.parametrize("shape", [(1, 4, 150, 270), (7, 1, 150, 270), (150, 270), (7, 1, 1, 270), (1, 4, 150, 1)])
def test_a_bias_that_tasks_share(shape):
    arguments = Case("shared bias", MANY_HEADS, ("causal", "sinks", "lse")).build(np.float32)
    assert_right_on_any_threads(arguments | {"bias": np.random.default_rng(0).standard_normal(shape, np.float32)})


@pytest.mark.parametrize("triangle", [np.triu, np.tril])
def test_tiles_whose_weights_all_vanish(triangle):
    arguments = Case("vanishing", Shape((), 2, 2, 403, 403, 16, 9), ("dropout",)).build(np.float32)
    bias = np.full((403, 403), -1e9, np.float32)
    assert_right_on_any_threads(arguments | {"bias": bias - triangle(bias)})


def test_a_shared_bias_whose_tokens_straddle_blocks():
    arguments = Case("groups of three", Shape((4,), 6, 2, 200, 300, 16, 9)).build(np.float32)
    assert_right_on_any_threads(arguments | {"bias": np.random.default_rng(0).standard_normal((200, 300), np.float32)})
