"""The checkers work in NumPy. This hands their arrays to NumPy, PyTorch or JAX code and brings the results back."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attngrad.arguments import type_name
from attngrad.extras import require
from attngrad.problem import Array

Function = Callable[[Mapping[str, Any]], Array]  # from arguments by name to one output
Pullback = Callable[[Array], dict[str, Array | None]]  # from the output's gradient to the arguments'


def duplicate(model: NDArray, values: NDArray | None = None, guarded: bool = False) -> NDArray:
    """A new array with the model's strides, so that code which ignores strides still shows it.

    A guarded one has NaN between its entries and after them: a read past its end spoils a result, not the process.
    """
    if model.flags.c_contiguous and not guarded:
        copy = np.empty(model.shape, model.dtype)
    else:
        reach = [stride * max(size - 1, 0) for stride, size in zip(model.strides, model.shape, strict=True)]
        span = sum(map(abs, reach)) + model.itemsize
        memory = np.full(span + model.nbytes + 2**16, 0xFF, np.uint8) if guarded else np.zeros(span, np.uint8)
        copy = np.ndarray(model.shape, model.dtype, memory, -sum(r for r in reach if r < 0), model.strides)
    copy[...] = model if values is None else values
    return copy


def overlaps_itself(array: NDArray) -> bool:
    """Whether two entries may share memory, as along a broadcast axis."""
    span = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < span:
            return True
        span += stride * (size - 1)
    return False


class NumPy:
    """Also the type of any library: the others override what they do differently."""

    def send(self, array: NDArray) -> Array:
        """The library's kind of array, which may take over this one's memory."""
        return array

    def restore(self, array: Array, snapshot: NDArray) -> None:
        if array.tobytes() != snapshot.tobytes():
            array[...] = snapshot

    def run(self, function: Function, arguments: Mapping[str, Any], names: Sequence[str]) -> tuple[Array, Pullback]:
        """The output, and a way to get the named arguments' gradients by automatic differentiation."""
        raise TypeError("NumPy has no automatic differentiation: pass the backward function, or PyTorch or JAX arrays")

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seeds the library's global generator for a while."""
        state = np.random.get_state()
        np.random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(state)


class Torch(NumPy):
    def __init__(self, device: Any) -> None:
        self.torch: Any = require("torch", "Checking a PyTorch function")
        try:
            self.device = self.torch.empty(0, device=device).device
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"device is {device!r}, which PyTorch cannot use here: {error}") from error

    def send(self, array: NDArray) -> Array:
        torch = self.torch
        if array.dtype == ml_dtypes.bfloat16:
            tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(array)
        if self.device.type == "cpu" or tensor.is_contiguous():
            return tensor.to(self.device)
        span = 1 + sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
        return tensor.as_strided((span,), (1,)).to(self.device).as_strided(tensor.shape, tensor.stride())

    def restore(self, array: Array, snapshot: NDArray) -> None:
        if fetch(array).tobytes() != snapshot.tobytes():
            array.detach().copy_(self.send(snapshot))

    def run(self, function: Function, arguments: Mapping[str, Any], names: Sequence[str]) -> tuple[Array, Pullback]:
        with self.torch.enable_grad():
            leaves = [arguments[name].clone().requires_grad_() for name in names]
            # A function may write into its arguments, which leaves forbid. Copying back keeps the strides.
            tracked = {name: arguments[name].detach().copy_(leaf) for name, leaf in zip(names, leaves, strict=True)}
            out = function({**arguments, **tracked})

        def pullback(dout: Array) -> dict[str, Array | None]:
            if not out.requires_grad:
                return dict.fromkeys(names)
            return dict(zip(names, self.torch.autograd.grad(out, leaves, dout, allow_unused=True), strict=True))

        return out, pullback

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        on_host = self.device.type == "cpu"
        with self.torch.random.fork_rng([] if on_host else [self.device], device_type=self.device.type):
            (self.torch.default_generator if on_host else self.torch).manual_seed(seed)
            yield


class Jax(NumPy):
    def __init__(self) -> None:
        self.jax: Any = require("jax", "Checking a JAX function")

    def send(self, array: NDArray) -> Array:
        if array.dtype == np.float64 and not self.jax.config.jax_enable_x64:
            raise ValueError("JAX would round float64 to float32; set jax_enable_x64")
        return self.jax.numpy.asarray(array)

    def restore(self, array: Array, snapshot: NDArray) -> None:
        """JAX's arrays cannot change."""

    def run(self, function: Function, arguments: Mapping[str, Any], names: Sequence[str]) -> tuple[Array, Pullback]:
        def pullback(dout: Array) -> dict[str, Array | None]:
            tracked = {name: arguments[name] for name in names}
            return self.jax.vjp(lambda tracked: function({**arguments, **tracked}), tracked)[1](dout)[0]

        return function(arguments), pullback


def library_of(value: Any) -> NumPy | None:
    """None for anything that is not an array."""
    if isinstance(value, np.ndarray | np.generic):
        return NumPy()
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        return Torch(value.device)
    if "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array):
        return Jax()
    return None


def fetch(value: Any, name: str = "the result") -> NDArray:
    """An array of any library, or a number, as a NumPy array. It may share the value's memory."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        tensor = value.detach().to_dense().cpu().resolve_neg()
        if tensor.dtype is torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy()
    if not isinstance(value, float | int | list) and not hasattr(value, "__array__"):
        raise TypeError(f"{name} is a {type_name(value)}; expected an array")
    return np.asarray(value)


def named_gradients(result: Any, names: Sequence[str]) -> dict[str, Any]:
    """What a user's backward returned: gradients by name ("q" or "dq"), or in the order of `names`."""
    if hasattr(result, "_asdict"):
        result = result._asdict()
    if not isinstance(result, Mapping):
        result = result if isinstance(result, tuple | list) else [result]
        if len(result) < len(names):
            raise ValueError(f"backward returned {len(result)} of the gradients of {', '.join(names)}")
        return dict(zip(names, result, strict=False))
    prefixed = {f"d{name}": name for name in names if f"d{name}" not in names}
    return {prefixed.get(key) or key: gradient for key, gradient in result.items()}
