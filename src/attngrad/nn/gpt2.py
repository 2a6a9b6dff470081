"""GPT-2's weights, from the safetensors files that transformers writes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from attngrad.arguments import FLOAT_DTYPES
from attngrad.files import read_arrays
from attngrad.nn.gpt import GPT, GPTConfig

_HEAD_SIZE = 64  # of every GPT-2 that OpenAI released
_ACTIVATIONS = {"gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "gelu_fast": "gelu", "relu": "relu"}
_ASSUMED = {"model_type": "gpt2", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
_BLOCK_NAMES = {  # theirs: our names for its weight and its bias
    "ln_1": ("norm1.gain", "norm1.b"),
    "attn.c_proj": ("attention.Wo", "attention.bo"),
    "ln_2": ("norm2.gain", "norm2.b"),
    "mlp.c_fc": ("feed_forward.up.W", "feed_forward.up.b"),
    "mlp.c_proj": ("feed_forward.down.W", "feed_forward.down.b"),
}


def load_gpt2(path: str | Path, *, dtype: DTypeLike = np.float32, **settings: Any) -> GPT:
    """From a safetensors file, or a folder with model.safetensors. Keywords set `GPTConfig`'s, such as `dropout`.

    The sizes come from the arrays, and the rest from a config.json beside them. Without one, heads have size 64
    unless `heads` is given.
    """
    path = Path(path, "model.safetensors") if Path(path).is_dir() else Path(path)
    arrays = read_arrays(path)
    _check_arrays(path, arrays)
    try:
        weights = from_gpt2_names(arrays)
        (vocab, width), length = weights["tokens.W"].shape, len(weights["positions.W"])
        found = {"vocab": vocab, "width": width, "length": length, "bias": True, "tied": "head.W" not in weights}
        found["layers"] = sum(name.endswith("norm1.gain") for name in weights)
        found["hidden"] = len(weights["blocks.0.feed_forward.down.W"])
    except KeyError as error:
        raise ValueError(f"{path} does not hold GPT-2's weights: it has no {error.args[0]}") from None
    if clashing := [name for name in found if settings.get(name, found[name]) != found[name]]:
        raise ValueError(f"{clashing[0]} is {settings[clashing[0]]}, but the weights have {found[clashing[0]]}")
    chosen = _read_config(path.with_name("config.json"), found["layers"]) | found | settings
    if "heads" not in chosen and width % _HEAD_SIZE:
        raise ValueError(f"there is no config.json beside {path} to give the number of heads; pass heads")
    model = GPT(GPTConfig(**{"heads": width // _HEAD_SIZE} | chosen), dtype=dtype)
    model.params.update(weights)
    return model


def from_gpt2_names(arrays: dict[str, NDArray]) -> dict[str, NDArray]:
    """Weights, or their gradients, under the names of `GPT.params`."""
    theirs = {name.removeprefix("transformer."): array for name, array in arrays.items()}
    ours = {"tokens.W": theirs["wte.weight"], "positions.W": theirs["wpe.weight"]}
    ours |= {"norm.gain": theirs["ln_f.weight"], "norm.b": theirs["ln_f.bias"]}
    if not np.array_equal(theirs.get("lm_head.weight", ours["tokens.W"]), ours["tokens.W"]):
        ours["head.W"] = theirs["lm_head.weight"]
    for index in range(len({name.split(".")[1] for name in theirs if name.startswith("h.")})):
        source, target = f"h.{index}", f"blocks.{index}"
        for name, (weight, bias) in _BLOCK_NAMES.items():
            ours[f"{target}.{weight}"] = theirs[f"{source}.{name}.weight"]
            ours[f"{target}.{bias}"] = theirs[f"{source}.{name}.bias"]
        for letter, kind in ("W", "weight"), ("b", "bias"):  # GPT-2 holds the three projections side by side
            for part, array in zip("qkv", np.split(theirs[f"{source}.attn.c_attn.{kind}"], 3, axis=-1), strict=True):
                ours[f"{target}.attention.{letter}{part}"] = array
    return ours


def _check_arrays(path: Path, arrays: dict[str, NDArray]) -> None:
    for name, array in arrays.items():
        module, _, kind = name.rpartition(".")
        layer = module.rpartition(".")[2]
        if kind not in ("weight", "bias") or layer == "attn":  # old files keep a causal mask there
            continue
        rank = 1 if kind == "bias" or layer.startswith("ln_") else 2
        if array.ndim != rank or (layer == "c_attn" and array.shape[-1] % 3):
            raise ValueError(f"{path} does not hold GPT-2's weights: {name} has shape {array.shape}")
        if array.dtype.name not in FLOAT_DTYPES:
            raise ValueError(f"{name} in {path} has dtype {array.dtype}; expected floats, not quantized weights")
        if not np.isfinite(array).all():
            raise ValueError(f"{name} in {path} holds NaN or infinity")


def _read_config(path: Path, layers: int) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        config = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from None
    for name, value in _ASSUMED.items():
        if config.get(name, value) != value:
            raise ValueError(f"{path} sets {name} to {config[name]!r}; only {value!r} is supported")
    if config.get("n_layer", layers) != layers:
        raise ValueError(f"{path} sets n_layer to {config['n_layer']!r}, but the weights have {layers} layers")
    activation = config.get("activation_function", "gelu_new")
    if str(activation) not in _ACTIVATIONS:
        raise ValueError(
            f"{path} sets activation_function to {activation!r}; expected one of {', '.join(_ACTIVATIONS)}"
        )
    settings = {"activation": _ACTIVATIONS[activation], "epsilon": config.get("layer_norm_epsilon", 1e-5)}
    return settings | ({"heads": config["n_head"]} if "n_head" in config else {})
