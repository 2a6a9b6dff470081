"""Traces of transformers models against real steps on the CPU."""

import copy

import peft
import pytest
import torch

import attngrad
from attngrad.memory import account
from tests.memory.families import BATCH, FAMILIES, LENGTH, real_model, real_step, small_config

ON_CPU = {"batch": BATCH, "length": LENGTH, "precision": "fp32", "target": "cpu"}


def assert_matches(ledger, model, saved_within=0.005):
    real = real_step(model, ledger.plan)
    assert ledger.parameters == sum(parameter.numel() for parameter in model.parameters())
    assert ledger.saved == pytest.approx(real.saved, rel=saved_within)
    assert ledger.peak == pytest.approx(real.peak, rel=0.03)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_a_real_step(family):
    config = small_config(family)
    ledger = account(config, **ON_CPU)
    assert_matches(ledger, real_model(config, ledger.plan))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("LlamaForCausalLM", {"attention": "plain"}),
        ("MixtralForCausalLM", {"precision": "bf16"}),
        ("LlamaForCausalLM", {"precision": "autocast"}),
        ("BertForMaskedLM", {"recompute": True}),
        ("GPT2LMHeadModel", {"accumulate": True}),
        ("LlamaForCausalLM", {"batch": 1, "length": 5}),  # the peak is then in the optimizer's step
    ],
)
def test_each_option_matches_a_real_step(family, options):
    config = small_config(family)
    ledger = account(config, **ON_CPU | options)
    assert_matches(ledger, real_model(config, ledger.plan))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_fused_attention_matches_a_real_step(precision):
    attngrad.transformers.register()
    config = small_config("MistralForCausalLM", attention_dropout=0.1)
    ledger = account(config, **ON_CPU | {"attention": "fused", "precision": precision})
    assert "attention weights" not in ledger.by_kind
    assert_matches(ledger, real_model(config, ledger.plan))


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]])
def test_lora_matches_peft(targets):
    config = small_config("LlamaForCausalLM")
    ledger = account(config, **ON_CPU | {"precision": "bf16", "lora_rank": 6, "lora_targets": targets})
    settings = peft.LoraConfig(r=6, lora_alpha=12, target_modules=targets)
    model = peft.get_peft_model(real_model(config, ledger.plan), settings)
    assert ledger.state.trainable == model.get_nb_trainable_parameters()[0]
    assert_matches(ledger, model)
    assert account(model, batch=BATCH, length=LENGTH, target="cpu").saved == ledger.saved


def test_quantized_weights_shrink_and_keep_no_more():
    lora = account(small_config("LlamaForCausalLM"), lora_rank=4, length=LENGTH)
    matrices = 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 160)
    rows = 2 * (64 + 32 + 32 + 64 + 160 + 160 + 64)
    assert lora.changed(quantize=8).weights == lora.weights - matrices + 4 * rows
    assert lora.changed(quantize=4).weights == lora.weights - matrices * (2 - 1 / 2 - 1 / 64) + 4 * 14
    assert lora.changed(quantize=4).saved == lora.saved


def test_a_chunked_loss_keeps_no_logits():
    whole = account(small_config("LlamaForCausalLM", vocab_size=50_000), batch=8, length=512)
    chunked, logits = whole.changed(loss_chunk=256), 4 * 8 * 512 * 50_000
    assert whole.saved - chunked.saved == pytest.approx(logits, rel=1e-3)
    assert whole.peak > 3 * logits
    assert 3 * logits / 16 < chunked.peak < logits / 2


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "quantize": 4}])
def test_recomputation_adds_a_forward_pass(options):
    ledger = account(small_config("LlamaForCausalLM", vocab_size=3, hidden_size=512, intermediate_size=64), **options)
    assert ledger.extra_arithmetic == 0
    assert 0.25 < ledger.changed(recompute=True).extra_arithmetic < 0.5


def test_a_gpu_fuses_dropout_into_attention_and_keeps_masks_of_one_byte():
    on_cpu = account(small_config("GPT2LMHeadModel"), **ON_CPU)
    on_gpu = on_cpu.changed(target="cuda")
    assert "attention weights" in on_cpu.by_kind
    assert "attention weights" not in on_gpu.by_kind
    assert 4 * on_gpu.by_kind["dropout"] == on_cpu.by_kind["dropout"] == 4 * 5 * BATCH * LENGTH * 64
    assert any("unverified" in note for note in on_gpu.notes)
    assert not on_cpu.notes


