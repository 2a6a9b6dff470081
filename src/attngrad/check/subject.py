"""A user's function at one point, which sees only copies of the user's arrays."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from attngrad.arguments import FLOAT_DTYPES, dtype_name, type_name
from attngrad.check.libraries import Jax, NumPy, Torch, duplicate, fetch, library_of, named_gradients, overlaps_itself
from attngrad.check.nested import leaves, replaced
from attngrad.problem import Array

RESULT = "result"  # where the paths of outputs start


def is_ordinary(x: NDArray) -> NDArray[np.bool_]:
    """False for NaN, infinity and the huge negative number that stands for -inf in a mask."""
    finite = np.isfinite(x)
    lowest = x.min(where=finite, initial=0)
    return finite & (x != lowest) if lowest < -0.99e9 else finite


def _kind(value: Any) -> str:
    return "float64" if isinstance(value, float) else dtype_name(value) if library_of(value) else type_name(value)


class Subject:
    """Arrays go by their paths in the inputs, and one array of the result is in view at a time.

    Used as a context, it puts back whatever the function wrote into the user's own arrays by another route.
    """

    def __init__(self, forward: Callable[..., Any], inputs: Mapping[str, Any], backward: Callable[..., Any] | None):
        if not isinstance(inputs, Mapping):
            raise TypeError(f"inputs is a {type_name(inputs)}; expected a dict from argument names to arrays")
        for role, function in ("forward", forward), ("backward", backward or forward):
            if not callable(function):
                raise TypeError(f"{role} is a {type_name(function)}; expected a function")
        self.forward, self.backward, self.inputs = forward, backward, dict(inputs)
        self.leaves, self.path = leaves(self.inputs), RESULT
        self.calls: Counter[str] = Counter()  # shared with the subjects that `at` and `each_output` make
        self.libraries, self.arrays = {}, {}
        for name, value in self.leaves.items():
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
        self.names = [name for name in self.floats if getattr(self.leaves[name], "requires_grad", False)] or self.floats
        self.library = self.libraries[self.names[0]]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name, snapshot in self.arrays.items():
            self.libraries[name].restore(self.leaves[name], snapshot)

    def at(self, name: str, values: NDArray) -> Self:
        """The same function, with one input moved."""
        moved = copy.copy(self)
        moved.arrays = self.arrays | {name: duplicate(self.arrays[name], values)}
        return moved

    def each_output(self) -> list[Self]:
        """A subject for each floating-point array in the result. Judged together, a large one would hide the others."""
        result = leaves(self._call(self._copies({})), RESULT)
        kinds = dict.fromkeys(map(_kind, result.values()))
        paths = [path for path, x in result.items() if _kind(x) in FLOAT_DTYPES]
        if not paths or any(kind.startswith("complex") for kind in kinds):
            raise TypeError(f"forward returned {', '.join(kinds) or 'nothing'}; expected real floating-point arrays")
        subjects = [copy.copy(self) for _ in paths]
        for subject, path in zip(subjects, paths, strict=True):
            subject.path = path
        return subjects

    def output(self, changed: Mapping[str, NDArray] | None = None) -> NDArray:
        arrays = self._copies(changed or {})
        if self.backward is None and isinstance(self.library, Torch):  # it may pick its path by what needs a gradient
            out = self.library.run(self._output, arrays, self.names)[0]
        else:
            out = self._output(arrays)
        return fetch(out, f"forward's {self.path}").copy()

    def gradients(self, dout: NDArray) -> dict[str, NDArray | None]:
        upstream = self.library.send(dout.copy())
        if self.backward is None:
            found = self.library.run(self._output, self._copies({}), self.names)[1](upstream)
        else:
            found = self._call_backward(self.backward, upstream)
        return {
            name: None if found.get(name) is None else fetch(found[name], f"the gradient of {name}").copy()
            for name in self.names
        }

    def _call_backward(self, backward: Callable[..., Any], upstream: Array) -> dict[str, Any]:
        result = self._call(self._copies({}))  # a layer may keep what its backward pass needs
        douts = {
            path: (library_of(x) or NumPy()).send(np.zeros_like(fetch(x))) if _kind(x) in FLOAT_DTYPES else None
            for path, x in leaves(result, RESULT).items()
            if path != self.path
        }
        try:
            returned = backward(
                replaced(result, douts | {self.path: upstream}, RESULT), **replaced(self.inputs, self._copies({}))
            )
        except Exception as error:
            if douts:
                error.add_note(f"dout is a {type_name(result)}, like forward's result; if that has a cache, drop it")
            raise
        found = named_gradients(returned, self._order(len(returned) if isinstance(returned, tuple | list) else 1))
        if unknown := [key for key, value in found.items() if key not in self.inputs and value is not None]:
            raise ValueError(f"backward returned {unknown}, but the inputs are {list(self.inputs)}")
        return leaves(found, whole=self.arrays)

    def _order(self, count: int) -> list[str]:
        """The inputs that so many gradients without names belong to."""
        orders = [
            [name for name, value in self.inputs.items() if not leaves(value, name).keys().isdisjoint(paths)]
            for paths in (self.floats, self.arrays, self.leaves, self.names)
        ]
        return next((order for order in orders if len(order) == count), orders[0])

    def _copies(self, changed: Mapping[str, NDArray]) -> dict[str, Array]:
        return {name: self.libraries[name].send(duplicate(x, changed.get(name))) for name, x in self.arrays.items()}

    def _call(self, arrays: Mapping[str, Array]) -> Any:
        self.calls["forward"] += 1
        return self.forward(**replaced(self.inputs, arrays))

    def _output(self, arrays: Mapping[str, Array]) -> Array:
        return leaves(self._call(arrays), RESULT)[self.path]
