"""The same attention in PyTorch's own operations, for where our kernels cannot run or would be slower."""

import torch
from torch import Tensor

from attngrad.arguments import Options
from attngrad.transformers.visibility import table_of

_pytorch_attention = torch._C._nn.scaled_dot_product_attention  # attngrad.torch.patch() replaces the public name
_FLOAT32_STEP, _OTHER_STEP = 2**22, 2**18  # products in q·k up to which PyTorch is the quicker on a CPU


def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, options: Options) -> Tensor:
    """With full tables. `sinks` is (H,) or (B, H, Lq, 1)."""
    scale, softcap, bias, dropout = options["scale"], options["softcap"], options.get("bias"), options["dropout"]
    visible = table_of(options, query.shape[2], key.shape[2], query.device)
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    if softcap is None and sinks is None:
        mask = visible if bias is None else torch.where(visible, bias.to(query.dtype), -torch.inf)
        return _pytorch_attention(query, key, value, mask, dropout, scale=scale)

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


def suits_step(query: Tensor, key: Tensor, value: Tensor, options: Options) -> bool:
    """Whether this is a step of generation so small that reaching our kernel would take longer than PyTorch's."""
    if query.shape[2] != 1 or torch.is_grad_enabled() or query.shape[3] != value.shape[3] or options["dropout"]:
        return False
    if options["softcap"] is not None or options.get("mask") is not None or options.get("segments") is not None:
        return False
    products = query.numel() * key.shape[2]
    most = _FLOAT32_STEP if query.dtype is torch.float32 else _OTHER_STEP
    return products > 0 and (not query.is_cpu or products <= most)


def step(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """(B, 1, H, D). The heads that share keys go in as the rows of one head, so that the keys are read once."""
    batch, heads, _, size = query.shape
    key_heads = key.shape[1]
    mask, key_mask = options.get("bias"), options.get("key_mask")
    if key_mask is not None:
        key_mask = key_mask[:, None, None]
        mask = key_mask if mask is None else torch.where(key_mask, mask, -torch.inf)
    if mask is not None and mask.dtype is not torch.bool:
        mask = mask.to(query.dtype).expand(-1, heads, -1, -1).reshape(-1, key_heads, heads // key_heads, mask.shape[3])
    out = _pytorch_attention(query.reshape(batch, key_heads, -1, size), key, value, mask, scale=options["scale"])
    return out.reshape(batch, 1, heads, size)
