"""What attngrad gives a model in place of its L×L attention mask."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from attngrad.torch.tracing import readable
from attngrad.transformers import documents
from attngrad.transformers.documents import Packing, Tokens
from attngrad.transformers.notices import warn_of_other_layers
from attngrad.transformers.pattern import Pattern, read_pattern


class Placement(NamedTuple):
    """Where the queries stand. It travels as `q_offset`, because the mask interface has no place for position ids."""

    q_offset: int | Tensor
    position_ids: Tensor | None = None
    packed: bool = False  # transformers found documents itself, and put them in the mask function
    cache: Any = None


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor | Placement = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    dtype: torch.dtype = torch.float32,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    config: Any = None,
    **hints_for_sdpa: Any,
) -> Any:
    """The function behind transformers' mask interface."""
    if isinstance(attention_mask, Mask):  # generate builds it early for a static cache, and the model asks again
        return attention_mask
    placement = q_offset if isinstance(q_offset, Placement) else Placement(q_offset)
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    key_mask = None if padding is None else padding[:, kv_offset : kv_offset + kv_length].bool()
    offset, packed_cache = placement.q_offset - kv_offset, getattr(placement.cache, "attngrad_packed", None)
    tokens = Tokens(batch_size, q_length, kv_length, offset, key_mask, torch.device(device), packed_cache)
    mask = Mask(mask_function, use_vmap, tokens, kv_offset, padding, placement, dtype)
    positions = placement.position_ids
    if positions is not None and (placement.packed or mask.ids is not None) and readable(positions):
        warn_of_other_layers(config)
    if placement.cache is not None:
        documents.mark_cache(placement.cache, mask.ids, tokens)
    shows_all = mask_function is masking_utils.bidirectional_mask_function and key_mask is None and mask.ids is None
    return None if shows_all and allow_is_bidirectional_skip else mask


class Mask:
    """A mask by its rule: a function of indices, which keys are padding, and the packed documents.

    A model that computes with its mask gets the additive table that it would under `eager`, built at first use.
    """

    ndim = 4

    def __init__(
        self,
        function: Callable[..., Any],
        custom: bool,
        tokens: Tokens,
        first_key: int,
        padding: Tensor | None,
        placement: Placement,
        dtype: torch.dtype,
    ) -> None:
        self.function, self.custom, self.tokens = function, custom, tokens
        self.first_key = first_key  # its index in the whole sequence: a sliding cache drops the earlier ones
        self.shape = torch.Size((tokens.batch, 1, tokens.queries, tokens.keys))
        self.dtype, self.device = dtype, tokens.device
        self.knows_positions = placement.position_ids is not None
        positions = None if placement.packed else documents.per_query(placement.position_ids, tokens)
        self.ids = documents.find(Packing(position_ids=positions), tokens, causal=True)
        self.pattern = None if custom else self._pattern(padding, positions, placement.packed)
        self.table: Tensor | None = None
        self.remembered: Any = None  # visibility.py keeps the options that it made of this mask here

    def _pattern(self, padding: Tensor | None, positions: Tensor | None, packed: bool) -> Pattern | None:
        """None unless the function is made of transformers' own windows, chunks and packing."""
        if self.function is masking_utils.causal_mask_function:  # the usual one, at every step of generation
            return Pattern(None, 0, () if self.ids is None else (self.ids,))
        batch, queries, keys, offset, _, device, _ = self.tokens
        query_index = torch.arange(queries, device=device)[None] + (offset + self.first_key)
        key_index = torch.arange(keys, device=device)[None] + self.first_key
        pattern = read_pattern(self.function, batch, query_index, key_index, packed)
        if pattern is not None and pattern.groups and positions is not None:
            # Chunks begin anew with each document, so the tokens of earlier documents do not count.
            before = query_index if padding is None else padding.cumsum(1)[:, query_index[0]] - 1
            earlier = (before - positions).clamp(min=0)
            earlier_for_keys = earlier[:, (key_index[0] - query_index[0, :1]).clamp(0, queries - 1)]
            pattern = read_pattern(self.function, batch, query_index - earlier, key_index - earlier_for_keys)
        if pattern is None or self.ids is None:
            return pattern
        return Pattern(pattern.left, pattern.right, (*pattern.groups, self.ids))

    def visible(self) -> Tensor:
        """The boolean table, (B, 1, Lq, Lk)."""
        batch, queries, keys, offset, key_mask, device, _ = self.tokens
        visible = masking_utils.sdpa_mask(
            batch_size=batch,
            q_length=queries,
            kv_length=keys,
            q_offset=offset + self.first_key,
            kv_offset=self.first_key,
            mask_function=self.function,
            allow_is_causal_skip=False,
            use_vmap=self.custom,
            device=device,
        )
        if key_mask is not None:
            visible = visible & key_mask[:, None, None, :]
        if self.ids is not None:
            visible = visible & (self.ids[0][:, None, :, None] == self.ids[1][:, None, None, :])
        return visible

    def as_tensor(self) -> Tensor:
        if self.table is None:  # kept, because a model may edit it in place
            zero = torch.zeros((), dtype=self.dtype, device=self.device)
            self.table = torch.where(self.visible(), zero, torch.finfo(self.dtype).min)
        return self.table

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        moved = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        unchanged = moved.dtype == self.dtype and moved.device == self.device
        return self if unchanged else self.as_tensor().to(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"an attention mask has no attribute {name!r}")
        return getattr(self.as_tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Mask, Mask.as_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_table(name: str, reflected: bool) -> Callable[..., Any]:
    operation = getattr(operator, f"__{name}__")

    def method(mask: Mask, *others: Any) -> Any:
        return operation(*others, mask.as_tensor()) if reflected else operation(mask.as_tensor(), *others)

    return method


# Python looks operators up on the class, so they do not reach __getattr__.
for _name in ("add", "sub", "mul", "truediv", "neg", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem"):
    setattr(Mask, f"__{_name}__", _on_table(_name, reflected=False))
for _name in ("add", "sub", "mul"):
    setattr(Mask, f"__r{_name}__", _on_table(_name, reflected=True))
