import numpy as np
import pytest
from numpy.testing import assert_array_equal

from attngrad import reference


def textbook_inputs():
    legacy = np.random.RandomState(42)
    inputs = {"X": 0.5 * legacy.randn(2, 4, 8)} | {name: 0.1 * legacy.randn(8, 8) for name in ("Wq", "Wk", "Wv", "Wo")}
    return inputs, legacy.randn(2, 4, 8), {"heads": 2}


def peaked_inputs():
    """Sizes that all differ, and weights far from uniform."""
    rng = np.random.default_rng(0)
    shapes = {"X": (2, 5, 7), "Wq": (7, 12), "Wk": (7, 12), "Wv": (7, 18), "Wo": (18, 8)}
    inputs = {name: 0.6 * rng.standard_normal(shape) for name, shape in shapes.items()}
    return inputs, rng.standard_normal((2, 5, 8)), {"heads": 3, "causal": True}


def test_the_known_loss():
    inputs, G, options = textbook_inputs()
    loss = np.sum(reference.multi_head_forward(**inputs, **options).out * G)
    assert loss == pytest.approx(0.02153133859169594, rel=1e-12)


@pytest.mark.parametrize("make_inputs", [textbook_inputs, peaked_inputs])
@pytest.mark.parametrize("name", ["X", "Wq", "Wk", "Wv", "Wo"])
def test_each_gradient_agrees_with_central_differences(make_inputs, name):
    inputs, G, options = make_inputs()
    analytic = getattr(reference.multi_head_backward(G, reference.multi_head_forward(**inputs, **options)), f"d{name}")
    numeric = np.zeros_like(analytic)
    for index in np.ndindex(numeric.shape):
        step = np.zeros_like(numeric)
        step[index] = 1e-5
        up, down = (reference.multi_head_forward(**inputs | {name: inputs[name] + s}, **options) for s in (step, -step))
        numeric[index] = np.sum((up.out - down.out) * G) / 2e-5
    assert np.max(abs(analytic - numeric) / np.maximum(abs(analytic), abs(numeric))) < 1e-6


def test_splitting_and_merging_are_inverses():
    x = np.arange(2 * 5 * 12).reshape(2, 5, 12)
    heads = reference.split_heads(x, 3)
    assert_array_equal(heads[:, 1], x[..., 4:8])
    assert_array_equal(reference.merge_heads(heads), x)
    with pytest.raises(ValueError, match="into 5 heads"):
        reference.split_heads(x, 5)


def test_heads_do_not_touch_each_other_in_the_backward_pass():
    inputs, G, options = textbook_inputs()
    steps = reference.multi_head_forward(**inputs, **options).heads
    dO = reference.split_heads(G, 2)
    both = reference.attention_backward(dO, steps)
    second_only = reference.attention_backward(dO * np.array([0, 1])[:, None, None], steps)
    for name in "dQ", "dK", "dV":
        assert not getattr(second_only, name)[:, 0].any()
        assert_array_equal(getattr(second_only, name)[:, 1], getattr(both, name)[:, 1])
