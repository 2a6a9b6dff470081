"""Finding out about a model's own code, and telling its user."""

import inspect
import sys
import warnings
from typing import Any

import torch
from transformers import PreTrainedModel

NAME = "attngrad"
_warned: set[str] = set()
# Kinds of layer, as `config.layer_types` names them, in which tokens meet through the attention function or not at all.
_KEPT_APART = frozenset({"full_attention", "sliding_attention", "chunked_attention", "window_attention", "moe", "mlp"})


def namespaces(kind: type) -> list[dict[str, Any]]:
    """The global variables of the modules that define a class and its bases."""
    return [vars(sys.modules[base.__module__]) for base in kind.__mro__ if base.__module__ in sys.modules]


@torch.compiler.assume_constant_result
def eager_ignores(layer: type, argument: str) -> bool:
    """Whether a layer has an eager attention function, and that makes no use of a keyword argument."""
    codes = [
        inspect.unwrap(function).__code__
        for namespace in namespaces(layer)
        for name, function in namespace.items()
        if name.endswith("eager_attention_forward") and inspect.isfunction(function)
    ]
    return bool(codes) and not any(argument in code.co_varnames or argument in code.co_consts for code in codes)


@torch.compiler.assume_constant_result
def is_eager_only(layer: type) -> bool:
    """Whether a layer belongs to models that support neither `sdpa` nor FlashAttention."""
    models: list[Any] = [
        member
        for member in namespaces(layer)[0].values()
        if isinstance(member, type) and issubclass(member, PreTrainedModel) and member.__module__ == layer.__module__
    ]
    return bool(models) and not any(model._supports_sdpa or model._supports_flash_attn for model in models)


@torch.compiler.assume_constant_result  # runs while tracing, where a warning would break the graph
def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=2)


def warn_of_other_layers(config: Any) -> None:
    """To be called on a packed batch."""
    if kinds := sorted(set(getattr(config, "layer_types", None) or ()) - _KEPT_APART):
        warn_once(
            f"the batch is packed, and {config.model_type} has layers ({', '.join(kinds)}) that mix or select tokens "
            "outside attention, where attngrad cannot keep documents apart. Unless those layers do so themselves, each "
            "document is influenced by the ones before it; to be sure, give each document a row of its own"
        )
