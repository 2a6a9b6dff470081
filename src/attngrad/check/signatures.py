"""Reads which options a user's function takes."""

import inspect
import sys
import typing
from collections.abc import Callable
from typing import Any

from attngrad.arguments import type_name

# Other libraries' names for the same meaning.
ALIASES = {
    "is_causal": ("causal",),
    "sm_scale": ("scale",),
    "softmax_scale": ("scale",),
    "dropout_p": ("dropout",),
    "attn_mask": ("mask", "bias"),  # by its dtype, as in PyTorch
    "attn_bias": ("bias",),
    "window_size": ("window",),
    "alibi_slopes": ("alibi",),
}


def with_keywords(function: Any) -> Callable[..., Any]:
    """The `apply` of a torch.autograd.Function has no signature and takes no keywords: give it those of `forward`."""
    torch, owner = sys.modules.get("torch"), getattr(function, "__self__", function)
    if torch is None or torch.autograd.Function not in getattr(owner, "__mro__", ()):
        return function
    signature = inspect.signature(owner.forward)
    if owner.setup_context is torch.autograd.Function.setup_context:  # then ctx comes first
        signature = signature.replace(parameters=list(signature.parameters.values())[1:])

    def apply(*arrays: Any, **options: Any) -> Any:
        bound = signature.bind(*arrays, **options)
        bound.apply_defaults()
        return owner.apply(*bound.args)

    apply.__signature__ = signature  # type: ignore[attr-defined]
    return apply


def parameters(role: str, function: Any, arrays: int) -> tuple[dict[str, Any], bool]:
    """The default of each parameter after the leading arrays, and whether the function takes any other keyword."""
    if not callable(function):
        raise TypeError(f"{role} is a {type_name(function)}; expected a function")
    torch = sys.modules.get("torch")
    if torch is not None and function is torch._C._nn.scaled_dot_product_attention:  # built in, with no signature
        return {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}, False
    try:
        is_module = torch is not None and isinstance(function, torch.nn.Module)
        listed = list(inspect.signature(function.forward if is_module else function).parameters.values())
    except ValueError:
        return {}, True
    defaults: dict[str, Any] = {}
    open_ended = False
    for index, parameter in enumerate(listed):
        if parameter.kind is parameter.VAR_KEYWORD:
            is_unpacked = typing.get_origin(parameter.annotation) is typing.Unpack
            typed = typing.get_args(parameter.annotation) if is_unpacked else ()
            defaults |= dict.fromkeys(typed[0].__annotations__ if typed else ())
            open_ended = not typed
        elif parameter.kind is parameter.KEYWORD_ONLY or (
            index >= arrays and parameter.kind is not parameter.VAR_POSITIONAL
        ):
            defaults[parameter.name] = parameter.default
    return defaults, open_ended
