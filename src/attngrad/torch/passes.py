"""Runs a back end's passes on tensors. Nothing here is differentiable."""

from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from attngrad import backends
from attngrad.layout import strides_like
from attngrad.problem import Forward, Gradients, Problem


def empty_like(model: Tensor, last: int) -> Tensor:
    """A new tensor in the model's stride order and, but for the last axis, its shape."""
    shape = (*model.shape[:-1], last)
    if model.is_contiguous():
        return model.new_empty(shape)
    return model.new_empty_strided(shape, strides_like(shape, model.stride()))


def empty_forward(problem: Problem, for_backward: bool, with_lse: bool) -> Forward:
    q, size = problem.q, problem.v.shape[-1]
    rows, wide = q.shape[:-1], torch.promote_types(q.dtype, torch.float32)
    return Forward(
        empty_like(q, size),
        q.new_empty((*rows, size), dtype=wide) if for_backward and q.dtype != wide else None,
        q.new_empty((*rows, 2), dtype=wide),
        q.new_empty(rows, dtype=wide) if with_lse else None,
    )


def empty_gradients(problem: Problem, with_bias: bool) -> Gradients:
    q, k, v, bias, sinks = problem[1:6]
    return Gradients(
        empty_like(q, q.shape[-1]),
        empty_like(k, k.shape[-1]),
        empty_like(v, v.shape[-1]),
        bias.new_empty(bias.shape) if with_bias and bias is not None else None,
        None if sinks is None else sinks.new_empty(sinks.shape),
    )


def forward(backend: str, problem: Problem, for_backward: bool, with_lse: bool) -> Forward:
    results = empty_forward(problem, for_backward, with_lse)
    backends.load(backend).forward(shared_problem(backend, problem), Forward(*shared(backend, results)))
    return results


def backward(
    backend: str,
    problem: Problem,
    with_bias: bool,
    wide_out: Tensor,
    statistics: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
) -> Gradients:
    grads = empty_gradients(problem, with_bias)
    wide_out, statistics, dout, dlse = shared(backend, (wide_out, statistics, dout, dlse))
    backends.load(backend).backward(
        shared_problem(backend, problem), wide_out, statistics, dout, dlse, Gradients(*shared(backend, grads))
    )
    return grads


def shared_problem(backend: str, problem: Problem) -> Problem:
    return Problem(problem.settings, *shared(backend, problem[1:]))


def shared(backend: str, tensors: Iterable[Tensor | None]) -> list[Any]:
    """The same memory, as the kind of array that the back end takes."""
    if backend == "triton":
        return list(tensors)
    return [None if tensor is None else as_numpy(tensor) for tensor in tensors]


def as_numpy(tensor: Tensor) -> np.ndarray:
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().resolve_neg().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)
