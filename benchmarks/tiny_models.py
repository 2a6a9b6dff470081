"""Small random models of any family that transformers has, with inputs for them, from their configurations alone."""

import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, WIDTH, LENGTH = 96, 64, 13
MOST_PARAMETERS = 60e6
_DEPTHS = {r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth": 4, r"(num_)?(en|de)coder_(hidden_)?layers": 2}
_SIZES = {
    r"hidden_size|d_model|n_embd|embed_dim|dim|embedding_size|word_embed_proj_dim|emb_dim|out_hidden_size": WIDTH,
    r".*(intermediate|ffn|ff|inner|mlp)_?(hidden_)?(size|dim)(_mlp)?|d_ff|n_inner|dff": 48,
    r"(num_|n_)?(encoder_|decoder_)?(attention_)?heads?": 4,
    r"num_(key_value|kv)_heads": 2,
    r"(global_|v_|qk_rope_|qk_nope_)?head_dim|d_kv|kv_channels": 16,
    r"qk_head_dim": 32,
    r"rotary_dim": 8,
    r"(q|kv|o)_lora_rank": 16,
    r"(num|n|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok(en)?|top_k_experts|moe_k|moe_topk": 2,
    r"n_group|topk_group|first_k_dense_replace|attn_layer_offset": 1,
    r"attn_layer_period|num_kv_shared_layers|sliding_window_pattern|full_attention_interval": 2,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk": 4,
    r"attn_logit_softcapping": 1.5,
    r"max_position_embeddings": 4096,
    r"mamba_(n_heads|num_heads)|linear_num_(key|value)_heads": 8,
    r"mamba_(d_head|head_dim|d_state|chunk_size)|ssm_state_size|linear_(key|value)_head_dim": 16,
}
_TOKENS = {r".*vocab_size.*": VOCABULARY}
# Tried in turn: many families tie sizes together in ways that only some of these respect.
RECIPES = (
    _DEPTHS | _SIZES | _TOKENS,
    _DEPTHS | _SIZES | _TOKENS | {r"num_(key_value|kv)_heads": 4},
    _SIZES | _TOKENS | {r"num_(key_value|kv)_heads": 4},
    *({"head_dim": size, "(out_)?hidden_size": 4 * size} | _DEPTHS | _SIZES | _TOKENS for size in (128, 64)),
    _DEPTHS | _SIZES,
    _DEPTHS | _TOKENS,
    _DEPTHS,
)


def families():
    """Each family's fullest model class, by name."""
    classes = {}
    for mapping in (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ):
        classes |= {family: name if isinstance(name, str) else name[0] for family, name in mapping.items()}
    for family, name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        encoder = family in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        if not encoder and family not in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
            classes[family] = name
    return dict(sorted(classes.items()))


def has_attention(name):
    module = inspect.getmodule(getattr(transformers, name))
    return any(re.search("Attention(?!s)|Attn|AutoModel", member) for member in vars(module))


def shrunk(config, recipe):
    changes = {}
    for name, value in vars(config).items():
        sizes = [size for pattern, size in recipe.items() if re.fullmatch(pattern, name)]
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = shrunk(value, recipe)
        elif name.endswith("token_id") and isinstance(value, int | list) and _TOKENS.keys() <= recipe.keys():
            changes[name] = {"pad_token_id": 0, "eos_token_id": 2, "bos_token_id": 1}.get(name, VOCABULARY - 1)
        elif sizes and value is None and name in ("head_dim", "num_key_value_heads", "vocab_size"):
            changes[name] = sizes[0]
        elif sizes and type(value) in (int, float) and value > 0:
            changes[name] = sizes[0] if "head_dim" in name else min(value, sizes[0])
    return type(config)(**changes)


def build(family, name, recipe, implementation):
    """The weights depend on the family and the recipe alone."""
    kind = getattr(transformers, name)

    def model():
        config = shrunk(transformers.AutoConfig.for_model(family), recipe)
        if not isinstance(config, kind.config_class):
            config = config.get_text_config()
        return kind._from_config(config, attn_implementation=implementation, dtype=torch.float32).eval()

    with torch.device("meta"):
        if model().num_parameters() > MOST_PARAMETERS:
            raise MemoryError("too large")
    torch.manual_seed(0)
    built = model()
    with torch.no_grad():  # at its initial scale attention is near uniform, and gates at zero hide it altogether
        for parameter in filter(torch.is_floating_point, built.parameters()):
            if parameter.ndim > 1:
                parameter.add_(torch.randn_like(parameter) / parameter[0].numel() ** 0.5)
            else:
                parameter.add_(0.1 * torch.randn_like(parameter) * torch.where(parameter == 0, 1, parameter))
    return built


def tokens(rows, length=LENGTH):
    return torch.randint(3, VOCABULARY - 8, (rows, length), generator=torch.Generator().manual_seed(length))


def candidate_inputs(model):
    """Batches of two that the model may take, the fullest first. The second row of text or sound is padded."""
    accepted = inspect.signature(model.forward).parameters
    config, generator = model.config, torch.Generator().manual_seed(1)

    def random(*shape):
        return torch.randn(2, *shape, generator=generator)

    def padding(length):
        return {"attention_mask": (torch.arange(length) < torch.tensor([[length], [length * 2 // 3]])).long()}

    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", None) or 64
    sides = (side, side) if isinstance(side, int) else tuple(side)
    channels, frames = getattr(vision, "num_channels", 3), getattr(vision, "num_frames", 2)
    text = {"input_ids": tokens(2)} | padding(LENGTH)
    bins = getattr(config, "num_mel_bins", None) or getattr(config, "feature_projection_input_dim", 80)
    if "grid_thw" in accepted and "input_ids" not in accepted:  # the patches of two images, end to end
        patch = 3 * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
        yield {next(iter(accepted)): random(20, patch).flatten(0, 1), "grid_thw": torch.tensor([[1, 4, 4], [1, 4, 6]])}
    for inputs in (
        text,
        text | {"pixel_values": random(channels, *sides)},
        {"pixel_values": random(channels, *sides)},
        {"pixel_values": random(frames, channels, *sides)},
        {"pixel_values_videos": random(frames, channels, *sides)},
        {"input_values": random(4000)} | padding(4000),
        {"input_values": random(1, 4000)},
        {"input_values": random(getattr(config, "max_length", 1024), bins)},
        {"input_features": random(96, bins)} | padding(96),
        {"input_features": random(bins, 2 * getattr(config, "max_source_positions", 48))},
        {"past_values": random(getattr(config, "context_length", None) or 32, 1)},
    ):
        if "decoder_input_ids" in accepted:
            inputs = inputs | {"decoder_input_ids": tokens(2, 7)}
        if next(iter(inputs)) in accepted:
            yield inputs
