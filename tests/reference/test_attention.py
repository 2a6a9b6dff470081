import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from attngrad import reference
from attngrad.reference.accuracy import expected_results
from tests.conformance.cases import Case, Shape


def test_every_step_of_one_head_worked_by_hand():
    steps = reference.attention_forward([[1, 1, 0, 0], [0, 0, 1, 1]], [[1, -1, 0, 0], [0, 0, 1, -1]], [[2, 0], [1, 1]])
    back = reference.attention_backward([[1, 0], [0, 2]], steps)
    assert_allclose(steps.A, np.full((2, 2), 0.5))
    assert_allclose(steps.O, [[1.5, 0.5], [1.5, 0.5]])
    assert_allclose(back.dV, [[0.5, 1], [0.5, 1]])
    assert_allclose(back.dA, [[2, 1], [0, 2]])
    assert_allclose(back.row_term, [1.5, 1])
    assert_allclose(back.dS, [[0.25, -0.25], [-0.5, 0.5]])
    assert_allclose(back.dQ, [[0.125, -0.125, -0.125, 0.125], [-0.25, 0.25, 0.25, -0.25]])
    assert_allclose(back.dK, [[0.125, 0.125, -0.25, -0.25], [-0.125, -0.125, 0.25, 0.25]])


def test_two_queries_and_three_keys_worked_by_hand():
    """A is not symmetric here, so a missing transpose shows."""
    steps = reference.attention_forward([[math.log(2)], [0.0]], [[1], [0], [0]], [[1], [1], [0]])
    back = reference.attention_backward([[1], [3]], steps)
    assert_allclose(steps.A, [[1 / 2, 1 / 4, 1 / 4], [1 / 3, 1 / 3, 1 / 3]])
    assert_allclose(back.dV, [[1.5], [1.25], [1.25]])
    assert_allclose(back.dS, [[0.125, 0.0625, -0.1875], [1 / 3, 1 / 3, -2 / 3]])


def test_all_options_together_mean_what_a_loop_over_scores_means():
    """The oracle's own oracle."""
    shape = Shape(batch=(2,), heads=4, key_heads=2, queries=9, keys=12, key_size=3, value_size=5)
    call = Case("loop", shape, ("key_mask", "full_bias", "alibi", "sinks")).build(np.float64)
    rng = np.random.default_rng(0)
    mask, query_ids, key_ids = rng.random((9, 12)) < 0.9, np.arange(9) // 5, np.arange(12) // 7
    call |= {"scale": 0.7, "softcap": 2.0, "window": (4, 1), "q_offset": 2, "mask": mask}
    del call["dout"]
    steps = reference.attention_forward(**call, segments=(query_ids, key_ids))

    for b, h, i in itertools.product(range(2), range(4), range(9)):
        total, out = math.exp(call["sinks"][h]), np.zeros(5)
        for j in range(12):
            if -4 <= j - (i + 2) <= 1 and mask[i, j] and call["key_mask"][b, j] and query_ids[i] == key_ids[j]:
                score = 2 * math.tanh(0.7 * call["q"][b, h, i] @ call["k"][b, h // 2, j] / 2)
                weight = math.exp(score + call["bias"][b, h, i, j] - call["alibi"][h] * abs(i + 2 - j))
                total, out = total + weight, out + weight * call["v"][b, h // 2, j]
        assert_allclose(steps.O[b, h, i], out / total, atol=1e-14)
        assert steps.lse[b, h, i] == pytest.approx(math.log(total))


@pytest.mark.parametrize("tile", [1, 4, 64])
def test_the_tiled_passes_equal_the_plain_ones(tile):
    rng = np.random.default_rng(tile)
    Q, K, V, dO = (2 * rng.standard_normal(shape) for shape in ((7, 3), (10, 3), (10, 5), (7, 5)))
    steps = reference.attention_forward(Q, K, V)
    back = reference.attention_backward(dO, steps)
    O, largest, total = reference.tiled_forward(Q, K, V, tile)
    assert_allclose(O, steps.O)
    gradients = reference.tiled_backward(dO, Q, K, V, O, largest, total, tile)
    for tiled, plain in zip(gradients, (back.dQ, back.dK, back.dV), strict=True):
        assert_allclose(tiled, plain, atol=1e-12)


@pytest.mark.parametrize(("dtype", "slip"), [(np.float64, 1e-13), (np.float32, 2e-5), (np.float16, 0.05)])
def test_the_accuracy_rule_accepts_rounding_and_refuses_a_small_slip(dtype, slip):
    for name, expected in expected_results(**Case("rule", options=("bias", "causal")).build(dtype)).items():
        assert expected.accepts(expected.value.astype(dtype)), name
        assert not expected.accepts(expected.value * (1 + slip)), name
        assert not expected.accepts(np.full_like(expected.value, np.nan)), name


def test_the_accuracy_rule_takes_a_kernels_own_dropout_pattern():
    q, v = np.zeros((1, 1)), np.array([[1.0], [3.0]])
    expected = expected_results(q, 0 * v, v, q + 1, keep=np.array([[0.0, 2.0]]))
    assert (expected["out"].value.tolist(), expected["dv"].value.tolist()) == ([[3]], [[0], [1]])
