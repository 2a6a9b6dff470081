from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from attngrad.cpu.compiler import compiled
from attngrad.cpu.host import LANES
from attngrad.cpu.ir.exponential import exp, tanh
from attngrad.cpu.ir.storage import SIZE_BITS, STORAGE, read_lanes, write
from attngrad.cpu.kernel import claim_task, claim_thread_number, launch

COPY, EXP, TANH = range(3)


class Plan(NamedTuple):
    source: int
    source_storage: int
    target: int
    target_storage: int
    count: int
    operation: int


@compiled
def elementwise(plan, like):
    thread = claim_thread_number(plan)
    while True:
        at = claim_task(plan, thread, 2, plan.count // LANES, 1) * LANES
        if at < 0:
            break
        x = read_lanes(plan.source + at * (plan.source_storage & SIZE_BITS), plan.source_storage, like)
        if plan.operation == EXP:
            x = exp(x)
        elif plan.operation == TANH:
            x = tanh(x)
        write(plan.target + at * (plan.target_storage & SIZE_BITS), plan.target_storage, x)


def apply(operation, x, dtype):
    result = np.empty(x.shape, dtype)
    plan = Plan(x.ctypes.data, STORAGE[x.dtype], result.ctypes.data, STORAGE[result.dtype], x.size, operation)
    launch(elementwise, plan, np.dtype(np.float64 if x.itemsize == 8 else np.float32), threads=2)
    return result


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp_and_tanh_are_accurate(dtype):
    x, eps = np.linspace(-4, 4, 4096, dtype=dtype), np.finfo(dtype).eps
    assert_allclose(apply(EXP, x, dtype), np.exp(x.astype(np.longdouble)), rtol=2 * eps)
    for y in x, x * dtype(1e-6), x * 100:
        assert_allclose(apply(TANH, y, dtype), np.tanh(y.astype(np.longdouble)), rtol=3 * eps)
    special = np.resize(np.array([0, -np.inf, np.nan, np.finfo(dtype).min], dtype), LANES)
    assert_array_equal(apply(EXP, special, dtype)[:4], [1, 0, np.nan, 0])
    assert_array_equal(apply(TANH, special, dtype)[:4], [0, -1, np.nan, -1])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@np.errstate(all="ignore")
def test_half_precision_converts_as_numpy_does(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    assert_array_equal(apply(COPY, every, np.float32), every.astype(np.float32))
    ties = every.astype(np.float32) / 2 + np.roll(every, 1).astype(np.float32) / 2
    x = np.concatenate([ties, np.random.default_rng(0).integers(2**32, size=2**16, dtype=np.uint32).view(np.float32)])
    assert_array_equal(apply(COPY, x, dtype).astype(np.float32), x.astype(dtype).astype(np.float32))
