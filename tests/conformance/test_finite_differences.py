"""Each route's gradients against central differences of its own forward pass, with no oracle."""

import numpy as np
import pytest

from tests.conformance.cases import OPTIONS, Case, Shape, generator
from tests.conformance.route import on_cases

STEP = 1e-5
SHAPE = Shape(batch=(2,), heads=4, key_heads=2, queries=11, keys=13, key_size=5, value_size=3)
MIXTURE = ("scale", "causal", "key_mask", "softcap", "bias", "alibi", "sinks", "dropout", "lse")


@on_cases([Case("mixture", SHAPE, MIXTURE), *(Case(option, SHAPE, (option,)) for option in OPTIONS)], "float64")
def test_gradients_are_the_slopes_of_the_output(case, dtype, route):
    arguments = case.build(dtype)

    def loss(name, change):
        results = route(**arguments | {name: arguments[name] + change})
        return sum(np.sum(results[key] * arguments[f"d{key}"]) for key in ("out", "lse") if key in results)

    results = route(**arguments)
    for name in ("q", "k", "v", "bias", "sinks"):
        if name in arguments:
            direction = generator(name).standard_normal(arguments[name].shape)
            slope = (loss(name, STEP * direction) - loss(name, -STEP * direction)) / (2 * STEP)
            assert np.sum(results[f"d{name}"] * direction) == pytest.approx(slope, rel=1e-6, abs=1e-7), name
