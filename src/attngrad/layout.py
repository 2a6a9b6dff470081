"""The dtypes and memory order of results."""

from collections.abc import Sequence

import numpy as np

from attngrad.problem import Array, Forward, Gradients, Problem

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def wide_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype that sums are kept in."""
    return _FLOAT64 if dtype.itemsize == 8 else _FLOAT32


def strides_like(shape: Sequence[int], model_strides: Sequence[int]) -> list[int]:
    """Dense strides, in elements, that order the axes as the model's do. A broadcast axis keeps its place."""
    axes = range(len(shape))
    movable = [axis for axis in axes if model_strides[axis] != 0]
    by_stride = iter(sorted(movable, key=lambda axis: -abs(model_strides[axis])))
    order = [next(by_stride) if axis in movable else axis for axis in axes]
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return strides


def empty_like(model: Array, last: int, dtype: np.dtype) -> Array:
    """A new NumPy array in the model's stride order and, but for the last axis, its shape."""
    shape = (*model.shape[:-1], last)
    if model.flags.c_contiguous:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, strides=[step * dtype.itemsize for step in strides_like(shape, model.strides)])


def empty_forward(problem: Problem, *, for_backward: bool, with_lse: bool) -> Forward:
    q, size = problem.q, problem.v.shape[-1]
    rows, wide = q.shape[:-1], wide_dtype(q.dtype)
    return Forward(
        empty_like(q, size, q.dtype),
        np.empty((*rows, size), wide) if for_backward and q.itemsize == 2 else None,
        np.empty((*rows, 2), wide),
        np.empty(rows, wide) if with_lse else None,
    )


def empty_gradients(problem: Problem, *, with_bias: bool) -> Gradients:
    q, k, v, bias, sinks = problem[1:6]
    return Gradients(
        empty_like(q, q.shape[-1], q.dtype),
        empty_like(k, k.shape[-1], k.dtype),
        empty_like(v, v.shape[-1], v.dtype),
        np.empty(bias.shape, bias.dtype) if with_bias and bias is not None else None,
        None if sinks is None else np.empty(sinks.shape, sinks.dtype),
    )
