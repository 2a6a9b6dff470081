"""The same attention in PyTorch's own operations, with full tables, for where our kernels cannot run."""

from typing import Any

import torch
from torch import Tensor

from attngrad.arguments import Options


def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, options: Options) -> Tensor:
    """`sinks` is (H,) or (B, H, Lq, 1)."""
    scale, softcap, bias, dropout = options["scale"], options["softcap"], options.get("bias"), options["dropout"]
    visible = _visible(query, key, options)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if softcap is None and sinks is None:
        mask = visible if bias is None else torch.where(visible, bias.to(query.dtype), -torch.inf)
        # Not through torch.nn.functional, which attngrad.torch.patch() may have replaced.
        return torch._C._nn.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)

    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32))
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    scores = scores.masked_fill(~visible, torch.finfo(scores.dtype).min)
    if sinks is not None:
        sinks = sinks[:, None, None] if sinks.ndim == 1 else sinks
        scores = torch.cat([scores, sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1)[..., : key.shape[2]] * visible  # a query that sees no key gives zeros
    return torch.nn.functional.dropout(weights, dropout).to(value.dtype) @ value


def _visible(query: Tensor, key: Tensor, options: Options) -> Tensor:
    offset: Any = options.get("q_offset", 0)
    positions = torch.arange(query.shape[2], device=query.device)[:, None] + offset
    ahead = torch.arange(key.shape[2], device=query.device) - positions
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
