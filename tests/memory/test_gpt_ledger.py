"""The formulas against what the layers of `attngrad.nn` really keep."""

from collections import Counter

import numpy as np
import pytest

from attngrad import nn
from attngrad.memory import GPTShape, account

BATCH, LENGTH = 3, 11
SIZES = {"vocab": 29, "layers": 2, "heads": 4, "width": 24}
UNUSUAL = {"kv_heads": 2, "hidden": 40, "bias": True, "tied": False, "dropout": 0.25}


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", "float32"), ("mixed", "bfloat16")])
@pytest.mark.parametrize("attention", ["plain", "fused"])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("settings", [{}, UNUSUAL], ids=["usual", "unusual"])
def test_the_ledger_equals_what_the_gpt_keeps(precision, dtype, attention, recompute, settings):
    config = nn.GPTConfig(**SIZES, **settings, length=LENGTH, attention=attention, recompute=recompute)
    model = nn.GPT(config, dtype=dtype, seed=0)
    model.forward(*np.random.default_rng(0).integers(config.vocab, size=(2, BATCH, LENGTH)))
    kept = Counter((array.nbytes, array.dtype.name) for array in model.kept().values())
    _, gradients = model.backward()
    ledger = account(config, batch=BATCH, precision=precision)

    assert Counter((entry.nbytes, entry.dtype) for entry in ledger.entries for _ in range(entry.copies)) == kept
    assert ledger.parameters == sum(array.size for array in model.params.values())
    assert ledger.weights == sum(array.nbytes for array in model.params.values())
    assert ledger.gradients == sum(array.nbytes for array in gradients.values())
    assert ledger.optimizer == sum(array.nbytes for array in nn.AdamW(model.params).state.values())


def test_a_shape_has_the_defaults_of_the_gpt():
    from_config, from_shape = account(nn.GPTConfig(**SIZES, length=LENGTH)), account(GPTShape(**SIZES), length=LENGTH)
    assert (from_shape.state, from_shape.entries) == (from_config.state, from_config.entries)
