"""The form that every layer has: parameters, a forward pass that keeps what it must, and a backward pass."""

import numbers
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from attngrad.arguments import FLOAT_DTYPES, refuse_masked

Grads: TypeAlias = dict[str, NDArray]
Seed: TypeAlias = int | np.random.Generator | None

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_FLOATS = frozenset(map(np.dtype, FLOAT_DTYPES))


class Parameters(Mapping[str, NDArray]):
    """A layer's arrays by name. Assigning to a name copies into its array, which layers and optimisers share."""

    def __init__(self, arrays: Mapping[str, NDArray]) -> None:
        self._arrays = dict(arrays)

    def __getitem__(self, name: str) -> NDArray:
        return self._arrays[name]

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        if np.shape(value) != self[name].shape:
            raise ValueError(f"{name} has shape {self[name].shape}; got a value of shape {np.shape(value)}")
        self[name][...] = value

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"Parameters({', '.join(f'{name}: {array.shape}' for name, array in self.items())})"

    def update(self, values: Mapping[str, ArrayLike]) -> None:
        for name, value in values.items():
            self[name] = value


class Layer:
    """`out = forward(x)`, then `dx, grads = backward(dout)`, where `grads` has the names of `params`.

    `forward` keeps arrays without copying them, x among them: leave those unchanged until `backward` has run.
    """

    def __init__(self, params: Mapping[str, NDArray] | None = None, **children: "Layer") -> None:
        """A child's parameters join the layer's own, under the child's name."""
        self.children = children
        inherited = named({name: child.params for name, child in children.items()})
        self._params: Parameters = Parameters({**(params or {}), **inherited})
        self.training = True
        self._cache: dict[str, Any] | None = None

    @property
    def params(self) -> Parameters:
        return self._params

    @params.setter
    def params(self, values: Mapping[str, ArrayLike]) -> None:
        self._params.update(values)

    def kept(self) -> dict[str, NDArray]:
        """The arrays that are held for the backward pass, by name. One that two layers share is listed once."""
        own = {name: value for name, value in (self._cache or {}).items() if isinstance(value, np.ndarray)}
        arrays = own | named({name: child.kept() for name, child in self.children.items()})
        first_names = {(array.ctypes.data, array.nbytes): name for name, array in reversed(arrays.items())}
        return {name: array for name, array in arrays.items() if first_names[array.ctypes.data, array.nbytes] == name}

    def kept_bytes(self) -> dict[str, int]:
        return {name: array.nbytes for name, array in self.kept().items()}

    def release(self) -> None:
        """Let go of all that `forward` kept."""
        self._cache = None
        for child in self.children.values():
            child.release()

    def evaluating(self) -> AbstractContextManager[None]:
        """Within this `with` block, `forward` applies no dropout and keeps nothing."""
        return self._mode(training=False)

    @contextmanager
    def _mode(self, *, training: bool) -> Iterator[None]:
        modes = [(layer, layer.training) for layer in self._family()]
        for layer, _ in modes:
            layer.training = training
        try:
            yield
        finally:
            for layer, mode in modes:
                layer.training = mode

    def _family(self) -> Iterator["Layer"]:
        yield self
        for child in self.children.values():
            yield from child._family()

    def _keep(self, **cache: Any) -> None:
        self._cache = cache if self.training else None

    def _recall(self, *names: str) -> list[Any]:
        if self._cache is None:
            raise RuntimeError(
                f"{type(self).__name__}.backward has no forward pass to undo: call forward first, outside evaluating()"
            )
        return [self._cache[name] for name in names]


def named(groups: Mapping[str, Mapping[str, NDArray]]) -> dict[str, NDArray]:
    """{"norm": {"gain": g}} becomes {"norm.gain": g}."""
    return {f"{group}.{name}": array for group, arrays in groups.items() for name, array in arrays.items()}


def normal(seed: Seed, shape: tuple[int, ...], std: float, dtype: DTypeLike) -> NDArray:
    """Initial weights. One seed gives the same numbers, but for rounding, in every dtype."""
    check_range("std", std)
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * std).astype(dtype, copy=False)


def dropout_seeds(seed: int | None, count: int) -> list[int]:
    """Unrelated seeds for a layer's parts. With none given, NumPy's global generator draws one, as for attention."""
    if seed is None:
        seed = int(np.random.randint(2**63, dtype=np.int64))
    check_count("seed", seed, lowest=0)
    return [(int(seed) * 0x9E3779B97F4A7C15 + part + 1) % (2**61 - 1) for part in range(count)]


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
