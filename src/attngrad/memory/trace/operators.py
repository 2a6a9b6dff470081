"""The operators that the target device and the plan's attention would pick, in place of the CPU's.

They are registered with PyTorch's dispatcher while a trace runs, so they reach every caller, recomputation included.
Real tensors, such as another thread's, pass through unchanged.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from attngrad import attention
from attngrad.memory.plan import Plan
from attngrad.memory.trace.phantom import Phantom

aten = torch.ops.aten
_SDPA = aten.scaled_dot_product_attention.default
_HALF = (torch.bfloat16, torch.float16)
# Autocast runs these in float32 on a GPU, and leaves them alone on the CPU.
_WIDENED = (
    "exp expm1 log log10 log2 log1p reciprocal rsqrt pow.Tensor_Scalar pow.Tensor_Tensor softplus logsumexp "
    "layer_norm rms_norm group_norm softmax.int log_softmax.int cumsum cumprod sum sum.dim_IntList linalg_vector_norm"
)


@contextmanager
def operators_for(plan: Plan) -> Iterator[None]:
    attend = {"fused": _our_attention, "plain": _plain_attention, "sdpa": _cuda_attention}[plan.attention]
    composites: dict[OpOverload, Callable[..., Any]] = {aten.lstm.input: _lstm_by_cells}
    if plan.target == "cuda":
        composites |= {aten.dropout.default: _cuda_dropout, aten.rms_norm.default: _cuda_rms_norm}
    if plan.target == "cuda" or plan.attention != "sdpa":
        composites[_SDPA] = attend
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for operator, function in composites.items():
                library.impl(operator, partial(_if_traced, function, operator), "AutogradCPU")
            for name in _WIDENED.split() if plan.target == "cuda" and plan.precision == "autocast" else ():
                packet, _, overload = name.partition(".")
                operator = getattr(getattr(aten, packet), overload or "default")
                library.impl(operator, partial(_in_float32, operator), "AutocastCPU")
        yield


def cuda_workspace(operator: OpOverload, args: Any) -> int:
    """Fused backward kernels sum dQ in float32, and FlashAttention's gives each query head its own dK and dV."""
    if operator is aten._scaled_dot_product_flash_attention_backward.default:
        _, query, key, *_ = args
        ungrouped = 2 * key.nbytes * query.shape[1] // key.shape[1] if query.shape[1] != key.shape[1] else 0
        return 4 * query.numel() + ungrouped
    if operator is aten._scaled_dot_product_efficient_attention_backward.default:
        return 4 * args[1].numel()
    return 0


def _if_traced(function: Callable[..., Any], operator: OpOverload, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    return (function if isinstance(first, Phantom) else operator.decompose)(first, *args, **kwargs)


def _in_float32(operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU)):
        return operator(*(x.float() if isinstance(x, Phantom) and x.dtype in _HALF else x for x in args), **kwargs)


def _lstm_by_cells(*args: Any) -> Any:
    """oneDNN's kernel keeps its gates in a workspace, whose size a trace would take as 0."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return aten.lstm.input._op_dk(DispatchKey.CompositeImplicitAutograd, *args)
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def _cuda_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """It keeps a mask of one byte an element, where the CPU's keeps one of the input's dtype."""
    return aten.native_dropout(x, p, train)[0] if train and 0 < p < 1 else aten.dropout.default.decompose(x, p, train)


def _cuda_rms_norm(x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    if weight is not None and weight.dtype != x.dtype:
        return aten.rms_norm.default.decompose(x, shape, weight, eps)
    return torch.layer_norm(x, shape, weight)  # the fused kernel keeps what this one does, but for the mean


def _cuda_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, dropout: float = 0.0, causal: bool = False, **options: Any
) -> Tensor:
    """FlashAttention where it applies, then the memory-efficient kernel, then the plain formula."""
    size, scale = q.shape[-1], options.get("scale")
    if not (q.ndim == k.ndim == v.ndim == 4 and q.shape[0] == k.shape[0] and {x.stride(-1) for x in (q, k, v)} == {1}):
        return _plain_attention(q, k, v, mask, dropout, causal, **options)
    aligned = not causal or q.shape[2] == k.shape[2]
    if q.dtype in _HALF and mask is None and size == v.shape[-1] <= 256 and aligned:
        padded = (_padded(x, 8) for x in (q, k, v))
        return aten._scaled_dot_product_flash_attention(*padded, dropout, causal, scale=scale)[0][..., :size]
    alignment = 8 if q.dtype in _HALF else 4
    if q.dtype != torch.float64 and q.shape[1] == k.shape[1] and size % alignment == v.shape[-1] % alignment == 0:
        if mask is not None:
            mask = _padded(_additive(mask, q.dtype), 8)[..., : k.shape[2]].expand(*q.shape[:3], k.shape[2])
        return aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, dropout, causal, scale=scale)[0]
    return _plain_attention(q, k, v, mask, dropout, causal, **options)


def _plain_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, dropout: float = 0.0, causal: bool = False, **options: Any
) -> Tensor:
    mask = None if mask is None else _additive(mask, q.dtype)
    return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout, causal, **options)[0]


def _our_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any = None, dropout: float = 0.0, causal: bool = False, **options: Any
) -> Tensor:
    table: Any = {}
    if mask is not None:
        table["mask" if mask.dtype == torch.bool else "bias"] = mask[(None,) * (q.ndim - mask.ndim)]
    return attention(q, k, v, scale=options.get("scale"), causal=causal, q_offset=0, dropout=dropout, **table)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(mask, torch.zeros((), dtype=dtype), -math.inf) if mask.dtype == torch.bool else mask


def _padded(x: Tensor, multiple: int) -> Tensor:
    return torch.nn.functional.pad(x, (0, -x.shape[-1] % multiple)) if x.shape[-1] % multiple else x
