"""`Lanes`: a vector of LANES numbers with Python's operators. A scalar operand takes the vector's dtype."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from attngrad.cpu.host import LANES
from attngrad.cpu.ir.emit import (
    I32,
    I64,
    Builder,
    Type,
    Typed,
    Value,
    broadcast,
    call_overloaded,
    define_operator,
    dtype_of,
    multiply_add,
    shuffle,
)

Lanes: TypeAlias = Any
Real: TypeAlias = Any  # a float32 or a float64; an argument named `like` is there only for its type


class LanesType(types.Type):
    def __init__(self, dtype: Type) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: LanesType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES))


_CONDITION = LanesType(types.boolean)


def as_lanes(context: Any, builder: Builder, value: Value, kind: Type, dtype: Type) -> Value:
    if not isinstance(kind, LanesType):
        return broadcast(builder, context.cast(builder, value, kind, dtype), LANES)
    if kind.dtype != dtype:
        raise TypeError(f"expected lanes of {dtype}; got {kind}")
    return value


def _common(*kinds: Type) -> LanesType:
    return next(kind for kind in kinds if isinstance(kind, LanesType))


def _on_lanes(emit: Callable[..., Value]) -> Callable[..., Value]:
    """`emit(builder, *vectors)` as a lowering function that first spreads the scalars."""

    def lower(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        dtype = _common(*signature.args).dtype
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(as_lanes(context, builder, value, kind, dtype) for value, kind in pairs))

    return lower


def _is_integer(vector: Value) -> bool:
    return isinstance(vector.type.element, ir.IntType)


_OPERANDS = (LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType)


def _define_arithmetic(name: str, for_floats: str, for_integers: str) -> None:
    emit = _on_lanes(lambda builder, x, y: getattr(builder, for_integers if _is_integer(x) else for_floats)(x, y))
    for function in getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__"):
        define_operator(function, lambda x, y: _common(x, y)(x, y), emit, *_OPERANDS)


def _define_comparison(function: Callable[..., Any], sign: str) -> None:
    def lower(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
        dtype = _common(*signature.args).dtype
        method = "fcmp_ordered" if dtype in types.real_domain else "icmp_signed" if dtype.signed else "icmp_unsigned"
        return _on_lanes(lambda _, x, y: getattr(builder, method)(sign, x, y))(context, builder, signature, values)

    define_operator(function, _CONDITION, lower, *_OPERANDS)


_define_arithmetic("add", "fadd", "add")
_define_arithmetic("sub", "fsub", "sub")
_define_arithmetic("mul", "fmul", "mul")
_define_arithmetic("truediv", "fdiv", "")
_define_arithmetic("and", "", "and_")
_define_arithmetic("xor", "", "xor")
_define_arithmetic("rshift", "", "lshr")
for _function, _sign in (operator.lt, "<"), (operator.le, "<="), (operator.gt, ">"), (operator.ge, ">="):
    _define_comparison(_function, _sign)
_define_comparison(operator.eq, "==")
define_operator(abs, lambda x: x(x), _on_lanes(lambda builder, x: call_overloaded(builder, "fabs", x)), (LanesType,))


@intrinsic
def splat(_: Any, value: Type, like: Type) -> Typed:
    """The value in every lane, in the dtype of `like`: a number, or anything that holds numbers."""
    dtype = dtype_of(like)
    return LanesType(dtype)(value, like), lambda c, builder, _, args: as_lanes(c, builder, args[0], value, dtype)


@intrinsic
def lane_of(_: Any, x: Type, index: Type) -> Typed:
    return x.dtype(x, types.int64), lambda _, builder, __, args: builder.extract_element(*args)


@intrinsic
def lane_numbers(_: Any) -> Typed:
    """0, 1, 2 and so on, as int64."""
    return LanesType(types.int64)(), lambda *_: ir.Constant(ir.VectorType(I64, LANES), list(range(LANES)))


@intrinsic
def to_real(_: Any, x: Type, like: Type) -> Typed:
    """Integers, or floats that are no wider, in the dtype of `like`."""
    result = LanesType(dtype_of(like))
    convert = "fpext" if x.dtype in types.real_domain else "sitofp"
    return result(x, like), lambda c, builder, _, args: getattr(builder, convert)(args[0], c.get_value_type(result))


@intrinsic
def lowest(_: Any, like: Type) -> Typed:
    """The lowest finite number of a dtype."""
    dtype = dtype_of(like)
    return dtype(like), lambda context, *_: context.get_constant(dtype, float(np.finfo(dtype.name).min))


@intrinsic
def fma(_: Any, x: Type, y: Type, z: Type) -> Typed:
    """x * y + z."""
    return _common(x, y, z)(x, y, z), _on_lanes(multiply_add)


def _larger(builder: Builder, x: Value, y: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


@intrinsic
def maximum(_: Any, x: Type, y: Type) -> Typed:
    """The larger float; y if either is NaN."""
    return _common(x, y)(x, y), _on_lanes(_larger)


@intrinsic
def sqrt(_: Any, x: Type) -> Typed:
    return x(x), _on_lanes(lambda builder, x: call_overloaded(builder, "sqrt", x))


@intrinsic
def where(_: Any, condition: Type, x: Type, y: Type) -> Typed:
    result = _common(x, y)

    def lower(context: Any, builder: Builder, _: Any, values: list[Value]) -> Value:
        choose = _on_lanes(lambda _, x, y: builder.select(values[0], x, y))
        return choose(context, builder, result(x, y), values[1:])

    return result(condition, x, y), lower


def _reduction(combine: Callable[..., Value]) -> Callable[..., Value]:
    def emit(builder: Builder, vector: Value) -> Value:
        while half := vector.type.count // 2:
            vector = combine(builder, *(shuffle(builder, vector, vector, range(at, at + half)) for at in (0, half)))
        return builder.extract_element(vector, I32(0))

    return _on_lanes(emit)


@intrinsic
def sum_lanes(_: Any, x: Type) -> Typed:
    return x.dtype(x), _reduction(ir.IRBuilder.fadd)


@intrinsic
def max_lanes(_: Any, x: Type) -> Typed:
    return x.dtype(x), _reduction(_larger)


@intrinsic
def count_lanes(_: Any, condition: Type) -> Typed:
    """How many lanes are true."""

    def emit(builder: Builder, vector: Value) -> Value:
        return builder.ctpop(builder.zext(builder.bitcast(vector, ir.IntType(LANES)), I32))

    return types.int32(condition), _on_lanes(emit)
