import numpy as np
import pytest

import attngrad
from tests.conformance.cases import Case
from tests.conformance.judge import assert_accurate
from tests.cpu.harness import CPU


def test_a_bias_for_no_keys_has_a_zero_gradient():
    q, k = np.ones((5, 4), np.float32), np.ones((0, 4), np.float32)
    np.full((5, 1), np.nan, np.float32)  # freed at once, for the gradient to reuse
    assert np.array_equal(CPU(q, k, k, bias=np.ones((5, 1), np.float32))["dbias"], np.zeros((5, 1)))


@pytest.mark.parametrize(("softcap", "scale"), [(1e-40, 0.3), (1e30, 1e-9), (1e300, 0.3)])
def test_extreme_soft_caps(softcap, scale):
    arguments = Case("caps").build(np.float32)
    arguments |= {"q": arguments["q"] * np.float32(0.3 / scale), "scale": scale}
    results = CPU(**arguments, softcap=softcap)
    if softcap > 1:
        assert_accurate(results, arguments)
    else:  # every score is squashed to nothing
        assert np.allclose(results["out"], CPU(**arguments | {"scale": 0})["out"], atol=1e-6)
        assert not results["dq"].any()


def test_arguments_that_would_be_misread_are_refused():
    q = np.ones((3, 4), np.float32)
    with pytest.raises(ValueError, match="expected a finite number"):
        attngrad.attention(q, q, q, scale=10**400)
    with pytest.raises(TypeError, match="k is a masked array"):
        attngrad.attention(q, np.ma.array(q), q)
    with pytest.raises(TypeError, match="bias is a masked array"):
        attngrad.attention(q, q, q, bias=np.ma.zeros((3, 3)))


@pytest.mark.filterwarnings("error")
def test_gradients_that_overflow_half_precision_are_infinite_without_a_warning():
    q, v = np.zeros((2, 50, 4), np.float16), np.full((2, 50, 4), 100, np.float16)
    results = CPU(q, q, v, dout=v, sinks=np.full(2, 4, np.float16), bias=np.zeros((1, 1), np.float16))
    assert np.isneginf(results["dsinks"]).all()
    assert np.isposinf(results["dbias"]).all()
