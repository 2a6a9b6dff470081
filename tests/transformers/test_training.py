"""The ways that people train: dropout, checkpointing, autocast, Trainer, LoRA, torch.compile."""

import peft
import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode

from tests.transformers.tiny import assert_same, batch, build, outputs, results

DROPOUT = {
    "gpt2": {"attn_pdrop": 0.3, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "gemma2": {"attention_dropout": 0.3},
    "gpt_oss": {"attention_dropout": 0.3},
    "bert": {"attention_probs_dropout_prob": 0.3, "hidden_dropout_prob": 0.0},
    "t5": {"dropout_rate": 0.3},
}


def seeded(model, inputs, seed=0):
    torch.manual_seed(seed)
    return results(model, **inputs, use_cache=False)


@pytest.mark.parametrize("name", DROPOUT)
def test_dropout_follows_the_seed_and_survives_checkpointing(name, kernel_calls):
    model, inputs = build(name, **DROPOUT[name]).train(), batch(name)
    plain = seeded(model, inputs)
    assert {options["dropout"] for options in kernel_calls} == {0.3}
    assert not torch.allclose(seeded(model, inputs, seed=1)["out"], plain["out"])
    model.activation_checkpointing_enable()
    assert_same(seeded(model, inputs), plain)


@pytest.mark.parametrize("name", ["gpt2", "gemma2", "gpt_oss", "t5"])
def test_autocast_is_as_accurate_as_eager(name):
    def flat(implementation, enabled):
        with torch.autocast("cpu", enabled=enabled):
            return torch.cat([x.flatten() for x in results(build(name, implementation), **batch(name)).values()])

    exact = flat("eager", False)
    assert (flat("attngrad", True) - exact).norm() < 2 * (flat("eager", True) - exact).norm()


@pytest.mark.parametrize("lora", [False, True])
def test_trainer_follows_eager(lora, tmp_path):
    inputs = batch("llama")
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    examples = [{name: x[row] for name, x in inputs.items()} for row in range(3)]

    def losses(implementation):
        model = build("llama", implementation)
        if lora:
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=16))
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=5,
            learning_rate=0.01,
            logging_steps=1,
            activation_checkpointing=True,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    ours = losses("attngrad")
    assert ours == pytest.approx(losses("eager"), rel=1e-3)
    assert ours[-1] < ours[0] - 0.1


def test_prefix_tuning_sees_its_prefix():
    def tuned(implementation):
        config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        model = peft.get_peft_model(build("llama", implementation), config)
        return results(model, **batch("llama"), position_ids=torch.arange(11)[None])

    assert_same(tuned("attngrad"), tuned("eager"))


@pytest.mark.usefixtures("no_tables")
@pytest.mark.parametrize(("name", "packed"), [("gemma2", True), ("bert", False), ("modernbert", True)])
def test_compiles_whole_and_once_for_all_lengths(name, packed):
    torch.compiler.reset()
    model = build(name)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    for length, stance in (11, "default"), (14, "fail_on_recompile"):
        inputs = batch(name, length=length) | ({"position_ids": torch.arange(length)[None] % 6} if packed else {})
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(outputs(compiled, **inputs), outputs(model, **inputs))


def test_per_example_gradients():
    model, inputs = build("llama"), batch("llama")

    def loss(parameters, ids, real):
        return torch.func.functional_call(model, parameters, (ids[None], real[None])).logits.square().mean()

    gradient, parameters = torch.func.grad(loss), dict(model.named_parameters())
    each = torch.func.vmap(gradient, (None, 0, 0))(parameters, *inputs.values())
    assert_same({name: x[1] for name, x in each.items()}, gradient(parameters, *(x[1] for x in inputs.values())))


def test_an_exported_graph_runs_without_attngrad():
    model, inputs = build("gemma2"), batch("gemma2") | {"use_cache": False}
    exported = torch.export.export(model, (), inputs)
    assert "attngrad." not in exported.graph_module.code
    assert_same({"out": outputs(exported.module(), **inputs)}, {"out": outputs(model, **inputs)})


@pytest.mark.usefixtures("no_tables")
@pytest.mark.parametrize("name", ["gemma2", "lfm2"])
def test_needs_no_tensor_contents(name):
    model = build(name)
    with FakeTensorMode(allow_non_fake_inputs=True):
        ids = torch.zeros(2, 9, dtype=torch.int64)
        out = model(ids, attention_mask=torch.ones_like(ids), position_ids=torch.arange(9)[None])
    assert out.logits.shape == (2, 9, model.config.vocab_size)
