"""Picks a back end by name."""

import functools
import importlib
from typing import Any, Protocol

from attngrad.extras import require
from attngrad.problem import Array, Forward, Gradients, Problem, Tangents

_MODULES = {"reference": "attngrad.reference.backend", "cpu": "attngrad.cpu", "triton": "attngrad.gpu"}
_HIGHER_MODULES = {
    "reference": "attngrad.reference.higher_backend",
    "cpu": "attngrad.cpu.higher",
    "triton": "attngrad.blockwise.passes",
}


class Backend(Protocol):
    """The passes of attention. They fill arrays that the caller made, and skip the optional ones that are None.

    "reference" and "cpu" take NumPy arrays, and "triton" PyTorch tensors. Arrays may have any strides, and results
    any float dtype.
    """

    def forward(self, problem: Problem, results: Forward) -> None: ...

    def backward(
        self, problem: Problem, wide_out: Array, statistics: Array, dout: Array, dlse: Array | None, grads: Gradients
    ) -> None:
        """`wide_out` is the forward pass's `wide_out`, or its `out` where that is wide already."""


class HigherBackend(Protocol):
    """The passes behind forward mode and second derivatives, on the same terms. First-order users never load them."""

    def tangent(
        self, problem: Problem, wide_out: Array, statistics: Array, tangents: Tangents, tout: Array, tlse: Array
    ) -> None:
        """Fills `tout` and `tlse` with the rates at which out and lse change along `tangents`."""

    def curvature(
        self,
        problem: Problem,
        wide_out: Array,
        statistics: Array,
        dout: Array,
        dlse: Array | None,
        tangents: Tangents,
        tout: Array,
        tlse: Array,
        tgrads: Gradients,
    ) -> None:
        """Fills `tgrads` with the rates at which the gradients change. `tout` and `tlse` are `tangent`'s, wide."""


def check_name(name: Any) -> str:
    if not isinstance(name, str) or name not in _MODULES:
        raise ValueError(f"backend is {name!r}; expected None or one of {', '.join(map(repr, _MODULES))}")
    return name


def host_name(name: Any) -> str:
    """The back end for arrays that are not PyTorch's."""
    if name == "triton":
        raise ValueError("backend 'triton' takes PyTorch tensors; other arrays can use 'cpu' or 'reference'")
    return "cpu" if name is None else check_name(name)


@functools.cache
def load(name: str) -> Backend:
    if name == "triton":
        require("triton", "attention on a GPU")
    return importlib.import_module(_MODULES[name])


@functools.cache
def load_higher(name: str) -> HigherBackend:
    return importlib.import_module(_HIGHER_MODULES[name])
