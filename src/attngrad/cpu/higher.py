"""The passes for forward mode and second derivatives. Their kernels compile when they are first called."""

from attngrad.cpu import curvature_kernel, tangent_kernel
from attngrad.cpu.launcher import make_plan, run
from attngrad.cpu.passes import run_for_gradients
from attngrad.cpu.plan import OWN_ARRAYS
from attngrad.cpu.turns import AFTER_GRADIENTS
from attngrad.problem import Array, Gradients, Problem, Tangents


def tangent(problem: Problem, wide_out: Array, statistics: Array, tangents: Tangents, tout: Array, tlse: Array) -> None:
    if problem.q.size:
        no_gradients = (None,) * (AFTER_GRADIENTS - OWN_ARRAYS)
        own = _own_arrays(wide_out, tout, tlse, tangents, None, None)
        run(tangent_kernel.tangent, *make_plan(problem), problem, statistics, no_gradients + own)


def curvature(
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
    own = _own_arrays(wide_out, tout, tlse, tangents, dout, dlse)
    run_for_gradients(curvature_kernel.curvature, problem, statistics, tgrads, own)


def _own_arrays(
    wide_out: Array, tout: Array, tlse: Array, tangents: Tangents, dout: Array | None, dlse: Array | None
) -> tuple[Array | None, ...]:
    """In the order of the names in direction.py, each with rows and columns."""
    tangents = tangents._replace(sinks=_as_column(_as_column(tangents.sinks)), dlse=_as_column(tangents.dlse))
    return wide_out, tout, _as_column(tlse), *tangents, dout, _as_column(dlse)


def _as_column(array: Array | None) -> Array | None:
    return None if array is None else array[..., None]
