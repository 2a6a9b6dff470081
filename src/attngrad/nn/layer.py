"""The form that every layer has: parameters, a forward pass that keeps what it must, and a backward pass."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Grads: TypeAlias = dict[str, NDArray]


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
        by_memory: dict[tuple[int, int], tuple[str, NDArray]] = {}
        for name, array in arrays.items():
            by_memory.setdefault((array.ctypes.data, array.nbytes), (name, array))
        return dict(by_memory.values())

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
