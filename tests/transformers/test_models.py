"""Whole models, held to their own `eager` attention."""

import warnings

import pytest
import torch
from transformers import DynamicCache

from attngrad.torch import adapter
from attngrad.transformers import fallback, notices
from tests.transformers.tiny import assert_same, batch, build, outputs, results

DECODERS = ["gpt2", "llama", "gemma2", "gpt_oss", "llama4_text"]


@pytest.fixture(autouse=True)
def _nothing_warned_yet(monkeypatch):
    monkeypatch.setattr(notices, "_warned", set())


@pytest.mark.usefixtures("no_tables")
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", [*DECODERS, "bert", "modernbert", "vit", "t5"])
def test_outputs_and_gradients(name, side, kernel_calls):
    inputs = batch(name, side)
    assert_same(results(build(name), **inputs), results(build(name, "eager"), **inputs))
    assert len(kernel_calls) == (6 if name == "t5" else 2)
    assert not notices._warned


@pytest.mark.usefixtures("no_tables")
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("long", [False, True], ids=["short", "as if long"])
@pytest.mark.parametrize("name", [*DECODERS, "t5"])
def test_greedy_generation(name, cache, long, monkeypatch):
    if long:
        monkeypatch.setattr(fallback, "suits_step", lambda *arguments: False)
    inputs = {key: x for key, x in batch(name, "left").items() if key != "decoder_input_ids"}
    settings = {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    ours, eager = (build(name, kind).generate(**inputs, max_new_tokens=6, **settings) for kind in ("attngrad", "eager"))
    assert torch.equal(ours.sequences, eager.sequences)
    assert_same({"logits": torch.stack(ours.logits)}, {"logits": torch.stack(eager.logits)})


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_second_turn_after_padding(name):
    """The padding is then in the middle, and its position ids must not read as new documents."""
    first, second = batch(name, "right", 7), batch(name, "left", 6)
    real = torch.cat([first["attention_mask"], second["attention_mask"]], 1)
    positions = (real.cumsum(1) - 1) * real

    def run(model):
        cache = DynamicCache(config=model.config)
        model(**first, position_ids=positions[:, :7], cache=cache)
        later = model(second["input_ids"], real, position_ids=positions[:, 7:], cache=cache).logits
        whole = torch.cat([first["input_ids"], second["input_ids"]], 1)
        at_once = outputs(model, input_ids=whole, attention_mask=real, position_ids=positions)
        return {"later": later[second["attention_mask"].bool()], "at once": at_once}

    assert_same(run(build(name)), run(build(name, "eager")))


@pytest.mark.parametrize("boolean", [False, True])
def test_a_users_table_has_the_last_word(boolean):
    """Two continuations of one prefix, whose position ids fall."""
    branch = torch.tensor([0, 0, 0, 1, 1, 2, 2])
    visible = (torch.ones(7, 7).tril().bool() & ((branch == 0) | (branch == branch[:, None])))[None, None]
    additive = torch.where(visible, 0, torch.finfo().min)
    inputs = {"input_ids": torch.arange(3, 10)[None], "position_ids": torch.tensor([[0, 1, 2, 3, 4, 3, 4]])}
    ours = results(build("llama"), attention_mask=visible if boolean else additive, **inputs)
    assert_same(ours, results(build("llama", "eager"), attention_mask=additive, **inputs))


def test_a_model_that_computes_with_its_mask(kernel_calls):
    assert_same(results(build("doge"), **batch("doge")), results(build("doge", "eager"), **batch("doge")))
    assert len(kernel_calls) == 2


@pytest.mark.parametrize("name", ["mpnet", "deberta-v2", "bloom", "gpt_neo"])
def test_a_model_that_bypasses_the_interface_is_right_and_told_once(name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build(name)
        ours = results(build(name), **batch(name))
    assert sum("not accelerated" in str(warning.message) for warning in caught) == 1
    assert_same(ours, results(build(name, "eager"), **batch(name)))


@pytest.mark.parametrize("name", ["llama4_text", "gemma2", "gpt_oss", "modernbert", "t5"])
def test_a_device_without_a_kernel_is_right_and_told_once(name, monkeypatch, kernel_calls):
    monkeypatch.delitem(adapter.FUSED_BACKENDS, "cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = results(build(name), **batch(name, "left"))
    assert sum("not accelerated" in str(warning.message) for warning in caught) == 1
    assert not kernel_calls
    assert_same(ours, results(build(name, "eager"), **batch(name, "left")))


def test_switching_a_loaded_model(kernel_calls):
    model = build("llama", "eager")
    expected = results(model, **batch("llama"))
    model.set_attn_implementation("attngrad")
    assert_same(results(model, **batch("llama")), expected)
    assert len(kernel_calls) == 2


def test_asking_for_weights_is_answered():
    with pytest.warns(UserWarning, match="output_attentions"):
        build("llama")(**batch("llama"), output_attentions=True)
