"""Checks of the layers' arguments. The kernels in ops/ trust whatever passes these."""

import numbers
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")
import numpy as np
from numpy.typing import ArrayLike, NDArray

from attngrad.arguments import FLOAT_DTYPES, refuse_masked

_FLOATS = frozenset(map(np.dtype, FLOAT_DTYPES))


def check_dtype(dtype: Any) -> np.dtype:
    if dtype is None or np.dtype(dtype) not in _FLOATS:
        raise TypeError(f"dtype is {dtype}; expected one of {', '.join(FLOAT_DTYPES)}")
    return np.dtype(dtype)


def check_count(name: str, value: Any, lowest: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if value < lowest:
        raise ValueError(f"{name} is {value}; expected {lowest} or more")


def check_range(name: str, value: Any, below: float = np.inf) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < below:
        bound = "finite" if below == np.inf else f"under {below}"
        raise ValueError(f"{name} is {value!r}; expected a number that is 0 or more, and {bound}")


def as_floats(name: str, value: ArrayLike, dtype: np.dtype | None = None, width: int | None = None) -> NDArray:
    """A dense array of floats (..., width), in the layer's dtype if it has one."""
    refuse_masked(name, value)
    array = np.asarray(value)
    if array.dtype not in _FLOATS:
        raise TypeError(f"{name} has dtype {array.dtype}; expected one of {', '.join(FLOAT_DTYPES)}")
    if array.ndim == 0 or (width is not None and array.shape[-1] != width):
        raise ValueError(f"{name} has shape {array.shape}; expected (..., {width or 'width'})")
    return np.ascontiguousarray(array, dtype)


def as_gradient(dout: ArrayLike, shape: tuple[int, ...], dtype: np.dtype) -> NDArray:
    array = np.asarray(dout)
    if array.shape != shape:
        raise ValueError(f"dout has shape {array.shape}; expected that of the output, {shape}")
    return as_floats("dout", dout, dtype)


def as_ids(name: str, value: ArrayLike, count: int, also: int | None = None) -> NDArray:
    """A copy, in 64-bit integers that kernels may index with."""
    ids = np.asarray(value)
    if ids.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {ids.dtype}; expected integers")
    copy = ids.astype(np.int64, order="C")
    if (outside := copy.view(np.uint64) >= count).any():  # a negative number reads as a huge one
        for number in ids[outside].tolist():
            if number != also:
                raise ValueError(f"{name} holds {number}; expected integers from 0 to {count - 1}")
    return copy


def check_heads(width: int, heads: int, kv_heads: int) -> None:
    for name, count in ("width", width), ("heads", heads), ("kv_heads", kv_heads):
        check_count(name, count)
    if width % heads:
        raise ValueError(f"width {width} is not a multiple of heads, {heads}")
    if heads % kv_heads:
        raise ValueError(f"heads, {heads}, is not a multiple of kv_heads, {kv_heads}")
