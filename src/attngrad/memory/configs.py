"""Finding, reading and checking a transformers config. Nothing that a config names is ever downloaded or run."""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from attngrad.extras import require

_MAX_FILE_BYTES = 2**26
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# The first pattern that matches a key gives its range. Building a model takes time for each layer, expert and label.
_RANGES = {
    re.compile(r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(encoder|decoder)_layers|depths?"): (1, 2**10),
    re.compile(r"(num|n)_(attention_)?heads?|(encoder|decoder)_attention_heads|num_key_value_heads"): (1, 2**16),
    re.compile(r"hidden_size|d_model|n_embd|vocab_size"): (1, 2**26),
    re.compile(r"head_dim"): (0, 2**26),  # some families give only the rotary part of a head here
    re.compile(r"(num|n)_(local_|routed_)?experts"): (0, 2**14),
    re.compile(r"(num|n)_\w*(layers|blocks|groups|stages|codebooks|quantizers)|\w+_layers"): (-1, 2**14),  # -1: unset
    re.compile(r"num_labels|num_classes"): (0, 2**20),
    re.compile(r"\w+_token_id"): (-(2**31), 2**31),
}
# The trace reads these itself, and transformers checks them only in the families that declare them.
_TYPES = {
    "architectures": (list, "a list of class names"),
    "quantization_config": (dict, "an object"),
    "text_config": (dict, "an object"),
}
# These can name a kernel on the hub, which transformers would fetch and import.
_KERNEL_KEYS = re.compile(r"_?(attn|experts)_implementation.*")
_TASKS = "SEQ_TO_SEQ_CAUSAL_LM SPEECH_SEQ_2_SEQ MASKED_LM IMAGE_TEXT_TO_TEXT CAUSAL_LM IMAGE_CLASSIFICATION"


def load_config(source: str | os.PathLike[str]) -> Any:
    """From a config.json, a folder that holds one, or a name on the Hugging Face hub."""
    with _locate(source).open("rb") as file:
        text = file.read(_MAX_FILE_BYTES + 1)  # a pipe does not tell its size
    if len(text) > _MAX_FILE_BYTES:
        raise ValueError(f"{source} is too large to be a config.json")
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None
    return make_config(fields, str(source))


def make_config(fields: Any, source: str = "the config") -> Any:
    if not isinstance(fields, dict) or not isinstance(fields.get("model_type"), str):
        raise ValueError(f"{source} has no model_type, so it is not a transformers config")
    try:
        fields = _checked(fields, source)
    except RecursionError:
        raise ValueError(f"{source} has configs nested too deeply") from None
    transformers = require("transformers", "Reading a model's config")
    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        remote = "; it needs remote code, which is never run" if "auto_map" in fields else ""
        raise ValueError(
            f"{source} has the model type {fields['model_type']!r}, "
            f"which is unknown to transformers {transformers.__version__}{remote}"
        )
    with tempfile.TemporaryDirectory() as folder:  # only loading from a file applies all of transformers' conversions
        Path(folder, "config.json").write_text(json.dumps(fields))
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each family validates in its own way
            raise ValueError(f"{source} is not a valid {fields['model_type']} config: {error}") from error
    _check_heads(config, fields, source)
    return config


def model_class(config: Any) -> Any:
    """The class that the config names, or else the one for its family's usual task."""
    transformers = require("transformers", "Tracing a config")
    for name in config.architectures or ():
        named = getattr(transformers, str(name), None)
        if isinstance(named, type) and isinstance(config, getattr(named, "config_class", None) or ()):
            return named
    for mapping in *(f"MODEL_FOR_{task}_MAPPING" for task in _TASKS.split()), "MODEL_MAPPING":
        if type(config) in getattr(transformers, mapping):
            found = getattr(transformers, mapping)[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise ValueError(f"transformers has no model class for the model type {config.model_type!r}")


def _locate(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise FileNotFoundError(f"the folder {source} holds no config.json")
        return path / "config.json"
    if path.exists():
        return path
    if not isinstance(source, str) or source.lower().endswith(".json") or not _HUB_NAME.fullmatch(source):
        raise FileNotFoundError(f"there is no file or folder {source}")
    require("transformers", "Reading a model's config")
    try:
        return Path(require("huggingface_hub", "Reading a config from the hub").hf_hub_download(source, "config.json"))
    except Exception as error:  # the hub client raises its HTTP library's errors too
        reason = " ".join(str(error).split())
        raise OSError(f"{source} is no file or folder, and the hub gave no config for it: {reason}") from error


def _checked(fields: dict[str, Any], source: str) -> dict[str, Any]:
    """Without kernel names, and with every size in range and of its type, in nested configs too."""
    for key, value in fields.items():
        _check_field(key, value, source)
    return {
        key: _checked(value, source) if isinstance(value, dict) and key.endswith(("config", "coder")) else value
        for key, value in fields.items()
        if not _KERNEL_KEYS.fullmatch(key)
    }


def _check_field(key: str, value: Any, source: str) -> None:
    kind, expected = _TYPES.get(key, (object, ""))
    if value is not None and not isinstance(value, kind):
        raise ValueError(f"{source} has {key} = {value!r:.80}; expected {expected}")
    if limits := next((limits for pattern, limits in _RANGES.items() if pattern.fullmatch(key)), None):
        lowest, highest = limits
        for size in value if isinstance(value, list) else [value]:
            if isinstance(size, (int, float)) and not lowest <= size <= highest:
                raise ValueError(f"{source} has {key} = {size}; expected {lowest:,} to {highest:,}")


def _check_heads(config: Any, fields: dict[str, Any], source: str) -> None:
    """Some families would round the head size down in silence."""
    names = "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"
    # Not by getattr, which raises for a size that varies from layer to layer.
    width, heads, key_heads, size = (vars(config).get(config.attribute_map.get(name, name)) for name in names)
    if isinstance(width, int) and isinstance(heads, int):
        has_own_size = size not in (None, width // heads) or any(re.search("head_dim|d_kv", key) for key in fields)
        if width % heads and not has_own_size:
            raise ValueError(f"{source} has a width of {width}, which its {heads} heads do not divide")
        if isinstance(key_heads, int) and heads % key_heads:
            raise ValueError(f"{source} has {heads} heads, which its {key_heads} key-value heads do not divide")
    for name in config.sub_configs:
        if isinstance(fields.get(name), dict) and hasattr(getattr(config, name), "sub_configs"):
            _check_heads(getattr(config, name), fields[name], source)
