"""The reference as a back end: it computes in float64, with full tables, and rounds the results."""

import numpy as np

from attngrad.problem import Array, Forward, Gradients, Problem
from attngrad.reference import attention
from attngrad.reference.softmax import row_statistics
from attngrad.reference.tables import write_out


def exact(array: Array | None) -> Array:
    return None if array is None else array.astype(np.float64)


def exact_forward(problem: Problem) -> attention.ForwardSteps:
    return attention.forward(exact(problem.q), exact(problem.k), exact(problem.v), write_out(problem, np.float64))


def exact_backward(steps: attention.ForwardSteps, dout: Array, dlse: Array | None) -> Gradients:
    back = attention.backward(exact(dout), steps, exact(dlse))
    return Gradients(back.dQ, back.dK, back.dV, back.dbias, back.dsinks)


@np.errstate(all="ignore")  # like a kernel, it answers NaN with NaN and no warning
def forward(problem: Problem, results: Forward) -> None:
    steps = exact_forward(problem)
    largest, total = row_statistics(np.concatenate([steps.S, steps.tables.sinks], axis=-1))
    largest = np.maximum(largest, np.finfo(results.statistics.dtype).min)
    fill(results, Forward(steps.O, steps.O, np.concatenate([largest, total], axis=-1), steps.lse))


@np.errstate(all="ignore")
def backward(
    problem: Problem, wide_out: Array, statistics: Array, dout: Array, dlse: Array | None, grads: Gradients
) -> None:
    """Recomputes the forward pass: the saved results are rounded, and the oracle should not be."""
    fill(grads, exact_backward(exact_forward(problem), dout, dlse))


def fill(targets: tuple[Array | None, ...], values: tuple[Array | None, ...]) -> None:
    for target, value in zip(targets, values, strict=True):
        if target is not None:
            target[...] = value
