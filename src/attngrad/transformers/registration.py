"""Makes the name known to transformers, for the models that use its attention interface and for those that do not."""

import functools
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from attngrad.transformers import positions, refusals
from attngrad.transformers.attention import attention_forward
from attngrad.transformers.mask import build_mask
from attngrad.transformers.models import NAME, namespaces
from attngrad.transformers.notices import warn_once


def register() -> None:
    """Let models take `attn_implementation="attngrad"`. Others are unaffected, and a second call changes nothing."""
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, build_mask)
    positions.pass_to_masks()
    _watch_construction()


@functools.cache
def _watch_construction() -> None:
    """transformers accepts a registered name for any model, and has no hook for those that cannot use it."""
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init

    @functools.wraps(choose)
    def get_correct_attn_implementation(model: Any, *args: Any, **kwargs: Any) -> str:
        name = choose(model, *args, **kwargs)
        if name == NAME:
            _keep_own_layers(model)
            positions.pass_to_layers(model)
            refusals.guard_cross_attention(model)
        return name

    @functools.wraps(finish)
    def post_init(model: Any, *args: Any, **kwargs: Any) -> None:
        finish(model, *args, **kwargs)
        if model.config._attn_implementation == NAME and _bypasses_interface(model):
            refusals.guard_own_attention(model)
            warn_once(
                f"{model.config.model_type} computes attention without transformers' attention interface, so it is "
                "not accelerated by attngrad; its results are unchanged"
            )

    PreTrainedModel.get_correct_attn_implementation = get_correct_attn_implementation
    PreTrainedModel.post_init = post_init


def _keep_own_layers(model: Any) -> None:
    """Older models look their attention layer up by the implementation's name, in a table of their own."""
    for namespace in namespaces(type(model)):
        for name, table in namespace.items():
            if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
                table.setdefault(NAME, table.get("sdpa", table["eager"]))


def _bypasses_interface(model: Any) -> bool:
    layers = {type(module) for module in model.modules() if not isinstance(module, PreTrainedModel)}
    return any("Attention" in layer.__name__ for layer in layers) and not any(
        "ALL_ATTENTION_FUNCTIONS" in namespace for layer in layers for namespace in namespaces(layer)
    )
