import pytest

from attngrad.memory import GPTShape, account, fit, remedies
from tests.memory.families import small_config

SHAPE = GPTShape(layers=24, heads=16, width=1024)


def options_for(ledger, capacity):
    found = remedies(ledger, capacity)
    assert all(fit(ledger.changed(**remedy.options), capacity).fits for remedy in found)
    return [remedy.options for remedy in found]


def test_nothing_is_suggested_for_a_step_that_fits():
    assert remedies(account(SHAPE), "80GB") == []


def test_the_cheapest_change_comes_first():
    found = options_for(account(SHAPE, attention="plain", batch=4, length=4096), "40GB")
    assert found[:3] == [{"attention": "fused"}, {"batch": 1, "accumulate": True}, {"recompute": True}]


@pytest.mark.parametrize("capacity", ["7GB", "9GB", "12GB"])
def test_no_change_in_a_combination_can_be_spared(capacity):
    ledger = account(SHAPE, attention="plain", length=16384)
    first = options_for(ledger, capacity)[0]
    assert len(first) > 1
    for spared in first:
        rest = {name: value for name, value in first.items() if name != spared}
        assert not fit(ledger.changed(**rest), capacity).fits


def test_no_drastic_change_is_made_for_nothing_or_made_twice():
    assert options_for(account(SHAPE, lora_rank=8, batch=16), "6GB") == [{"batch": 3, "accumulate": True}]
    adapted = account(GPTShape(32, 32, 4096), lora_rank=8)
    assert {"quantize": 4} in options_for(adapted, "16GB")
    assert {"recompute": True} in options_for(adapted, "16GB")


def test_the_fewest_devices_and_the_lowest_zero_stage():
    assert options_for(account(70e9), "80GB") == [{"zero": 3, "devices": 16}]
    assert options_for(account(7.5e9, devices=64), "40GB")[0] == {"zero": 1}


def test_a_traced_model_too_large_to_train_whole_is_offered_qlora():
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}
    found = options_for(account(small_config("LlamaForCausalLM", **sizes), length=256), "8GiB")
    assert found[-1] == {"lora_rank": 16, "quantize": 4}
