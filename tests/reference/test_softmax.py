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
