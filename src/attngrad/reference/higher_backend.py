"""higher.py as a back end. Like backend.py, it recomputes everything in float64 and rounds the results."""

import numpy as np

from attngrad.problem import Array, Gradients, Problem, Tangents
from attngrad.reference import higher
from attngrad.reference.backend import exact, exact_forward, fill


@np.errstate(all="ignore")
def tangent(problem: Problem, wide_out: Array, statistics: Array, tangents: Tangents, tout: Array, tlse: Array) -> None:
    steps = higher.tangent(exact_forward(problem), Tangents(*map(exact, tangents)))
    tout[...], tlse[...] = steps.tO, steps.tlse


@np.errstate(all="ignore")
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
    values = higher.curvature(exact(dout), exact_forward(problem), Tangents(*map(exact, tangents)), exact(dlse))
    fill(tgrads, values)
