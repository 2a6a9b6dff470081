"""Runs a back end's passes on tensors that hold data. Nothing here is differentiable."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from attngrad.layout import Allocator, strides_like
from attngrad.passes import BACKWARD, FORWARD, Arrays, Call, Pass, split
from attngrad.problem import Forward, Gradients, Problem


def run(step: Pass, call: Call, tensors: Arrays) -> Arrays:
    results = step.empty(call, split(call, tensors)[0], ALLOCATOR)
    backend = call.backend
    step.fill(backend, *split(call, shared(backend, tensors)), shared(backend, results))
    return results


def forward(backend: str, problem: Problem, for_backward: bool, with_lse: bool) -> Forward:
    return Forward(*run(FORWARD, Call(backend, problem.settings, for_backward, with_lse), problem[1:]))


def backward(backend: str, problem: Problem, with_bias: bool, *inputs: Tensor | None) -> Gradients:
    """`inputs` are wide_out, statistics, dout and dlse."""
    return Gradients(*run(BACKWARD, Call(backend, problem.settings, True, True, with_bias), problem[1:] + inputs))


def shared(backend: str, tensors: Arrays) -> Arrays:
    """The same memory, as the kind of array that the back end takes."""
    if backend == "triton":
        return tensors
    return [None if tensor is None else as_numpy(tensor) for tensor in tensors]


def as_numpy(tensor: Tensor) -> np.ndarray:
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def empty_like(model: Tensor, last: int) -> Tensor:
    """A new tensor in the model's stride order and, but for the last axis, its shape."""
    shape = (*model.shape[:-1], last)
    if model.is_contiguous():
        return model.new_empty(shape)
    return model.new_empty_strided(shape, strides_like(shape, model.stride()))


def _empty_wide(model: Tensor, shape: Any) -> Tensor:
    return model.new_empty(shape) if model.dtype.itemsize > 2 else model.new_empty(shape, dtype=torch.float32)


ALLOCATOR = Allocator(empty_like, lambda model: model.new_empty(model.shape), _empty_wide)
