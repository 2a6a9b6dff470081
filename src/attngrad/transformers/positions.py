"""Carries position ids, which mark packed documents, past the two places where transformers drops them."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from attngrad.torch.tracing import readable
from attngrad.transformers import documents
from attngrad.transformers.mask import Placement
from attngrad.transformers.models import NAME
from attngrad.transformers.notices import warn_of_other_layers


@functools.cache
def pass_to_masks() -> None:
    """transformers looks for documents only when there is neither a cache nor padding."""
    preprocess = masking_utils._preprocess_mask_arguments

    def with_positions(config: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        results = preprocess(config, *args, **kwargs)
        if config._attn_implementation != NAME or len(args) < 4 or args[3] is None:
            return results
        cache, position_ids, found_documents, q_offset = args[2], args[3], results[2], results[5]
        return (*results[:5], Placement(q_offset, position_ids, found_documents is not None, cache), *results[6:])

    masking_utils._preprocess_mask_arguments = with_positions


def pass_to_layers(model: Any) -> None:
    """Some text models (DistilBERT, ModernBERT) show position ids to neither their mask nor their attention.

    They do hand on other keyword arguments, so the documents are named to them as `seq_idx`.
    """
    signature = inspect.getfullargspec(inspect.unwrap(type(model).forward))
    takes_text = "input_ids" in signature.args and "position_ids" in signature.args and signature.varkw
    if not takes_text or model.config.sub_configs or model.config.is_encoder_decoder:
        return
    if not any(getattr(hook, "func", None) is _add_seq_idx for hook in model._forward_pre_hooks.values()):
        model.register_forward_pre_hook(functools.partial(_add_seq_idx, signature.args[1:]), with_kwargs=True)


def _add_seq_idx(names: list[str], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if model.config._attn_implementation != NAME:
        return None
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    if given.get("seq_idx") is not None or given.get("cu_seq_lens_q") is not None:
        warn_of_other_layers(model.config)
    if given.get("seq_idx") is not None:
        return None
    starts = _document_starts(given.get("position_ids"), given.get("attention_mask"))
    if starts is None or documents.known_empty(starts):
        return None
    if readable(starts):
        warn_of_other_layers(model.config)
    # Layers that cannot keep documents apart refuse `seq_idx`, so it is only for batches that are known to be packed.
    name = "seq_idx" if readable(starts) else "attngrad_seq_idx"
    return args, {**kwargs, name: starts.cumsum(1, dtype=torch.int32)}


def _document_starts(positions: Any, padding: Any) -> Tensor | None:
    if not isinstance(positions, Tensor) or positions.ndim != 2 or positions.shape[1] < 2:
        return None
    if padding is None:
        real = torch.ones_like(positions, dtype=torch.bool)
    elif isinstance(padding, Tensor) and padding.ndim == 2 and padding.shape[1] >= positions.shape[1]:
        real = padding[:, -positions.shape[1] :].to(positions.device, torch.bool)
    else:  # a mask of the user's own has the last word
        return None
    return documents.restarts(positions.expand(real.shape[0], -1) if positions.shape[0] == 1 else positions, real)
