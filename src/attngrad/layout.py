"""The shapes, dtypes and memory order of results."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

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
    if last == model.shape[-1] and 0 not in model.strides:
        return np.empty_like(model, dtype, subok=False)  # the same as below, and quicker
    return np.ndarray(shape, dtype, strides=[step * dtype.itemsize for step in strides_like(shape, model.strides)])


def sum_to_shape(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Undoes broadcasting: a value that was used in many places collects the gradient of each."""
    rank = max(gradient.ndim, len(shape))
    gradient = gradient.reshape((1,) * (rank - gradient.ndim) + gradient.shape)
    repeated = tuple(axis for axis, size in enumerate((1,) * (rank - len(shape)) + shape) if size == 1)
    return gradient.sum(axis=repeated, keepdims=True).reshape(shape)


class Allocator(NamedTuple):
    """How one array library makes results."""

    like: Callable[[Array, int], Array]  # (model, last): the model's dtype, stride order and all axes but the last
    dense: Callable[[Array], Array]  # (model): its shape and dtype, in row-major order
    wide: Callable[[Array, tuple[int, ...]], Array]  # (model, shape): the model's wide dtype, in row-major order


NUMPY_ALLOCATOR = Allocator(
    lambda model, last: empty_like(model, last, model.dtype),
    lambda model: np.empty(model.shape, model.dtype),
    lambda model, shape: np.empty(shape, wide_dtype(model.dtype)),
)


def empty_forward(problem: Problem, for_backward: bool, with_lse: bool, new: Allocator = NUMPY_ALLOCATOR) -> Forward:
    q, size = problem.q, problem.v.shape[-1]
    rows = tuple(q.shape)[:-1]
    return Forward(
        new.like(q, size),
        new.wide(q, (*rows, size)) if for_backward and q.dtype.itemsize == 2 else None,
        new.wide(q, (*rows, 2)),
        new.wide(q, rows) if with_lse else None,
    )


def empty_gradients(problem: Problem, with_bias: bool, new: Allocator = NUMPY_ALLOCATOR) -> Gradients:
    q, k, v, bias, sinks = problem[1:6]
    key_size = k.shape[-1]
    return Gradients(
        new.like(q, key_size),
        new.like(k, key_size),
        new.like(v, v.shape[-1]),
        new.dense(bias) if with_bias and bias is not None else None,
        None if sinks is None else new.dense(sinks),
    )
