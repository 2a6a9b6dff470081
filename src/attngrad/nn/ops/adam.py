"""The optimiser's arithmetic."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attngrad.cpu.host import LANES
from attngrad.cpu.ir.lanes import fma, splat, sqrt, where
from attngrad.cpu.ir.tile import load, store
from attngrad.layout import wide_dtype
from attngrad.nn.ops.rows import FLAT_WIDTH, READ, SUMS, UPDATE, NoSettings, row_kernel, task_count

_SUM_WIDTH = 256


def sum_of_squares(arrays: Sequence[NDArray]) -> float:
    *first_tasks, tasks = itertools.accumulate((task_count(x.size, _SUM_WIDTH) for x in arrays), initial=0)
    sums = np.zeros((tasks, _SUM_WIDTH), wide_dtype(arrays[0].dtype))
    groups = [(x, sums[first:]) for x, first in zip(arrays, first_tasks, strict=True)]
    _sum_of_squares(NoSettings(), _SUM_WIDTH, *groups)
    return float(sums[:, :LANES].sum(dtype=np.float64))


@row_kernel(READ, SUMS)
def _sum_of_squares(settings: NoSettings, row: int, width: int, arrays: Any) -> None:
    x, sums = arrays
    total = splat(0, x)
    for at in range(0, width, LANES):
        total = fma(load(x, at), load(x, at), total)
    store(sums, 0, load(sums, 0) + total)


class AdamRule(NamedTuple):
    gradient_scale: float
    beta1: float
    beta2: float
    step_size: float
    square_scale: float
    epsilon: float
    shrink: float = 1.0  # weight decay


def adamw(rule: AdamRule, groups: Sequence[tuple[NDArray, ...]]) -> None:
    """Updates each (weights, master, gradient, mean, square) in place. Wide weights are their own master copy."""
    if groups:
        _adamw(rule, FLAT_WIDTH, *groups)


@row_kernel(UPDATE, UPDATE, READ, UPDATE, UPDATE)
def _adamw(rule: AdamRule, row: int, width: int, arrays: Any) -> None:
    weights, master, gradients, means, squares = arrays
    for at in range(0, width, LANES):
        gradient = load(gradients, at) * rule.gradient_scale
        mean = fma(load(means, at), rule.beta1, gradient * (1 - rule.beta1))
        square = fma(load(squares, at), rule.beta2, gradient * gradient * (1 - rule.beta2))
        change = mean * rule.step_size / (sqrt(square * rule.square_scale) + rule.epsilon)
        weight, exact = load(weights, at), load(master, at)
        # A weight further from its master than rounding takes it was written by the user since the last step.
        exact = where(abs(weight - exact) > fma(abs(exact), 2.0**-8, 2.0**-25), weight, exact)
        updated = exact * rule.shrink - change
        store(means, at, mean)
        store(squares, at, square)
        store(master, at, updated)
        store(weights, at, updated)
