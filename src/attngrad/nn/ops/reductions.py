"""Formulas that sum along a row or down the columns."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attngrad.cpu.compiler import inlined
from attngrad.cpu.host import LANES
from attngrad.cpu.ir.exponential import exp
from attngrad.cpu.ir.lanes import Real, fma, maximum, splat, sum_lanes
from attngrad.cpu.ir.tile import Pointer, load, pointer_at, size_of, store
from attngrad.cpu.kernel import round_up
from attngrad.layout import wide_dtype
from attngrad.nn.ops.rows import READ, SAME_ROW, SCRATCH, SUMS, WRITE, NoSettings, row_kernel, sums_by_task


def column_sums(x: NDArray) -> NDArray:
    sums = sums_by_task(x)
    _column_sums(NoSettings(), x.shape[-1], (x, sums))
    return np.add.reduce(sums).astype(x.dtype, copy=False)


@row_kernel(READ, SUMS)
def _column_sums(settings: NoSettings, row: int, width: int, arrays: Any) -> None:
    x, sums = arrays
    for at in range(0, width, LANES):
        store(sums, at, load(sums, at) + load(x, at))


class _ById(NamedTuple):
    ids: int  # both are addresses
    sums: int


def sum_by_id(x: NDArray, ids: NDArray, count: int) -> NDArray:
    """Row i of the result is the sum of the rows of x whose id is i."""
    sums = np.zeros((count, x.shape[-1]), wide_dtype(x.dtype))
    _sum_by_id(_ById(ids.ctypes.data, sums.ctypes.data), x.shape[-1], (x,), threads=1)  # two rows may share an id
    return sums.astype(x.dtype, copy=False)


@row_kernel(READ)
def _sum_by_id(settings: _ById, row: int, width: int, arrays: Any) -> None:
    (x,) = arrays
    sums = pointer_at(settings.sums + pointer_at(settings.ids, row)[row] * width * size_of(x), x)
    for at in range(0, width & -LANES, LANES):
        store(sums, at, load(sums, at) + load(x, at))
    for at in range(width & -LANES, width):
        sums[at] += x[at]


class _Norm(NamedTuple):
    epsilon: float
    adding: int  # whether the formula's added array is there


@inlined
def _pad(x: Pointer, width: int, value: Real) -> None:
    """Only a copy has lanes past the row's end, so the caller's array is never written."""
    for at in range(width, round_up(width, LANES)):
        x[at] = value


@inlined
def _mean_and_scale(x: Pointer, width: int, epsilon: float) -> tuple[Real, Real]:
    total = squares = splat(0, x)
    for at in range(0, width, LANES):
        total += load(x, at)
    mean = sum_lanes(total) / width
    _pad(x, width, mean)
    for at in range(0, width, LANES):
        deviation = load(x, at) - mean
        squares = fma(deviation, deviation, squares)
    return mean, 1 / math.sqrt(sum_lanes(squares) / width + epsilon)


def layer_norm(x: NDArray, gain: NDArray, bias: NDArray | None, epsilon: float) -> NDArray:
    out = np.empty(x.shape, x.dtype)
    _layer_norm(_Norm(epsilon, bias is not None), len(gain), (x, gain, gain if bias is None else bias, out))
    return out


@row_kernel(READ, SAME_ROW, SAME_ROW, WRITE)
def _layer_norm(settings: _Norm, row: int, width: int, arrays: Any) -> None:
    x, gain, bias, out = arrays
    mean, scale = _mean_and_scale(x, width, settings.epsilon)
    for at in range(0, width, LANES):
        result = (load(x, at) - mean) * scale * load(gain, at)
        store(out, at, result + load(bias, at) if settings.adding else result)


def layer_norm_backward(
    dout: NDArray, x: NDArray, gain: NDArray, epsilon: float, plus: NDArray | None = None
) -> tuple[NDArray, NDArray]:
    """dx + plus, and dgain."""
    dx, dgain = np.empty(x.shape, x.dtype), sums_by_task(x)
    arrays = dout, x, gain, x if plus is None else plus, dx, dgain
    _layer_norm_backward(_Norm(epsilon, plus is not None), len(gain), arrays)
    return dx, np.add.reduce(dgain).astype(x.dtype, copy=False)


@row_kernel(READ, READ, SAME_ROW, READ, WRITE, SUMS)
def _layer_norm_backward(settings: _Norm, row: int, width: int, arrays: Any) -> None:
    """With z = (x - mean) · scale and dz = dout · gain: dx = (dz - mean(dz) - z · mean(dz · z)) · scale."""
    dout, x, gain, plus, dx, dgain = arrays
    mean, scale = _mean_and_scale(x, width, settings.epsilon)
    total = total_along_z = splat(0, x)
    for at in range(0, width, LANES):
        z, dz = (load(x, at) - mean) * scale, load(dout, at) * load(gain, at)
        total, total_along_z = total + dz, fma(dz, z, total_along_z)
        store(dgain, at, fma(load(dout, at), z, load(dgain, at)))
    shift, slope = sum_lanes(total) / width, sum_lanes(total_along_z) / width
    for at in range(0, width, LANES):
        z, dz = (load(x, at) - mean) * scale, load(dout, at) * load(gain, at)
        result = (dz - shift - z * slope) * scale
        store(dx, at, result + load(plus, at) if settings.adding else result)


class _Loss(NamedTuple):
    targets: int  # both are addresses
    losses: int
    scale: float


@inlined
def _exponentials(out: Pointer, logits: Pointer, width: int) -> tuple[Real, Real]:
    """Writes exp(logit - largest), and returns the largest and their sum."""
    _pad(logits, width, -np.inf)
    tops, total = load(logits, 0), splat(0, logits)
    for at in range(LANES, width, LANES):
        tops = maximum(load(logits, at), tops)
    store(out, 0, tops)
    largest = out[0]
    for lane in range(LANES):
        largest = max(largest, out[lane])
    for at in range(0, width, LANES):
        weights = exp(load(logits, at) - largest)
        store(out, at, weights)
        total += weights
    return largest, sum_lanes(total)


def cross_entropy(logits: NDArray, targets: NDArray) -> NDArray:
    """Each row's loss, in float64; 0 where the target is negative."""
    losses = np.zeros(targets.shape)
    _cross_entropy(_Loss(targets.ctypes.data, losses.ctypes.data, 1.0), logits.shape[-1], (logits, logits))
    return losses


