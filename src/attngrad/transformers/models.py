"""Finding out about a model's own code."""

import functools
import inspect
import sys
from typing import Any

import torch
from transformers import PreTrainedModel

NAME = "attngrad"


def namespaces(kind: type) -> list[dict[str, Any]]:
    """The global variables of the modules that define a class and its bases."""
    return [vars(sys.modules[base.__module__]) for base in kind.__mro__ if base.__module__ in sys.modules]


@functools.cache
def forward_signature(kind: Any) -> inspect.FullArgSpec:
    return inspect.getfullargspec(inspect.unwrap(kind.forward))


def arguments_by_name(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(_positional_names(type(model)), args, strict=False)), **kwargs} if args else kwargs


@torch.compiler.assume_constant_result
def _positional_names(kind: type) -> tuple[str, ...]:
    return tuple(forward_signature(kind).args[1:])


def is_cross_attention(layer: torch.nn.Module) -> bool:
    """The interface does not say. Models tell by the class, by a flag, or by a decoder's layer that is not causal."""
    flags = vars(layer)  # getattr is slow for a name that a module lacks
    sees_ahead_in_decoder = flags.get("is_decoder") and not flags.get("is_causal")
    return bool("Cross" in type(layer).__name__ or flags.get("is_cross_attention") or sees_ahead_in_decoder)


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
