"""Small random models, and comparisons of them."""

import torch
import transformers

import attngrad.transformers

VOCABULARY = 61
_ENCODER = {"hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_WIDE = {"initializer_range": 0.2}  # scores far from zero, so that every option shows
_DECODER = _ENCODER | _TEXT | _WIDE | {"num_key_value_heads": 2, "head_dim": 8}
_GPT = _TEXT | _WIDE | {"n_embd": 24, "n_layer": 2, "n_head": 4}
_BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 20, "init_std": 0.2}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
_CAUSAL, _PLAIN = "AutoModelForCausalLM", "AutoModel"

MODELS = {
    "gpt2": (_CAUSAL, _GPT),
    "gptj": (_CAUSAL, _GPT | {"rotary_dim": 4}),
    "llama": (_CAUSAL, _DECODER),
    "gemma2": (_CAUSAL, _DECODER | {"sliding_window": 4, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 5}),
    "gpt_oss": (_CAUSAL, _DECODER | _EXPERTS | {"sliding_window": 4}),
    "llama4_text": (_CAUSAL, _DECODER | _EXPERTS | {"attention_chunk_size": 3, "intermediate_size_mlp": 20}),
    "lfm2": (_CAUSAL, _DECODER | {"layer_types": ["conv", "full_attention"]}),
    "minimax": (_CAUSAL, _DECODER | _EXPERTS | {"layer_types": ["linear_attention", "full_attention"]}),
    "doge": (_CAUSAL, _DECODER),
    "bloom": (_CAUSAL, _TEXT | _WIDE | {"hidden_size": 24, "n_layer": 2, "n_head": 4}),
    "gpt_neo": (_CAUSAL, _TEXT | {"hidden_size": 32, "num_layers": 2, "attention_types": [[["global", "local"], 1]]}),
    "bert": (_PLAIN, _ENCODER | _TEXT | _WIDE),
    "modernbert": (_PLAIN, _ENCODER | _TEXT | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2}),
    "mobilebert": (_PLAIN, _ENCODER | _TEXT),
    "mpnet": (_PLAIN, _ENCODER | _TEXT | _WIDE),
    "deberta-v2": (_PLAIN, _ENCODER | _TEXT | _WIDE),
    "vit": (_PLAIN, _ENCODER | _WIDE | {"image_size": 12, "patch_size": 4}),
    "bart": ("AutoModelForSeq2SeqLM", _TEXT | _BART),
    "t5gemma": ("AutoModelForSeq2SeqLM", _TEXT | {"encoder": _DECODER, "decoder": _DECODER}),
    "t5": (
        "AutoModelForSeq2SeqLM",
        _TEXT | {"d_model": 24, "d_kv": 5, "d_ff": 20, "num_layers": 2, "num_heads": 3, "decoder_start_token_id": 1},
    ),
}


def build(name, implementation="attngrad", **changes):
    """The weights depend on the name alone."""
    attngrad.transformers.register()
    kind, settings = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **settings | changes)
    return getattr(transformers, kind).from_config(config, attn_implementation=implementation).eval()


def batch(name, side="right", length=11):
    """Inputs with rows of three lengths."""
    generator = torch.Generator().manual_seed(1)
    if name == "vit":
        return {"pixel_values": torch.randn(3, 3, 12, 12, generator=generator)}
    real = torch.arange(length) < torch.tensor([[length], [length - 4], [2]])
    real = real if side == "right" else real.flip(1)
    inputs = {"input_ids": torch.randint(3, VOCABULARY, real.shape, generator=generator) * real}
    if name == "t5":
        inputs["decoder_input_ids"] = torch.randint(3, VOCABULARY, (3, 7), generator=generator)
    return inputs | {"attention_mask": real.long()}


def outputs(model, **inputs):
    """At the real tokens."""
    out, padding = model(**inputs)[0], inputs.get("attention_mask")
    padded = padding is not None and padding.ndim == 2 and "decoder_input_ids" not in inputs
    return out[padding.bool()] if padded else out


def with_gradients(model, out):
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(2))
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(out, list(parameters.values()), dout.to(out.dtype), materialize_grads=True)
    return {"out": out.detach()} | dict(zip(parameters, gradients, strict=True))


def results(model, **inputs):
    return with_gradients(model, outputs(model, **inputs))


def assert_same(actual, expected):
    """To float32's rounding. Some gradients, such as that of the keys' bias, are zero but for it."""
    assert actual.keys() == expected.keys()
    largest = max(x.abs().max() for x in expected.values())
    for name, x in expected.items():
        error = (actual[name] - x).abs().max()
        assert error <= 5e-5 * x.abs().max() + 1e-6 * largest, f"{name} is off by {error}, of {x.abs().max()}"
