"""Runs a back end's passes on tensors that hold data. Nothing here is differentiable."""

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from attngrad.layout import Allocator, strides_like
from attngrad.passes import Arrays, Call, Pass, split


def run(step: Pass, call: Call, tensors: Arrays) -> Arrays:
    results = step.empty(call, split(call, tensors)[0], ALLOCATOR)
    backend = call.backend
    step.fill(backend, *split(call, shared(backend, tensors)), shared(backend, results))
    return results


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
    *rows, size = model.shape
    if model.is_contiguous():
        return torch.empty_like(model) if size == last else model.new_empty(*rows, last)
    return model.new_empty_strided((*rows, last), strides_like((*rows, last), model.stride()))


def _empty_wide(model: Tensor, shape: tuple[int, ...]) -> Tensor:
    return model.new_empty(*shape) if model.dtype.itemsize > 2 else model.new_empty(*shape, dtype=torch.float32)


ALLOCATOR = Allocator(empty_like, lambda model: model.new_empty(model.shape), _empty_wide)
