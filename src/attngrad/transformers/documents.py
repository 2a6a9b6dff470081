"""Finds the documents of a packed batch. Results are pairs of ids, (B, Lq) and (B, Lk)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngrad.torch.lengths import sequence_ids
from attngrad.torch.tracing import exporting, readable

Ids = tuple[Tensor, Tensor]


class Packing(NamedTuple):
    """The arguments by which transformers marks documents, the most explicit first."""

    cu_seq_lens_q: Tensor | None = None
    cu_seq_lens_k: Tensor | None = None
    seq_idx: Tensor | None = None
    position_ids: Tensor | None = None
    crossing: bool = False  # unless the layer is causal, its keys are another sequence's, however many they are


class Tokens(NamedTuple):
    """The queries and keys of one attention call."""

    batch: int
    queries: int
    keys: int
    offset: int | Tensor  # of the first query among the keys, in self-attention
    key_mask: Tensor | None
    device: torch.device
    packed_cache: Tensor | None = None  # whether the cache holds several documents; see `mark_cache`


def find(packing: Packing, tokens: Tokens, causal: bool) -> Ids | None:
    """None if each row is one document."""
    if tokens.queries == 0 or tokens.keys == 0:
        return None
    if not causal and packing.cu_seq_lens_q is not None and packing.cu_seq_lens_k is not None:  # cross-attention too
        return (
            _from_lengths("cu_seq_lens_q", packing.cu_seq_lens_q, tokens, tokens.queries),
            _from_lengths("cu_seq_lens_k", packing.cu_seq_lens_k, tokens, tokens.keys),
        )
    own_keys = causal or (tokens.queries == tokens.keys and not packing.crossing)
    return _in_self_attention(packing, tokens) if own_keys else None


def mark_cache(cache: Any, ids: Ids | None, tokens: Tokens) -> None:
    """Notes on a cache whether it holds several documents. The note is a tensor, so that compiled code can write it."""
    if ids is None and (tokens.packed_cache is not None or not getattr(cache, "is_compileable", False)):
        return
    packed = torch.zeros((), dtype=torch.bool, device=tokens.device) if ids is None else ids[1].any()
    if not readable(packed) and (exporting() or not torch.compiler.is_dynamo_compiling()):
        return  # of the tracers, only torch.compile carries a change to the cache out of its graph
    if tokens.packed_cache is None:
        cache.attngrad_packed = packed
        if readable(packed):  # before the steps that generate compiles, as a static cache does with its own tensors
            torch._dynamo.mark_static_address(packed)
    elif not readable(packed) or known_empty(tokens.packed_cache):
        tokens.packed_cache.logical_or_(packed)


def known_empty(marks: Tensor) -> bool:
    return readable(marks) and not marks.any()


def _changes(ids: Tensor) -> Tensor:
    """True where an id differs from the one before it."""
    return ids.diff(prepend=ids[:, :1]) != 0


def _in_self_attention(packing: Packing, tokens: Tokens) -> Ids | None:
    batch, queries, keys, offset, key_mask, device, packed_cache = tokens
    positions, seq_idx = per_query(packing.position_ids, tokens), per_query(packing.seq_idx, tokens)
    if positions is None and seq_idx is None and packing.cu_seq_lens_q is None:
        return None
    one_in_cache = packed_cache is None or known_empty(packed_cache)
    if queries == 1 and positions is not None and one_in_cache and known_empty(positions == 0):
        return None
    among_queries = torch.arange(keys, device=device) - offset  # each key's number as a query; negative in the cache
    real = (torch.ones(keys, dtype=torch.bool, device=device) if key_mask is None else key_mask).expand(batch, -1)
    real_queries = real[:, (torch.arange(queries, device=device) + offset).clamp(0, keys - 1)]

    if packing.cu_seq_lens_q is not None:
        starts = _changes(_from_lengths("cu_seq_lens_q", packing.cu_seq_lens_q, tokens, queries))
    elif seq_idx is not None:
        starts = _changes(seq_idx)
    elif positions is not None and queries > 1:
        starts = restarts(positions, real_queries)
    else:
        starts = torch.zeros_like(real_queries)
    query_ids = starts.cumsum(1)
    key_ids = query_ids[:, among_queries.clamp(0, queries - 1)]
    if positions is not None and keys > queries:
        cached = real & (among_queries < 0)
        key_ids = key_ids.masked_fill(_earlier_documents(positions, real_queries, cached, packed_cache), -1)
    return None if known_empty(key_ids) else (query_ids, key_ids)


def _from_lengths(name: str, cumulative: Tensor, tokens: Tokens, length: int) -> Tensor:
    """The lengths run on from one row to the next."""
    return sequence_ids(name, cumulative, tokens.batch * length).view(tokens.batch, length).to(tokens.device)


def per_query(ids: Tensor | None, tokens: Tokens) -> Tensor | None:
    """(B, Lq), or None for ids of another kind, such as the coordinates of image patches."""
    if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.shape[1] != tokens.queries:
        return None
    return ids.to(tokens.device).expand(tokens.batch, -1) if ids.shape[0] == 1 or ids.shape[0] == tokens.batch else None


def restarts(positions: Tensor, real: Tensor) -> Tensor:
    """A document begins where the position ids fall, or repeat their lowest value. Those of padding mean nothing."""
    latest_real = torch.where(real, torch.arange(real.shape[1], device=real.device), -1).cummax(1).values
    before = torch.nn.functional.pad(latest_real[:, :-1], (1, 0), value=-1)
    previous = positions.gather(1, before.clamp(min=0))
    lowest = torch.where(real, positions, positions.amax(1, keepdim=True)).amin(1, keepdim=True)
    return real & (before >= 0) & ((positions < previous) | (positions == lowest))


def starts_of(positions: Any, padding: Any) -> Tensor | None:
    """`restarts`, from the arguments of a model. None where they mark no documents."""
    if not isinstance(positions, Tensor) or positions.ndim != 2 or positions.shape[1] < 2:
        return None
    if padding is None:
        real = torch.ones_like(positions, dtype=torch.bool)
    elif isinstance(padding, Tensor) and padding.ndim == 2 and padding.shape[1] >= positions.shape[1]:
        real = padding[:, -positions.shape[1] :].to(positions.device, torch.bool)
    else:  # a mask of the user's own has the last word
        return None
    return restarts(positions.expand(real.shape[0], -1) if positions.shape[0] == 1 else positions, real)


def _earlier_documents(positions: Tensor, real_queries: Tensor, cached: Tensor, packed: Tensor | None) -> Tensor:
    """The cached keys that the first query must not see: at position p, it follows p tokens of its own document."""
    position = positions.gather(1, real_queries.byte().argmax(1, keepdim=True))
    # More keys than positions prove nothing: some models (GIT) cache an image that has none.
    earlier = (position == 0) & real_queries.any(1, keepdim=True)
    if packed is not None:
        cached_after = cached.sum(1, keepdim=True) - cached.cumsum(1)
        earlier = torch.where(packed.to(cached.device), cached_after >= position, earlier)
    return cached & earlier
