"""Refuses a packed batch in the models where its documents would see each other."""

from typing import Any

from torch import Tensor

from attngrad.torch.tracing import readable
from attngrad.transformers import documents, positions
from attngrad.transformers.models import NAME, arguments_by_name, forward_signature


def guard_own_attention(model: Any) -> None:
    """For a model that bypasses the interface. Only a forward pass shows whether its mask knows the documents."""
    model.register_forward_hook(_check_own_attention, with_kwargs=True)


def guard_cross_attention(model: Any) -> None:
    names = forward_signature(model.__class__).args
    if "decoder_input_ids" not in names or _check_cross_attention in model._forward_pre_hooks.values():
        return
    model.register_forward_pre_hook(_check_cross_attention, with_kwargs=True)
    if "position_ids" not in names:
        model.register_forward_pre_hook(positions.mark_stray, with_kwargs=True)


def _check_own_attention(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
    if model.config._attn_implementation != NAME:
        return
    marks = _marks(arguments_by_name(model, args, kwargs))
    if marks and not ("position_ids" in marks and model.config.model_type in positions.seen_by_masks):
        raise _refusal(model, marks[0], "computes attention in code of its own")


def _check_cross_attention(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if model.config._attn_implementation != NAME:
        return
    given = arguments_by_name(model, args, kwargs)
    paired = given.get("cu_seq_lens_q") is not None and given.get("cu_seq_lens_k") is not None
    if not paired and (marks := _marks(given)):
        raise _refusal(model, marks[0], "has cross-attention, in which each target would see every source")


def _marks(given: dict[str, Any]) -> list[str]:
    """The arguments that are known to put several documents in a row."""
    starts = {
        f"{side}position_ids": documents.starts_of(given.get(f"{side}position_ids"), given.get(f"{side}attention_mask"))
        for side in ("", "decoder_")
    }
    seq_idx, ends = given.get("seq_idx"), given.get("cu_seq_lens_q")
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    if isinstance(seq_idx, Tensor):
        starts["seq_idx"] = seq_idx.diff() != 0
    if isinstance(ends, Tensor) and isinstance(tokens, Tensor):
        starts["cu_seq_lens_q"] = ends % tokens.shape[1] != 0
    return [name for name, found in starts.items() if found is not None and readable(found) and found.any()]


def _refusal(model: Any, argument: str, reason: str) -> ValueError:
    return ValueError(
        f"{argument} marks several documents in one row, and attngrad cannot keep them apart: "
        f"{model.config.model_type} {reason}. Give each document a row of its own or, if they may see each other, "
        'load the model with attn_implementation="eager"'
    )
