"""Turns a layer's mask, and what it was told of packed documents, into options of `attngrad.attention`."""

from typing import Any

import torch
from torch import Tensor

from attngrad.arguments import Options, type_name
from attngrad.transformers import documents
from attngrad.transformers.documents import Ids, Packing, Tokens
from attngrad.transformers.mask import Mask
from attngrad.transformers.pattern import Pattern


def visibility(mask: Any, packing: Packing, causal: bool, window: Any, query: Tensor, key: Tensor) -> Options:
    """`causal` and `window` are the layer's own. A mask overrides them, as it does under `eager`."""
    batch, queries, keys = query.shape[0], query.shape[2], key.shape[2]
    if isinstance(mask, Mask):
        fits = (mask.shape[0] == batch or mask.shape[0] == 1) and mask.shape[2] == queries and mask.shape[3] == keys
        if fits and mask.table is None:
            return _remembered(mask, packing, causal, batch)
        mask = mask.as_tensor()  # it is meant to broadcast, or the model may have edited it
    tokens = Tokens(batch, queries, keys, keys - queries, None, query.device)
    if mask is None:
        return _from_pattern(_layer_pattern(causal, window), documents.find(packing, tokens, causal), tokens)
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask is a {type_name(mask)}; expected a tensor, or what transformers builds")
    if queries != keys:  # there is no telling which keys are the queries' own
        return _from_table(mask, None)
    # Position ids say nothing here: they also repeat in the trees and shared prefixes that tables are made for.
    return _from_table(mask, documents.find(packing._replace(position_ids=None), tokens, causal))


def table_of(options: Options, queries: int, keys: int, device: torch.device) -> Tensor:
    """Which keys the options leave visible, (B|1, H|1, Lq, Lk)."""
    offset: Any = options.get("q_offset", 0)
    positions = torch.arange(queries, device=device)[:, None] + offset
    ahead = torch.arange(keys, device=device) - positions
    visible = torch.ones_like(ahead, dtype=torch.bool)[None, None]
    left, right = options.get("window") or (None, None)
    if left is not None:
        visible = visible & (ahead >= -left)
    if right is not None:
        visible = visible & (ahead <= right)
    if (key_mask := options.get("key_mask")) is not None:
        visible = visible & key_mask[:, None, None, :]
    if (segments := options.get("segments")) is not None:
        visible = visible & (segments[0][:, None, :, None] == segments[1][:, None, None, :])
    if (mask := options.get("mask")) is not None:
        visible = visible & mask
    return visible


def _layer_pattern(causal: bool, window: Any) -> Pattern:
    """A window is a length that counts the token itself, or FlashAttention's pair with -1 for no bound."""
    if window is None:
        left = right = None
    elif isinstance(window, (tuple, list)):
        left, right = (None if bound < 0 else bound for bound in window)
    else:
        left = right = window - 1
    return Pattern(left, 0 if causal else right)


def _remembered(mask: Mask, packing: Packing, causal: bool, batch: int) -> Options:
    """The layers of one forward pass share their options."""
    if torch.compiler.is_compiling():  # a checkpointed layer may not change an object from outside it
        return _from_rule(mask, packing, causal, batch)
    asked = (*map(id, packing), causal, batch)
    if mask.remembered is None or mask.remembered[0] != asked:
        # Holding on to `packing` keeps its ids from being reused.
        mask.remembered = asked, _from_rule(mask, packing, causal, batch), packing
    return mask.remembered[1]


def _from_rule(mask: Mask, packing: Packing, causal: bool, batch: int) -> Options:
    pattern, tokens = mask.pattern, mask.tokens._replace(batch=batch)
    if mask.knows_positions:
        packing = packing._replace(position_ids=None)
    if pattern is None:
        return _from_table(mask.visible(), documents.find(packing, tokens, causal))
    return _from_pattern(pattern, documents.find(packing, tokens, pattern.right == 0), tokens)


def _from_pattern(pattern: Pattern, ids: Ids | None, tokens: Tokens) -> Options:
    segments = None
    for query_ids, key_ids in pattern.groups if ids is None else (*pattern.groups, ids):
        if segments is not None:  # two ids become one that is equal only where both are
            lowest = torch.minimum(query_ids.min(), key_ids.min())
            span = torch.maximum(query_ids.max(), key_ids.max()) - lowest + 1
            query_ids, key_ids = segments[0] * span + query_ids, segments[1] * span + key_ids
        segments = query_ids, key_ids
    window, offset = (pattern.left, pattern.right), tokens.offset
    options: Options = {"window": window, "q_offset": offset, "key_mask": tokens.key_mask, "segments": segments}
    if tokens.queries != 1:
        return options
    # For a single query, all of it is one key mask.
    is_last = not isinstance(offset, Tensor) and offset == tokens.keys - 1
    if is_last and segments is None and (pattern.left is None or pattern.left >= offset):
        return {"key_mask": tokens.key_mask}
    return {"key_mask": table_of(options, 1, tokens.keys, tokens.device)[:, 0, 0]}


def _from_table(table: Tensor, ids: Ids | None) -> Options:
    table = table[(None,) * (4 - table.ndim)]
    return {"bias": table, "segments": ids} if table.is_floating_point() else {"mask": table.bool(), "segments": ids}