@pytest.mark.parametrize(
    ("family", "precision", "rule"),
    [
        ("LlamaForCausalLM", "mixed", "ScaledDotProductFlashAttentionBackward0"),
        ("LlamaForCausalLM", "autocast", "ScaledDotProductFlashAttentionBackward0"),
        ("MistralForCausalLM", "mixed", "ScaledDotProductEfficientAttentionBackward0"),  # its window is a mask
        ("LlamaForCausalLM", "fp32", "SafeSoftmaxBackward0"),  # no fused kernel takes grouped heads in float32
    ],
)
def test_the_attention_kernel_that_a_gpu_would_pick(family, precision, rule):
    assert rule in {entry.rule for entry in account(small_config(family), precision=precision, length=LENGTH).entries}


def test_autocast_on_a_gpu_takes_softmax_in_float32():
    ledger = account(small_config("BertForMaskedLM"), precision="autocast", attention="plain", length=LENGTH)
    for target, dtype in ("cuda", "float32"), ("cpu", "bfloat16"):
        entries = ledger.changed(target=target).entries
        assert {entry.dtype for entry in entries if entry.rule == "SoftmaxBackward0"} == {dtype}


def test_a_given_model_is_traced_as_its_config_is_and_left_unchanged():
    config = small_config("Qwen3ForCausalLM")
    from_config = account(config, **ON_CPU, attention="plain", recompute=True)
    model = real_model(config, account(config, **ON_CPU).plan).eval()
    before = copy.deepcopy(model.state_dict())
    given = account(model, **ON_CPU, attention="plain", recompute=True)
    assert (given.state, given.saved, given.peak) == (from_config.state, from_config.saved, from_config.peak)
    batch = dict.fromkeys(["input_ids", "labels"], torch.ones(BATCH, LENGTH, dtype=torch.int64)) | {"use_cache": False}
    options = {"attention": "plain", "recompute": False, "lora_rank": 2, "loss_chunk": 100, "target": "cpu"}
    fed, unfed = account(model, inputs=batch, **options), given.changed(**options)
    assert (fed.state, fed.saved) == (unfed.state, unfed.saved)
    assert (model.training, model.config._attn_implementation) == (False, "sdpa")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_models_own_checkpointing_is_only_the_default():
    config = small_config("LlamaForCausalLM")
    plain = account(config, **ON_CPU)
    config.gradient_checkpointing = True
    for model in config, real_model(copy.deepcopy(config), plain.plan):
        ledger = account(model, **ON_CPU)
        assert ledger.plan.recompute
        assert ledger.changed(recompute=False).saved == plain.saved


def test_a_configs_quantization_is_honoured_or_named():
    fields = small_config("LlamaForCausalLM").to_dict()
    packed = fields | {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    honoured = account(packed, lora_rank=2)
    assert honoured.weights == account(fields, lora_rank=2, quantize=4).weights
    assert any("bnb_4bit_use_double_quant" in note for note in honoured.notes)
    notes = account(
        fields | {"quantization_config": {"quant_method": "fp8"}, "architectures": ["LlamaForReward"]}
    ).notes
    assert any("LlamaForReward" in note for note in notes)
    assert any("(fp8) is not counted" in note for note in notes)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("LlamaForCausalLM", {"lora_rank": 2, "lora_targets": "query"}, "this model has q_proj, k_proj"),
        ("LlamaForCausalLM", {"tensor_parallel": 2}, "formulas only"),
        ("LlamaForCausalLM", {"batch": 10**4, "length": 10**4}, "a trace takes up to"),
        ("BloomForCausalLM", {"attention": "sdpa"}, "does not support sdpa"),
        ("ViTForImageClassification", {"loss_chunk": 8}, "no vocabulary layer"),
        ("BertForMaskedLM", {"length": 600}, "allows 512 positions"),
    ],
)
def test_what_cannot_be_traced_is_named(family, options, message):
    with pytest.raises(ValueError, match=message):
        account(small_config(family), **options)
