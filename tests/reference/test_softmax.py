import numpy as np
import pytest
from numpy.testing import assert_allclose

from attngrad.reference import softmax, softmax_backward, softmax_jacobian

P = np.array([0.5, 0.25, 0.25])


def test_softmax_worked_by_hand():
    assert_allclose(softmax(np.array([np.log(2), 0, 0])), P)


def test_jacobian_worked_by_hand():
    assert_allclose(softmax_jacobian(P), [[0.25, -0.125, -0.125], [-0.125, 0.1875, -0.0625], [-0.125, -0.0625, 0.1875]])


@pytest.mark.parametrize(("dp", "dz"), [([1.0, 1, 0], [0.125, 0.0625, -0.1875]), ([1.0, 0, 2], [0, -0.25, 0.25])])
def test_short_backward_equals_the_jacobian_product(dp, dz):
    assert_allclose(softmax_backward(P, np.array(dp)), dz)
    assert_allclose(np.array(dp) @ softmax_jacobian(P), dz)


def test_jacobian_rows_sum_to_zero_and_vanish_when_saturated():
    assert_allclose(softmax_jacobian(softmax([0.3, -1.2, 2.0])).sum(axis=-1), 0, atol=1e-16)
    assert abs(softmax_jacobian(softmax([10, 0, 0]))).max() < 1e-4


def test_adding_one_number_to_every_score_changes_nothing():
    assert_allclose(softmax(np.array([np.log(2), 0, 0]) + 1000), P)


def test_a_hidden_position_has_no_weight_and_no_gradient():
    p = softmax([1, -np.inf, 2])
    assert p[1] == softmax_backward(p, [3, 5, 7])[1] == 0
    assert not softmax([-np.inf, -np.inf]).any()
