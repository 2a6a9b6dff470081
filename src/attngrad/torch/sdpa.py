"""PyTorch's `scaled_dot_product_attention`, on our kernels."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attngrad.arguments import MAX_HEAD_SIZE, Options
from attngrad.torch.adapter import attend, unserved
from attngrad.torch.tracing import exporting

_pytorch_attention = torch._C._nn.scaled_dot_product_attention
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_replaced: list[Any] = []


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function, with its signature and meaning. What our kernels do not serve is passed on to it."""
    aligned = _causal_alignment(attn_mask)
    if not _served(query, key, value, attn_mask if aligned is None else None):
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        keywords: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
        if aligned is None:
            return _pytorch_attention(*arguments, **keywords)
        # A CausalBias holds no values, and takes over a call only from the function that now has PyTorch's name.
        return aligned.__torch_function__(functional.scaled_dot_product_attention, (), arguments, keywords)
    # Outside the shapes of its fused kernels PyTorch's result is always contiguous, and callers `view` it.
    contiguous = query.ndim != 4 or query.shape[-1] != value.shape[-1]
    if not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        contiguous = contiguous or not enable_gqa
        query, key, value = _broadcast(query, key, value, enable_gqa)
    options: Options = {"scale": _number(scale), "causal": is_causal, "q_offset": 0, "dropout": _number(dropout_p)}
    if aligned is not None:
        if is_causal:
            raise ValueError("attn_mask is a CausalBias, which sets its own alignment; leave is_causal False")
        options["causal"] = True
        options["q_offset"] = aligned.seq_len_kv - aligned.seq_len_q if aligned.variant.name == "LOWER_RIGHT" else 0
    elif attn_mask is not None:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling() and attn_mask.is_inference():
            attn_mask = attn_mask.clone()  # a mask that was cached during validation cannot be saved for backward
        attn_mask = attn_mask[(None,) * (query.ndim - attn_mask.ndim)]
        options["mask" if attn_mask.dtype == torch.bool else "bias"] = attn_mask
    out = attend(query, key, value, False, None, options)
    return out.contiguous() if contiguous else out


def patch() -> None:
    """Route `torch.nn.functional.scaled_dot_product_attention` to ours, for the whole process.

    It is not a `with` block because a checkpointed backward after the block would recompute with PyTorch's dropout.
    """
    if functional.scaled_dot_product_attention is not scaled_dot_product_attention:
        _replaced[:] = [functional.scaled_dot_product_attention]
        functional.scaled_dot_product_attention = scaled_dot_product_attention
        # TorchScript cannot compile our function, so scripted models keep PyTorch's.
        torch.jit._builtins._register_builtin(scaled_dot_product_attention, "aten::scaled_dot_product_attention")


def unpatch() -> None:
    """Put back the function that `patch` replaced."""
    if _replaced:
        functional.scaled_dot_product_attention = _replaced.pop()


def _causal_alignment(mask: Any) -> Any:
    """The mask if it is a `torch.nn.attention.bias.CausalBias`, a module that is slow to import."""
    if mask is None or type(mask) is Tensor:
        return None
    module = sys.modules.get("torch.nn.attention.bias")
    return mask if module is not None and isinstance(mask, module.CausalBias) else None


def _served(query: Any, key: Any, value: Any, mask: Any) -> bool:
    return (
        # Types with their own meaning (DTensor, nested tensors, torch.fx's proxies) and exporters need PyTorch's.
        _is_plain(query)
        and _is_plain(key)
        and _is_plain(value)
        and (mask is None or (_is_plain(mask) and (mask.dtype == torch.bool or mask.dtype in _DTYPES)))
        and not torch.jit.is_tracing()
        and not exporting()
        and query.dtype in _DTYPES
        and min(query.ndim, key.ndim, value.ndim) >= 2
        and 0 < query.shape[-1] <= MAX_HEAD_SIZE
        and 0 < value.shape[-1] <= MAX_HEAD_SIZE
        and unserved(query, value) is None
    )


def _is_plain(tensor: Any) -> bool:
    if type(tensor) not in (Tensor, torch.nn.Parameter) and not isinstance(tensor, torch._subclasses.FakeTensor):
        return False
    return tensor.layout is torch.strided and not tensor.is_nested


def _number(value: Any) -> Any:
    """PyTorch takes a constant tensor of one entry for a number, and a bool, as from `self.training and self.p`."""
    if isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad:
        value = value.item()
    return float(value) if isinstance(value, bool) else value


def _broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Views with one batch shape, in which key and value have the same number of heads."""

    def refused(fault: str) -> ValueError:
        return ValueError(
            f"{fault} (query: {tuple(query.shape)}, key: {tuple(key.shape)}, value: {tuple(value.shape)})"
        )

    rank = max(query.ndim, key.ndim, value.ndim)
    query, key, value = (x[(None,) * (rank - x.ndim)] for x in (query, key, value))
    counts = [x.shape[-3] for x in (query, key, value)]
    heads = counts[0] if counts[0] != 1 or enable_gqa else counts[1] if counts[1] != 1 else counts[2]
    for count in counts[1:]:
        if count not in (1, heads) and not (enable_gqa and count and heads % count == 0):
            remedy = "divide query's" if enable_gqa else "equal query's or be 1, unless enable_gqa=True"
            raise refused(f"the head counts of key and value must {remedy}")
    key_heads = counts[1] if counts[2] in (1, counts[1]) else counts[2] if counts[1] == 1 else heads
    try:
        batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    except RuntimeError:
        raise refused("the batch axes do not broadcast") from None

    def spread(x: Tensor, count: int) -> Tensor:
        if x.shape[-3] not in (1, count):
            x = x.repeat_interleave(count // x.shape[-3], dim=-3)
        return x.expand(*batch, count, -1, -1)

    return spread(query, heads), spread(key, key_heads), spread(value, key_heads)
