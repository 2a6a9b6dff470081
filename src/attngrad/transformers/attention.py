"""The function behind transformers' attention interface."""

from typing import Any

import torch
from torch import Tensor

from attngrad.arguments import Options
from attngrad.torch.adapter import attend, unserved
from attngrad.torch.tracing import exporting
from attngrad.transformers import fallback
from attngrad.transformers.documents import Packing
from attngrad.transformers.models import eager_ignores, is_cross_attention, is_eager_only
from attngrad.transformers.notices import warn_once
from attngrad.transformers.visibility import visibility

# A model hands its attention function every keyword argument that it was called with. These leave the result alone.
_BYSTANDERS = frozenset(
    {
        "cache_position",
        "deterministic",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "return_dict",
        "use_cache",
    }
)
# These change it under some implementation, though a model's eager function may not name them.
_UNSUPPORTED = frozenset({"alibi", "alibi_slopes", "block_indices", "block_table", "head_mask", "indices", "score_mod"})


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    seq_idx: Tensor | None = None,
    attngrad_seq_idx: Tensor | None = None,
    position_ids: Tensor | None = None,
    attngrad_stray_positions: bool = False,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (B, H, L, D) and gives (B, L, H, D), with None for the weights."""
    for name, argument in others.items():
        if argument is not None and name not in _BYSTANDERS:
            _check_ignorable(module, name, attention_mask)
    if output_attentions:
        warn_once('attngrad never forms the attention weights; output_attentions needs attn_implementation="eager"')
    if query.shape[0] != key.shape[0]:  # learned queries, which the batch shares
        batch = max(query.shape[0], key.shape[0])
        query, key, value = (x.expand(batch, -1, -1, -1) for x in (query, key, value))

    causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
    if causal and attention_mask is None and is_causal is None and is_eager_only(type(module)):
        causal = False  # no implementation reads this layer's flag, and some such flags are wrong
    position_ids = None if attngrad_stray_positions else position_ids
    seq_idx = attngrad_seq_idx if seq_idx is None else seq_idx
    packing = Packing(cu_seq_lens_q, cu_seq_lens_k, seq_idx, position_ids, is_cross_attention(module))
    options = visibility(attention_mask, packing, causal, sliding_window, query, key)
    options = {**options, "scale": scaling, "dropout": dropout, "softcap": softcap}
    if position_bias is not None:
        position_bias, additive_mask = position_bias[(None,) * (4 - position_bias.ndim)], options.get("bias")
        options["bias"] = position_bias if additive_mask is None else position_bias + additive_mask
    sinks = s_aux if sinks is None else sinks
    if sinks is None and fallback.suits_step(query, key, value, options):
        return fallback.step(query, key, value, options), None
    return _attend(query, key, value, sinks, options).transpose(1, 2).contiguous(), None


def _check_ignorable(module: torch.nn.Module, name: str, mask: Any) -> None:
    if name == "indices" and isinstance(mask, Tensor):  # sparse attention: the table shows the same choice of keys
        return
    if name in _UNSUPPORTED or not eager_ignores(type(module), name):
        raise ValueError(
            f"{type(module).__name__} passes {name!r} to its attention function, and attngrad does not support it; "
            'leave it out, or load the model with attn_implementation="eager"'
        )


def _attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, options: Options) -> Tensor:
    if (what := unserved(query, value)) is not None:
        warn_once(f"attngrad has no kernel for {what}, so attention is not accelerated")
        return fallback.attend(query, key, value, sinks, options)
    if exporting() or torch.jit.is_tracing():  # the graph must run without us
        return fallback.attend(query, key, value, sinks, options)
    if sinks is None or sinks.ndim == 1:
        options["sinks"] = sinks
        return attend(query, key, value, False, None, options)
    # A sink for each query, (B, H, Lq, 1): the keys keep the share sum / (sum + exp(sink)) of their weights.
    out, lse = attend(query, key, value, True, None, options)
    return out * torch.sigmoid(lse[..., None] - sinks).to(out.dtype)
