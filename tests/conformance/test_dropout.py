"""Every route draws the one dropout pattern, whose statistics are tested in tests/test_dropout.py."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from attngrad import dropout
from attngrad.problem import Problem, Settings
from tests.conformance.cases import Case, Shape
from tests.conformance.route import on_routes


def identities(dtype, *shape):
    return np.broadcast_to(np.eye(shape[-1], dtype=dtype), (*shape, shape[-1])).copy()


@on_routes()
@pytest.mark.parametrize(("queries", "key_size", "seed"), [(67, 1, 0), (2, 24, -(2**40) - 7)])
def test_both_passes_draw_the_documented_pattern(route, dtype, queries, key_size, seed):
    # With equal scores, and identity matrices for V and dO, the output and dV are the dropped weights themselves.
    q, k = np.zeros((2, 2, queries, key_size), dtype), np.zeros((2, 2, 70, key_size), dtype)
    v = identities(dtype, 2, 2, 70)
    results = route(q, k, v, v[..., :queries, :], dropout=0.3, seed=seed)
    kept = dropout.kept(Problem(Settings(1.0, dropout=0.3), q, k, v, seed=np.array(seed)))
    assert_array_equal(results["out"] != 0, kept)
    assert_array_equal(results["dv"].mT[..., :queries, :] != 0, kept)
    assert_allclose(results["out"][kept].astype(np.float64), 1 / 70 / 0.7, rtol=0.01)


@on_routes("float32")
def test_a_rate_of_one_drops_everything(route, dtype):
    results = route(**Case("all dropped", Shape((), 2, 1, 19, 19)).build(dtype), dropout=1.0, seed=3)
    assert not any(result.any() for result in results.values())


@on_routes("float32", scores=70_000**2)
def test_the_pattern_does_not_wrap_past_32_bits_of_scores(route, dtype):
    length, tail = 70_000, 40
    q, v = np.zeros((1, length, 1), dtype), np.zeros((1, length, tail), dtype)
    v[0, -tail:] = np.eye(tail)
    results = route(q, q, v, v, window=(tail, tail), dropout=0.5, seed=11)
    settings = Settings(1.0, dropout=0.5, query_start=length - tail, key_start=length - tail)
    kept = dropout.kept(Problem(settings, q[:, -tail:], q[:, -tail:], v[:, -tail:], seed=np.array(11)))
    assert_array_equal(results["out"][:, -tail:] != 0, kept)
    assert_array_equal(results["dv"][:, -tail:].mT != 0, kept)
