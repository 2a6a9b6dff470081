"""Calls that the Triton kernels cannot serve make a round trip to the CPU kernel."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attngrad import backends
from attngrad.problem import Forward, Gradients, Problem


def forward(reason: str, problem: Problem, results: Forward) -> None:
    if problem.q.is_cuda:
        warnings.warn(f"attngrad has no GPU kernel for {reason}; such calls run on the CPU, slowly", stacklevel=1)
    arrays = _empty(results)
    backends.load("cpu").forward(_problem(problem), Forward(*arrays))
    _send(results, arrays)


def backward(
    problem: Problem, wide_out: Tensor, statistics: Tensor, dout: Tensor, dlse: Tensor | None, grads: Gradients
) -> None:
    arrays = _empty(grads)
    wide_out, statistics, dout, dlse = map(_fetch, (wide_out, statistics, dout, dlse))
    backends.load("cpu").backward(_problem(problem), wide_out, statistics, dout, dlse, Gradients(*arrays))
    _send(grads, arrays)


def _problem(problem: Problem) -> Problem:
    return Problem(problem.settings, *map(_fetch, problem[1:]))


def _fetch(tensor: Tensor | None) -> Any:
    """Half precision comes as float32, which NumPy has and which holds it exactly."""
    if tensor is None:
        return None
    stored = tensor.detach()[(*(slice(None) if stride else slice(1) for stride in tensor.stride()), ...)].cpu()
    if stored.dtype in (torch.bfloat16, torch.float16):
        stored = stored.float()
    return stored.expand(tensor.shape).numpy(force=True)


def _empty(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [
        None if x is None else np.empty(x.shape, np.float64 if x.dtype is torch.float64 else np.float32)
        for x in tensors
    ]


def _send(tensors: Sequence[Tensor | None], arrays: list[Any]) -> None:
    for tensor, array in zip(tensors, arrays, strict=True):
        if tensor is not None:
            tensor.copy_(torch.from_numpy(array))
