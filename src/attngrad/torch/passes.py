"""Runs a back end's passes on tensors that hold data. Nothing here is differentiable."""

from typing import Any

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
    """Not `Tensor.numpy`, after which a storage can never be resized, as FSDP does to free its parameters."""
    if tensor.is_neg() or tensor._is_zerotensor():  # their memory does not hold their values
        tensor = tensor.clone()
    if tensor.dtype is torch.bfloat16:
        return np.from_dlpack(_Exported(tensor.detach().view(torch.int16))).view(ml_dtypes.bfloat16)
    return np.from_dlpack(_Exported(tensor))


class _Exported:
    """A tensor for `np.from_dlpack`. Its own `__dlpack__` is slow, and refuses tensors that require a gradient."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, /, **options: Any) -> Any:
        return torch._C._to_dlpack_versioned(self.tensor)


def empty_like(model: Tensor, last: int) -> Tensor:
    """A new tensor in the model's stride order and, but for the last axis, its shape."""
    *rows, size = model.shape
    if model.is_contiguous():
        return torch.empty_like(model) if size == last else model.new_empty(*rows, last)
    return model.new_empty_strided((*rows, last), strides_like((*rows, last), model.stride()))


def _empty_wide(model: Tensor, shape: tuple[int, ...]) -> Tensor:
    return model.new_empty(*shape) if model.dtype.itemsize > 2 else model.new_empty(*shape, dtype=torch.float32)


ALLOCATOR = Allocator(empty_like, lambda model: model.new_empty(model.shape), _empty_wide)
