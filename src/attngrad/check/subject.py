"""A user's function at one point, which sees only copies of the user's arrays."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attngrad.arguments import FLOAT_DTYPES, dtype_name, type_name
from attngrad.check.libraries import Jax, duplicate, fetch, library_of, named_gradients, overlaps_itself
from attngrad.problem import Array


def epsilon(*dtypes: np.dtype) -> float:
    """That of the coarsest float dtype."""
    return max(float(ml_dtypes.finfo(dtype if dtype.name in FLOAT_DTYPES else np.float64).eps) for dtype in dtypes)


def is_ordinary(x: NDArray) -> NDArray[np.bool_]:
    """False for NaN, infinity and the huge negative number that stands for -inf in a mask."""
    finite = np.isfinite(x)
    lowest = x.min(where=finite, initial=0)
    return finite & (x != lowest) if lowest < -0.99e9 else finite


class Subject:
    """Used as a context, it puts back whatever the function wrote into the user's own arrays by another route."""

    def __init__(self, forward: Callable[..., Any], inputs: Mapping[str, Any], backward: Callable[..., Any] | None):
        if not isinstance(inputs, Mapping):
            raise TypeError(f"inputs is a {type_name(inputs)}; expected a dict from argument names to arrays")
        for role, function in ("forward", forward), ("backward", backward or forward):
            if not callable(function):
                raise TypeError(f"{role} is a {type_name(function)}; expected a function")
        self.forward, self.backward, self.inputs = forward, backward, dict(inputs)
        self.calls: Counter[str] = Counter()  # shared with the subjects that `at` makes
        self.libraries, self.arrays = {}, {}
        for name, value in inputs.items():
            library = library_of(value)
            if library is not None and dtype_name(value).startswith(("complex", "float8", "float128")):
                raise TypeError(f"{name} has dtype {dtype_name(value)}; expected one of {', '.join(FLOAT_DTYPES)}")
            if library is not None and (dtype_name(value) in FLOAT_DTYPES or not isinstance(library, Jax)):
                array = fetch(value)
                self.libraries[name] = library
                self.arrays[name] = array.copy() if overlaps_itself(array) else duplicate(array)
        self.floats = [name for name, array in self.arrays.items() if array.dtype.name in FLOAT_DTYPES]
        if not self.floats:
            found = ", ".join(f"{name}: {getattr(value, 'dtype', type_name(value))}" for name, value in inputs.items())
            raise ValueError(f"inputs has no floating-point array to check ({found or 'it is empty'})")
        self.names = [name for name in self.floats if getattr(inputs[name], "requires_grad", False)] or self.floats
        self.library = self.libraries[self.names[0]]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name, snapshot in self.arrays.items():
            self.libraries[name].restore(self.inputs[name], snapshot)

    def at(self, name: str, values: NDArray) -> Self:
        """The same function, with one input moved."""
        moved = copy.copy(self)
        moved.arrays = self.arrays | {name: duplicate(self.arrays[name], values)}
        return moved

    def outputs(self, **changed: NDArray) -> list[NDArray]:
        arguments = self._arguments(changed)
        if self.backward is None and any(hasattr(value, "requires_grad") for value in arguments.values()):
            results = self.library.run(self._call, arguments, self.names)[0]  # PyTorch may pick its path by this
        else:
            results = self._call(**arguments)
        return [fetch(result, "forward's result").copy() for result in results]

    def gradients(self, douts: Sequence[NDArray]) -> dict[str, NDArray | None]:
        upstream = [self.library.send(dout.copy()) for dout in douts]
        if self.backward is None:
            found = self.library.run(self._call, self._arguments({}), self.names)[1](upstream)
        else:
            self.calls["forward"] += 1
            result = self.forward(**self._arguments({}))  # a layer may keep what its backward pass needs
            dout = tuple(upstream) if isinstance(result, tuple | list) else upstream[0]
            found = named_gradients(self.backward(dout, **self._arguments({})), self.floats)
            if unknown := [key for key, value in found.items() if key not in self.inputs and value is not None]:
                raise ValueError(f"backward returned {unknown}, but the inputs are {list(self.inputs)}")
        return {
            name: None if found.get(name) is None else fetch(found[name], f"the gradient of {name}").copy()
            for name in self.names
        }

    def _arguments(self, changed: Mapping[str, NDArray]) -> dict[str, Any]:
        copies = {name: duplicate(array, changed.get(name)) for name, array in self.arrays.items()}
        return self.inputs | {name: self.libraries[name].send(array) for name, array in copies.items()}

    def _call(self, /, **arguments: Any) -> Sequence[Array]:
        self.calls["forward"] += 1
        result = self.forward(**arguments)
        return result if isinstance(result, tuple | list) else [result]


def flatten(arrays: Sequence[NDArray]) -> NDArray:
    return np.concatenate([array.astype(np.float64, copy=False).ravel() for array in arrays])
