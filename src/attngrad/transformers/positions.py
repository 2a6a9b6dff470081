"""Carries position ids, which mark packed documents, past the two places where transformers drops them."""

import functools
from typing import Any

import torch
from transformers import masking_utils

from attngrad.torch.tracing import readable
from attngrad.transformers import documents
from attngrad.transformers.mask import Placement
from attngrad.transformers.models import NAME, arguments_by_name, forward_signature
from attngrad.transformers.notices import warn_of_other_layers

seen_by_masks: set[str] = set()  # the model types that have shown position ids to their masks


@functools.cache
def pass_to_masks() -> None:
    """transformers looks for documents only when there is neither a cache nor padding."""
    preprocess = masking_utils._preprocess_mask_arguments
    restarts_chunks = hasattr(masking_utils, "remap_positions_for_packed_sequence")  # 5.17 does not

    def with_positions(config: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        results = preprocess(config, *args, **kwargs)
        if config._attn_implementation != NAME or len(args) < 4 or args[3] is None:
            return results
        cache, position_ids, found_documents, q_offset = args[2], args[3], results[2], results[5]
        if readable(position_ids):
            seen_by_masks.add(config.model_type)
        if not restarts_chunks and getattr(config, "attention_chunk_size", None):
            found_documents = None  # so Mask finds them, and begins the chunks anew with each
        placement = Placement(q_offset, position_ids, found_documents is not None, cache)
        return (*results[:2], found_documents, *results[3:5], placement, *results[6:])

    masking_utils._preprocess_mask_arguments = with_positions


def pass_to_layers(model: Any) -> None:
    """Some text models (DistilBERT, ModernBERT) show position ids to neither their mask nor their attention.

    They do hand on other keyword arguments, so the documents are named to them as `seq_idx`.
    """
    signature = forward_signature(model.__class__)
    takes_text = "input_ids" in signature.args and "position_ids" in signature.args and signature.varkw
    if not takes_text or model.config.sub_configs or model.config.is_encoder_decoder:
        return
    if _add_seq_idx not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(_add_seq_idx, with_kwargs=True)


def mark_stray(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A model with no use for position ids (BART) hands the source's to its decoder too, which must not read them."""
    if model.config._attn_implementation != NAME or kwargs.get("position_ids") is None:
        return None
    return args, {**kwargs, "attngrad_stray_positions": True}


def _add_seq_idx(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if model.config._attn_implementation != NAME:
        return None
    given = arguments_by_name(model, args, kwargs)
    if given.get("seq_idx") is not None or given.get("cu_seq_lens_q") is not None:
        warn_of_other_layers(model.config)
    if given.get("seq_idx") is not None:
        return None
    starts = documents.starts_of(given.get("position_ids"), given.get("attention_mask"))
    if starts is None or documents.known_empty(starts):
        return None
    if readable(starts):
        warn_of_other_layers(model.config)
    # Layers that cannot keep documents apart refuse `seq_idx`, so it is only for batches that are known to be packed.
    name = "seq_idx" if readable(starts) else "attngrad_seq_idx"
    return args, {**kwargs, name: starts.cumsum(1, dtype=torch.int32)}
