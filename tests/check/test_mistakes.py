import json

import numpy as np
import pytest

from attngrad import reference
from attngrad.check import MISTAKES, check_layer, right_gradients

NEEDED = {"": {}, "mask": {"causal": True}, "dropout": {"dropout": 0.3, "seed": 1}, "softcap": {"softcap": 2.0}}


def layer(batch=2, length=7, width=12, heads=3, **options):
    rng = np.random.default_rng(0)
    X, dout = rng.normal(size=(2, batch, length, width))
    return dout, reference.multi_head_forward(X, *rng.normal(size=(4, width, width)) * 0.4, heads, **options)


@pytest.mark.parametrize("sizes", [(2, 7, 12, 3), (2, 4, 8, 2)])
@pytest.mark.parametrize("name", [name for name, mistake in MISTAKES.items() if mistake.needs in NEEDED])
def test_a_mistake_planted_in_a_layer_is_named(name, sizes):
    dout, steps = layer(*sizes, **NEEDED[MISTAKES[name].needs])
    report = check_layer(MISTAKES[name].backward(dout, steps), dout, steps)
    assert [diagnosis.name for diagnosis in report.diagnoses] == [name]
    assert list(report.diagnoses[0].inputs) == report.wrong
    assert MISTAKES[name].formula in str(report)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["wrong"] == report.wrong


def test_right_gradients_are_the_references():
    dout, steps = layer(causal=True)
    back = reference.multi_head_backward(dout, steps)
    for name, gradient in right_gradients(dout, steps).items():
        np.testing.assert_array_equal(gradient, getattr(back, f"d{name}"))


@pytest.mark.parametrize("name", [name for name, mistake in MISTAKES.items() if mistake.needs])
def test_a_mistake_that_cannot_show_changes_nothing(name):
    dout, steps = layer()
    check_layer(MISTAKES[name].backward(dout, steps), dout, steps).assert_ok()
