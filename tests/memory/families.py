"""Small configs of many transformers families, and a real step for each."""

import torch
import transformers

from tests.memory.real_step import measure

BATCH, LENGTH, VOCAB = 3, 80, 300
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 160}
_TEXT = _SIZES | {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 16}
_BART = {"d_model": 64, "vocab_size": VOCAB, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 160))
}
_T5 = {"d_model": 64, "d_kv": 16, "d_ff": 160, "num_layers": 2, "num_heads": 4, "vocab_size": VOCAB}
_T5 |= {"decoder_start_token_id": 0}

FAMILIES = {
    "GPT2LMHeadModel": {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": VOCAB, "eos_token_id": 2},
    "LlamaForCausalLM": _DECODER,
    "MistralForCausalLM": _DECODER | {"sliding_window": 24},
    "Qwen3ForCausalLM": _DECODER | {"tie_word_embeddings": True},
    "Gemma2ForCausalLM": _DECODER | {"sliding_window": 24},
    "OPTForCausalLM": _TEXT | {"ffn_dim": 160, "word_embed_proj_dim": 64, "max_position_embeddings": 128},
    "GPTNeoXForCausalLM": _TEXT,
    "BloomForCausalLM": {"hidden_size": 64, "n_layer": 2, "n_head": 4, "vocab_size": VOCAB},
    "BertForMaskedLM": _TEXT,
    "RobertaForSequenceClassification": _TEXT,
    "T5ForConditionalGeneration": _T5,
    "BartForConditionalGeneration": _BART,
    "MarianMTModel": _BART,
    "ViTForImageClassification": _SIZES | {"image_size": 72, "patch_size": 8},
    "ResNetForImageClassification": {"hidden_sizes": [16, 32], "depths": [1, 2], "embedding_size": 8},
    "MixtralForCausalLM": _DECODER | {"num_local_experts": 5},
    "Qwen3MoeForCausalLM": _DECODER | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 48},
}
_IMPLEMENTATIONS = {"plain": "eager", "sdpa": "sdpa", "fused": "attngrad"}


def small_config(name, **changes):
    return getattr(transformers, name).config_class(architectures=[name], **FAMILIES[name] | changes)


def real_model(config, plan):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if plan.precision == "bf16" else torch.float32
    model = getattr(transformers, config.architectures[0])._from_config(
        config, dtype=dtype, attn_implementation=_IMPLEMENTATIONS[plan.attention]
    )
    if plan.recompute:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)({"use_reentrant": False})
    return model


def real_step(model, plan):
    name = model.config.architectures[0]

    def compute_loss():
        if "Image" in name:
            size = getattr(model.config, "image_size", 224)
            inputs = {"pixel_values": torch.randn(plan.batch, 3, size, size, dtype=model.dtype)}
        else:
            inputs = {"input_ids": torch.randint(3, VOCAB, (plan.batch, plan.length)), "use_cache": False}
        labels = torch.zeros(plan.batch, dtype=torch.int64) if "Classification" in name else inputs["input_ids"]
        return model(**inputs, labels=labels).loss

    return measure(model, compute_loss, autocast=plan.precision == "autocast", accumulate=plan.accumulate)
