"""FlashAttention-2's functions, on our kernels: heads after tokens, and queries aligned with the last keys."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from attngrad.arguments import Options, type_name
from attngrad.torch.adapter import attend
from attngrad.torch.lengths import sequence_ids


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on q (B, Lq, Hq, D) and k, v (B, Lk, Hkv, D), with FlashAttention-2's signature and meaning.

    `return_attn_probs` gives (out, lse, an empty tensor). Results are deterministic whatever `deterministic` says.
    """
    _check_layout(("batch", "length", "heads", "head size"), q, k, v)
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, return_attn_probs)
    options["q_offset"] = k.shape[1] - q.shape[1]
    if alibi_slopes is None or not _slopes_per_sequence(alibi_slopes, q.shape[0], q.shape[2]):
        return _returned(*_attend(q, k, v, alibi_slopes, return_attn_probs, options))
    batch_and_heads = q.shape[0], q.shape[2]
    q, k, v = (x.transpose(0, 1).flatten(1, 2) for x in (q, k, v))  # the batch becomes more heads
    out, lse = _attend(q, k, v, alibi_slopes.flatten(), return_attn_probs, options)
    out = out.unflatten(1, batch_and_heads).transpose(0, 1).contiguous()
    return _returned(out, None if lse is None else lse.unflatten(0, batch_and_heads))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on each of several sequences that lie end to end in q (tokens, Hq, D), k and v.

    Sequence n is q[cu_seqlens_q[n] : cu_seqlens_q[n + 1]], and likewise for k and v. The maximum lengths, which size
    FlashAttention's launch, are not needed.
    """
    if block_table is not None:
        raise ValueError("block_table is not supported; gather the pages into k and v of (tokens, heads, head size)")
    _check_layout(("tokens", "heads", "head size"), q, k, v)
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, return_attn_probs)
    query_ids = sequence_ids("cu_seqlens_q", cu_seqlens_q, q.shape[0]).to(q.device)
    key_ids = sequence_ids("cu_seqlens_k", cu_seqlens_k, k.shape[0]).to(q.device)
    sequences = cu_seqlens_q.shape[0] - 1
    if cu_seqlens_k.shape[0] - 1 != sequences:
        raise ValueError(f"cu_seqlens_q has {sequences} sequences but cu_seqlens_k has {cu_seqlens_k.shape[0] - 1}")
    # Each sequence's last query stands at its last key. Tokens past the last sequence see nothing and are not seen.
    offsets = (cu_seqlens_k.to(q.device) - cu_seqlens_q.to(q.device)).roll(-1)[query_ids]
    key_mask = key_ids < sequences
    if alibi_slopes is None or not _slopes_per_sequence(alibi_slopes, sequences, q.shape[1]):
        options = {**options, "q_offset": offsets, "segments": (query_ids, key_ids), "key_mask": key_mask}
        return _returned(*_attend(q, k, v, alibi_slopes, return_attn_probs, options))
    return _returned(*_attend_in_turn(q, k, v, cu_seqlens_q, cu_seqlens_k, alibi_slopes, return_attn_probs, options))


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` on qkv (B, L, 3, H, D)."""
    q, k, v = _unpack("qkv", qkv, 3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func` on kv (B, Lk, 2, Hkv, D)."""
    k, v = _unpack("kv", kv, 2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """`flash_attn_varlen_func` on qkv (tokens, 3, H, D)."""
    q, k, v = _unpack("qkv", qkv, 3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_varlen_func` on kv (tokens, 2, Hkv, D)."""
    k, v = _unpack("kv", kv, 2)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def _options(dropout: float, scale: float | None, causal: bool, window: Any, softcap: Any, with_probs: bool) -> Options:
    if with_probs and dropout:
        raise ValueError("return_attn_probs with dropout_p > 0 asks for the table of weights, which is never formed")
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window_size is {window!r}; expected a pair (left, right), with -1 for no bound")
    left, right = (None if bound is None or bound < 0 else bound for bound in window)
    softcap = None if softcap is None or softcap <= 0 else softcap
    return {"dropout": dropout, "scale": scale, "causal": causal, "window": (left, right), "softcap": softcap}


def _attend(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, with_lse: bool, options: Options
) -> tuple[Any, Any]:
    options = {**options, "alibi": None if slopes is None else slopes.detach()}  # FlashAttention's are constants
    result = attend(q.transpose(-3, -2), k.transpose(-3, -2), v.transpose(-3, -2), with_lse, None, options)
    out, lse = result if with_lse else (result, None)
    return out.transpose(-3, -2).contiguous(), lse


def _attend_in_turn(
    q: Tensor, k: Tensor, v: Tensor, q_ends: Tensor, k_ends: Tensor, slopes: Tensor, with_lse: bool, options: Options
) -> tuple[Any, Any]:
    """One call a sequence, as each has its own slopes. The queries past the last sequence get one with no keys."""
    q_parts, k_sizes = q.split(_sizes(q_ends, q)), _sizes(k_ends, k)
    k_parts, v_parts = ((*x.split(k_sizes)[:-1], x[:0]) for x in (k, v))
    results = [
        _attend(queries, keys, values, own, with_lse, {**options, "q_offset": keys.shape[0] - queries.shape[0]})
        for queries, keys, values, own in zip(q_parts, k_parts, v_parts, (*slopes, None), strict=True)
    ]
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs), torch.cat(lses, 1) if with_lse else None


def _returned(out: Tensor, lse: Tensor | None) -> Any:
    return out if lse is None else (out, lse, out.new_empty(0))


def _sizes(cumulative: Tensor, x: Tensor) -> list[int]:
    """The length of each sequence, and then the number of tokens past the last."""
    return [end - start for start, end in pairwise([*cumulative.tolist(), x.shape[0]])]


def _slopes_per_sequence(slopes: Any, sequences: int, heads: int) -> bool:
    if not isinstance(slopes, Tensor):
        raise TypeError(f"alibi_slopes is a {type_name(slopes)}; expected a tensor")
    if slopes.shape != ((sequences, heads) if slopes.ndim == 2 else (heads,)):
        raise ValueError(f"alibi_slopes has shape {tuple(slopes.shape)}; expected ({heads},) or ({sequences}, {heads})")
    return slopes.ndim == 2


def _check_layout(axes: tuple[str, ...], q: Any, k: Any, v: Any) -> None:
    for name, x in ("q", q), ("k", k), ("v", v):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type_name(x)}; expected a tensor")
    if not q.ndim == k.ndim == v.ndim == len(axes):
        fault = f"each needs {len(axes)} axes"
    elif not (k.shape[:-1] == v.shape[:-1] and q.shape[:-3] == k.shape[:-3] and q.shape[-1] == k.shape[-1]):
        fault = "their sizes disagree"
    elif k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        fault = "q's heads must be a multiple of k's"
    else:
        return
    shapes = f"q: {tuple(q.shape)}, k: {tuple(k.shape)}, v: {tuple(v.shape)}"
    raise ValueError(f"q, k and v are laid out as ({', '.join(axes)}), and {fault} ({shapes})")


def _unpack(name: str, packed: Any, count: int) -> tuple[Tensor, ...]:
    if not isinstance(packed, Tensor):
        raise TypeError(f"{name} is a {type_name(packed)}; expected a tensor")
    if packed.ndim < 4 or packed.shape[-3] != count:
        raise ValueError(f"{name} has shape {tuple(packed.shape)}; expected (..., {count}, heads, head size)")
    return packed.unbind(-3)
