"""The four passes as functions from a flat list of arrays to another, which is the form that frameworks differentiate.

With x the differentiable inputs, w = (dout, dlse), J the Jacobian of (out, lse) and H the Hessian of w·(out, lse):

    forward    x           → out, lse
    backward   x, w        → Jᵀw
    tangent    x, u        → J u
    curvature  x, w, u, w' → H u + Jᵀw', J u

Backward and tangent are each other's transpose. Curvature is the tangent of backward, and its own transpose.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from attngrad import backends
from attngrad.layout import Allocator, empty_forward, empty_gradients
from attngrad.problem import Array, Forward, Gradients, Problem, Settings, Tangents

Arrays = Sequence[Array | None]

PROBLEM_ARRAYS = Problem._fields[1:]
DIFFERENTIABLE = len(Gradients._fields)  # the first arrays of a problem
BIAS, ALIBI = PROBLEM_ARRAYS.index("bias"), PROBLEM_ARRAYS.index("alibi")
_SAVED, _UPSTREAM = ("wide_out", "statistics"), ("dout", "dlse")
_TANGENTS = tuple(f"t{name}" for name in Tangents._fields)
_GRADIENTS = tuple(f"d{name}" for name in Gradients._fields)
# Every pass but the forward one begins with this many inputs: the problem's arrays and the two that were saved.
POINT = len(PROBLEM_ARRAYS) + len(_SAVED)
DIRECTION = POINT + len(_UPSTREAM)  # where the tangents begin among a curvature's inputs

CONSTANT_SLOPES = "alibi requires a gradient, but slopes are constants; detach them, or learn them as a bias"
NO_THIRD_ORDER = "attngrad has first and second derivatives of attention, but no third"
NO_FORWARD_OVER_FORWARD = (
    "attngrad has no forward-mode derivative of a forward-mode derivative of attention; "
    "make one of the two a reverse-mode one, as in jacfwd(jacrev(f))"
)


class Call(NamedTuple):
    """All of a call but its arrays."""

    backend: str
    settings: Settings
    for_backward: bool  # the forward pass keeps what the other passes need
    with_lse: bool
    with_bias: bool = False  # the gradients include that of the bias


class Pass(NamedTuple):
    name: str
    inputs: tuple[str, ...]  # those after the problem's arrays
    outputs: tuple[str, ...]
    empty: Callable[[Call, Problem, Allocator], Arrays]  # makes the outputs, with None for those not wanted
    fill: Callable[[str, Problem, Arrays, Arrays], None]  # (backend, problem, inputs, outputs)


def _empty_forward(call: Call, problem: Problem, new: Allocator) -> Arrays:
    return empty_forward(problem, call.for_backward, call.with_lse, new)


def _forward(backend: str, problem: Problem, inputs: Arrays, outputs: Arrays) -> None:
    backends.load(backend).forward(problem, Forward(*outputs))


def _empty_backward(call: Call, problem: Problem, new: Allocator) -> Arrays:
    return empty_gradients(problem, call.with_bias, new)


def _backward(backend: str, problem: Problem, inputs: Arrays, outputs: Arrays) -> None:
    wide_out, statistics, dout, dlse = inputs
    backends.load(backend).backward(problem, wide_out, statistics, dout, dlse, Gradients(*outputs))


def _empty_tangent(call: Call, problem: Problem, new: Allocator) -> Arrays:
    return new.like(problem.q, problem.v.shape[-1]), new.wide(problem.q, problem.q.shape[:-1])


def _tangent(backend: str, problem: Problem, inputs: Arrays, outputs: Arrays) -> None:
    wide_out, statistics, *tangents = inputs
    backends.load_higher(backend).tangent(problem, wide_out, statistics, Tangents(*tangents), *outputs)


def _empty_curvature(call: Call, problem: Problem, new: Allocator) -> Arrays:
    q, rows = problem.q, problem.q.shape[:-1]
    return *_empty_backward(call, problem, new), new.wide(q, (*rows, problem.v.shape[-1])), new.wide(q, rows)


def _curvature(backend: str, problem: Problem, inputs: Arrays, outputs: Arrays) -> None:
    wide_out, statistics, dout, dlse, *direction = inputs
    *tgrads, tout, tlse = outputs
    higher, tangents = backends.load_higher(backend), Tangents(*direction)
    higher.tangent(problem, wide_out, statistics, tangents, tout, tlse)
    higher.curvature(problem, wide_out, statistics, dout, dlse, tangents, tout, tlse, Gradients(*tgrads))


FORWARD = Pass("forward", (), Forward._fields, _empty_forward, _forward)
BACKWARD = Pass("backward", _SAVED + _UPSTREAM, _GRADIENTS, _empty_backward, _backward)
TANGENT = Pass("tangent", _SAVED + _TANGENTS[:DIFFERENTIABLE], ("tout", "tlse"), _empty_tangent, _tangent)
CURVATURE = Pass("curvature", BACKWARD.inputs + _TANGENTS, _GRADIENTS + TANGENT.outputs, _empty_curvature, _curvature)


def split(call: Call, arrays: Arrays) -> tuple[Problem, Arrays]:
    """A pass's flat inputs, as the problem and the rest."""
    return Problem(call.settings, *arrays[: len(PROBLEM_ARRAYS)]), arrays[len(PROBLEM_ARRAYS) :]


def absent(arrays: Arrays) -> bool:
    return all(array is None for array in arrays)