@row_kernel(READ, SCRATCH)
def _cross_entropy(settings: _Loss, row: int, width: int, arrays: Any) -> None:
    logits, scratch = arrays
    target = pointer_at(settings.targets, row)[row]
    if target >= 0:
        largest, total = _exponentials(scratch, logits, width)
        pointer_at(settings.losses, 0.0)[row] = math.log(np.float64(total)) - (logits[target] - largest)


def cross_entropy_backward(scale: float, logits: NDArray, targets: NDArray) -> NDArray:
    """scale · (softmax(logits) - 1 at the target)."""
    dlogits = np.empty_like(logits)
    _cross_entropy_backward(_Loss(targets.ctypes.data, 0, scale), logits.shape[-1], (logits, dlogits))
    return dlogits


@row_kernel(READ, WRITE)
def _cross_entropy_backward(settings: _Loss, row: int, width: int, arrays: Any) -> None:
    logits, dlogits = arrays
    target = pointer_at(settings.targets, row)[row]
    if target < 0:
        for at in range(0, width, LANES):
            store(dlogits, at, 0)
        return
    _, total = _exponentials(dlogits, logits, width)
    dlogits[target] -= total
    factor = settings.scale / total
    for at in range(0, width, LANES):
        store(dlogits, at, load(dlogits, at) * factor)
