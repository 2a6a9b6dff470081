"""The back end's passes: each provides the memory that its kernel's tasks share, and launches it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from attngrad.cpu import backward_kernel, forward_kernel
from attngrad.cpu.host import LANES
from attngrad.cpu.launcher import make_plan, run
from attngrad.cpu.pages import ask_for_huge_pages, expect_large_arrays
from attngrad.cpu.plan import QUERY_TILE, Plan
from attngrad.cpu.turns import slot_size
from attngrad.layout import sum_to_shape, wide_dtype
from attngrad.problem import Array, Forward, Gradients, Problem

_ENOUGH_TASKS = 64
_SHORTEST_SPLIT = 1024

expect_large_arrays()


def forward(problem: Problem, results: Forward) -> None:
    if problem.q.size == 0:
        return
    plan, threads = make_plan(problem)
    own = results.out, results.wide_out, None if results.lse is None else results.lse[..., None]
    ask_for_huge_pages(own)
    splits, shared, counters = _splits(plan), 0, 0
    if splits > 1:
        plan = plan._replace(splits=splits)
        shared, counters = plan.heads * plan.rows * splits * (plan.value_size + 3 * LANES), plan.heads * plan.blocks
    run(forward_kernel.forward, plan, threads, problem, results.statistics, own, shared, counters)


def _splits(plan: Plan) -> int:
    """Few queries against many keys are too few tasks. It depends on the shape alone, so threads change no bits."""
    if plan.keys < max(2 * _SHORTEST_SPLIT, 8 * plan.rows):
        return 1
    tiles = plan.heads * -(-plan.rows // QUERY_TILE)
    return min(plan.keys // _SHORTEST_SPLIT, -(-_ENOUGH_TASKS // tiles))


def backward(
    problem: Problem, wide_out: Array, statistics: Array, dout: Array, dlse: Array | None, grads: Gradients
) -> None:
    own = wide_out, dout, None if dlse is None else dlse[..., None]
    run_for_gradients(backward_kernel.backward, problem, statistics, grads, own)


def run_for_gradients(
    body: Any, problem: Problem, statistics: Array, grads: Gradients, own: Sequence[Array | None]
) -> None:
    """Launch a kernel that fills gradients by the rules of turns.py. Its own arrays follow those named there."""
    q, wide = problem.q, wide_dtype(problem.q.dtype)
    if q.size == 0:
        for gradient in grads:
            if gradient is not None:
                gradient[...] = 0
        return
    plan, threads = make_plan(problem)
    ask_for_huge_pages(grads)

    # A bias that is constant along the keys needs only each row's sum of dS, which comes with the sinks' gradient.
    by_rows = grads.bias is not None and grads.bias.shape[-1] != plan.keys
    dbias, shares_bias = None if by_rows else grads.bias, False
    if dbias is not None and dbias.shape[:-1] != q.shape[:-1]:
        shares_bias = True
        if dbias.itemsize < wide.itemsize:
            dbias = np.empty(dbias.shape, wide)
        dbias[...] = 0
    row_gradients = np.empty((*q.shape[:-1], 2)) if by_rows or grads.sinks is not None else None

    shares = 1 if shares_bias else plan.shares  # tasks that wait for each other must be claimed in order
    slots = min(-(-(2 * threads - 1) // shares), -(-plan.heads // shares))
    plan = Plan._make((*plan[: Plan._fields.index("shares")], shares, 1, slots, shares_bias))
    shared = shares * slots * slot_size(plan.keys, plan.key_size, plan.value_size)
    counters = plan.heads * (plan.blocks + 1)
    arrays = grads.q, grads.k, grads.v, dbias, row_gradients, *own
    run(body, plan, threads, problem, statistics, arrays, shared, counters)

    if row_gradients is None and dbias is grads.bias:
        return
    with np.errstate(over="ignore", invalid="ignore"):  # loss scaling overflows half precision on purpose
        if row_gradients is not None and grads.sinks is not None:
            grads.sinks[...] = sum_to_shape(row_gradients[..., 0].sum(axis=-1), grads.sinks.shape)
        if row_gradients is not None and by_rows and grads.bias is not None:
            dbias = sum_to_shape(row_gradients[..., 1:], grads.bias.shape)
        if grads.bias is not None and dbias is not grads.bias:
            grads.bias[...] = dbias
