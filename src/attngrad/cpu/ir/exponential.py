"""exp and tanh on lanes, to about one unit in the last place."""

import functools
import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from attngrad.cpu.ir.emit import (
    F32,
    Builder,
    Type,
    Typed,
    Value,
    call_overloaded,
    dtype_of,
    filled,
    multiply_add,
    retyped,
)


@functools.cache
def _series(terms: int) -> list[float]:
    """The coefficients of (2^f - 1) / f for |f| ≤ 1/2: Taylor's, with the surplus terms economised away."""
    series = np.array([math.log(2) ** n / math.factorial(n) for n in range(1, terms + 4)])
    while len(series) > terms:
        chebyshev = np.polynomial.chebyshev.cheb2poly(np.eye(len(series))[-1]) * 2.0 ** np.arange(len(series))
        series = (series - chebyshev * series[-1] / chebyshev[-1])[:-1]
    return series.tolist()


def _floor(info: np.finfo) -> float:
    return (1 - info.maxexp) * math.log(2)


@intrinsic
def vanishing_point(_: Any, like: Type) -> Typed:
    """Below this, `exp` is exactly 0."""
    dtype = dtype_of(like)
    return dtype(like), lambda context, *_: context.get_constant(dtype, _floor(np.finfo(dtype.name)))


def _split(builder: Builder, x: Value) -> tuple[Value, Value, Value]:
    """(power, fraction, series), where exp(x) = power * (1 + fraction * series) and power is 0 on underflow."""
    info, terms = (np.finfo(np.float32), 6) if x.type.element == F32 else (np.finfo(np.float64), 12)
    exponent_bias = info.maxexp - 1
    floor = filled(x, _floor(info))
    x = builder.select(builder.fcmp_ordered(">", floor, x), floor, x)  # keeps NaN
    log2_e, rounder = filled(x, 1 / math.log(2)), filled(x, 1.5 * 2.0**info.nmant + exponent_bias)
    whole = multiply_add(builder, x, log2_e, rounder)  # its low bits are now the result's exponent field
    fraction = multiply_add(builder, x, log2_e, builder.fsub(rounder, whole))
    *lower, highest = _series(terms)
    series = filled(x, highest)
    for coefficient in reversed(lower):
        series = multiply_add(builder, series, fraction, filled(x, coefficient))
    bits = builder.bitcast(whole, retyped(x, ir.IntType(info.bits)))
    return builder.bitcast(builder.shl(bits, filled(bits, info.nmant)), x.type), fraction, series


@intrinsic
def exp(_: Any, x: Type) -> Typed:
    """For x under the dtype's overflow, which is not checked. Exactly 0 at -inf and 1 at 0."""

    def lower(_: Any, builder: Builder, __: Any, values: list[Value]) -> Value:
        power, fraction, series = _split(builder, values[0])
        return builder.fmul(power, multiply_add(builder, series, fraction, filled(power, 1.0)))

    return x(x), lower


@intrinsic
def tanh(_: Any, x: Type) -> Typed:
    def lower(_: Any, builder: Builder, __: Any, values: list[Value]) -> Value:
        (x,) = values
        power, fraction, series = _split(builder, builder.fmul(call_overloaded(builder, "fabs", x), filled(x, -2.0)))
        # exp(-2|x|) - 1 without cancellation, so that small scores keep their digits under a large cap.
        change = multiply_add(builder, builder.fmul(power, fraction), series, builder.fsub(power, filled(x, 1.0)))
        return call_overloaded(builder, "copysign", builder.fdiv(change, builder.fadd(change, filled(x, 2.0))), x)

    return x(x), lower
