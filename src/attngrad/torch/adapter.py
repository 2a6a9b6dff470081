"""`attngrad.attention` on PyTorch tensors."""

from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attngrad import backends
from attngrad.arguments import Framework, Options, flag, prepare, type_name
from attngrad.explicit import as_returned
from attngrad.passes import CONSTANT_SLOPES
from attngrad.problem import Forward, Problem
from attngrad.torch.dispatch import attention

_DEVICE_BACKENDS = {"cpu": "cpu", "cuda": "triton", "meta": "cpu"}  # on "meta" nothing runs
# Those that are installed.
FUSED_BACKENDS = {kind: name for kind, name in _DEVICE_BACKENDS.items() if name != "triton" or find_spec("triton")}


def attend(q: Tensor, k: Tensor, v: Tensor, return_lse: bool, backend: str | None, options: Options) -> Any:
    name, problem = checked(q, k, v, backend, options)
    with_lse = flag("return_lse", return_lse)
    if torch.compiler.is_dynamo_compiling():
        from attngrad.torch.compiled import attention_in_graph

        forward_mode = torch.autograd.forward_ad._current_level >= 0  # the graph's later stages cannot see this
        out, lse = attention_in_graph(name, with_lse, forward_mode, tuple(problem.settings), *problem[1:])
    else:
        out, lse = attention(name, with_lse, problem)
    return as_returned(Forward(out, None, None, lse), q.ndim == 2)


def checked(q: Tensor, k: Tensor, v: Tensor, backend: str | None, options: Options) -> tuple[str, Problem]:
    """The name of the back end that serves a call, and the call after autocast and every check."""
    device = q.device
    kind = "cpu" if q.is_cpu else device.type  # which is slow to read
    if kind not in _DEVICE_BACKENDS:
        raise ValueError(f"q is on {device}; attngrad serves cpu and cuda tensors")
    if kind != "meta" and torch.is_autocast_enabled(kind):
        q, k, v = autocast(q), autocast(k), autocast(v)
    problem = prepare(TORCH, q, k, v, **options)
    _check_tensors(problem, device)
    return _DEVICE_BACKENDS[kind] if backend is None else _check_backend(backend, device), problem


def unserved(q: Tensor, v: Tensor) -> str | None:
    """What no installed kernel serves about this call, which a drop-in then hands to PyTorch."""
    if ("cpu" if q.is_cpu else q.device.type) not in FUSED_BACKENDS:
        return "CUDA without triton (pip install triton)" if q.is_cuda else f"{q.device.type} devices"
    if not q.is_cuda:
        return None
    from attngrad import gpu

    return gpu.unserved(q, v)


def autocast(x: Any) -> Any:
    """What autocast does to the inputs of PyTorch's own attention."""
    if isinstance(x, Tensor) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _check_backend(name: str, device: torch.device) -> str:
    if backends.check_name(name) != "triton" and device.type == "cuda":
        raise ValueError(f"backend {name!r} takes CPU tensors, but q is on {device}")
    return name


def _check_tensors(problem: Problem, device: torch.device) -> None:
    for index, tensor in enumerate(problem[1:-1], 1):
        if tensor is None:
            continue
        if tensor.device != device:
            name = Problem._fields[index]
            raise ValueError(f"{name} is on {tensor.device} but q is on {device}; move them to one device")
        if tensor.layout is not torch.strided:
            raise TypeError(f"{Problem._fields[index]} has layout {tensor.layout}; expected a dense tensor")
    if problem.alibi is not None and problem.alibi.requires_grad and torch.is_grad_enabled():
        raise ValueError(CONSTANT_SLOPES)


def _adopt(name: str, value: Any, q: Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, (list, tuple, np.ndarray)):
        return torch.as_tensor(np.array(value), device=q.device)
    raise TypeError(f"{name} is a {type_name(value)} but q is a PyTorch tensor; pass arrays of one kind")


def _make_seed(seed: Any, q: Tensor) -> Tensor:
    if seed is None:  # from the generator of q's device, which manual_seed sets and checkpointing restores
        return torch.randint(2**63 - 1, (), device=q.device)
    if isinstance(seed, Tensor):
        return seed.to(q.device, torch.int64, copy=True)
    return torch.full((), seed, dtype=torch.int64, device=q.device)  # unlike torch.tensor, it compiles for any seed


TORCH = Framework(Tensor, _adopt, _make_seed)
