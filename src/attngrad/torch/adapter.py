"""`attngrad.attention` on PyTorch tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from attngrad import backends
from attngrad.arguments import Framework, Options, flag, prepare, type_name
from attngrad.explicit import as_returned
from attngrad.problem import Forward, Problem
from attngrad.torch.function import Attention, Call

FUSED_BACKENDS = {"cpu": "cpu"}  # by device type


def attend(q: Tensor, k: Tensor, v: Tensor, return_lse: bool, backend: str | None, options: Options) -> Any:
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (autocast(x) for x in (q, k, v))
    problem = prepare(TORCH, q, k, v, **options)
    _check_tensors(problem)
    call = Call(_backend_for(q, backend), problem.settings, torch.is_grad_enabled(), flag("return_lse", return_lse))
    return as_returned(Forward(*Attention.apply(call, *problem[1:])), q.ndim == 2)


def autocast(x: Any) -> Any:
    """What autocast does to the inputs of PyTorch's own attention."""
    if isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _backend_for(q: Tensor, name: str | None) -> str:
    device = q.device.type
    if name is None:
        if device not in FUSED_BACKENDS:
            raise ValueError(f"q is on {q.device}; attngrad serves {' and '.join(FUSED_BACKENDS)} tensors")
        return FUSED_BACKENDS[device]
    if backends.check_name(name) != "triton" and device != "cpu":
        raise ValueError(f"backend {name!r} takes CPU tensors, but q is on {q.device}")
    return name


def _check_tensors(problem: Problem) -> None:
    device = problem.q.device
    for name, tensor in zip(Problem._fields[1:-1], problem[1:-1], strict=True):
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} but q is on {device}; move them to one device")
        if tensor is not None and tensor.layout is not torch.strided:
            raise TypeError(f"{name} has layout {tensor.layout}; expected a dense tensor")
    if problem.alibi is not None and problem.alibi.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi requires a gradient, but slopes are constants; detach them, or learn them as a bias")


def _adopt(name: str, value: Any, q: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, (list, tuple, np.ndarray)):
        return torch.tensor(np.array(value), device=q.device)
    raise TypeError(f"{name} is a {type_name(value)} but q is a PyTorch tensor; pass arrays of one kind")


def _make_seed(seed: Any, q: Tensor) -> Tensor:
    if seed is None:  # from the generator of q's device, which manual_seed sets and checkpointing restores
        return torch.randint(2**63 - 1, (), device=q.device)
    return torch.as_tensor(seed, device=q.device).to(torch.int64, copy=True)


TORCH = Framework(Tensor, _adopt, _make_seed)
