"""The statistics of the dropout pattern. The conformance suite shows that every back end draws this pattern."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import attngrad
from attngrad import dropout
from attngrad.problem import Problem, Settings

SIGMAS = 5  # the seeds are fixed, so a pass is no matter of luck


def pattern(rate=0.5, seed=0, shape=(2, 4, 256, 256), **starts):
    q, k = np.empty((*shape[:-1], 1)), np.empty((*shape[:-2], shape[-1], 1))
    return dropout.kept(Problem(Settings(1.0, dropout=rate, **starts), q, k, k, seed=np.array(seed)))


def standardised(rate, **options):
    return (pattern(rate, **options) - (1 - rate)) / np.sqrt(rate * (1 - rate))


def assert_mean_is_zero(x):
    assert abs(x.mean()) * np.sqrt(x.size) < SIGMAS


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_the_rate_holds_overall_and_varies_by_row_and_column_as_chance_would(rate):
    x = standardised(rate)
    assert_mean_is_zero(x)
    for axis in -1, -2:
        sums = x.sum(axis=axis) / np.sqrt(x.shape[axis])
        assert abs(sums.var() - 1) < SIGMAS * np.sqrt(2 / sums.size)


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("axis", range(4), ids=["batch", "heads", "rows", "keys"])
def test_neighbours_are_independent(rate, axis):
    x = np.moveaxis(standardised(rate), axis, 0)
    for distance in 1, 2, 3, 16, 64:
        if distance < len(x):
            assert_mean_is_zero(x[distance:] * x[:-distance])


def test_no_two_rows_or_keys_are_alike():
    x = standardised(0.5, shape=(1, 512, 512))[0]
    for table in x, x.T:
        correlations = (table @ table.T / np.sqrt(512))[np.triu_indices(512, 1)]
        assert abs(correlations).max() < 5.5  # the largest of 130,000 normal numbers is near 4.5
        assert correlations.var() == pytest.approx(1, abs=0.02)


def test_the_corners_of_a_rectangle_are_independent():
    """A row's number and a key's that were merely XORed would fail here."""
    x = standardised(0.5)
    assert_mean_is_zero(x[..., ::2, ::2] * x[..., 1::2, ::2] * x[..., ::2, 1::2] * x[..., 1::2, 1::2])


@pytest.mark.parametrize("other", [1, 2, -1, 2**32, 2**62])
def test_neighbouring_seeds_are_independent_even_when_shifted(other):
    x, y = standardised(0.5, seed=0), standardised(0.5, seed=other)
    assert_mean_is_zero(x * y)
    for axis in range(4):
        for shift in 1, -1:
            assert_mean_is_zero(x * np.roll(y, shift, axis))


def test_a_shard_draws_its_part_of_the_whole_pattern():
    part = pattern(shape=(2, 4, 30, 50), query_start=100, key_start=7)
    assert_array_equal(part, pattern()[..., 100:130, 7:57])


def test_numpy_draws_a_seed_from_its_global_generator():
    x = np.random.default_rng(0).standard_normal((9, 4))
    np.random.seed(5)
    first, second = (attngrad.attention(x, x, x, dropout=0.5) for _ in range(2))
    np.random.seed(5)
    assert_array_equal(attngrad.attention(x, x, x, dropout=0.5), first)
    assert (first != second).any()
