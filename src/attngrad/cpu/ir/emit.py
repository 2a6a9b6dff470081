"""What the IR builders share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

Builder: TypeAlias = Any
Value: TypeAlias = Any  # of LLVM
Type: TypeAlias = Any  # of LLVM or of Numba
Typed: TypeAlias = Any  # what an intrinsic returns: its signature and the function that emits it

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()


def dtype_of(like: Type) -> Type:
    """The Numba type of a number, or of the numbers that something holds."""
    return getattr(like, "dtype", like)


def call(builder: Builder, name: str, result: Type, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def call_overloaded(builder: Builder, name: str, *vectors: Value) -> Value:
    """Call one of LLVM's functions that exist for every vector type."""
    kind = vectors[0].type
    return call(builder, f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}", kind, *vectors)


def multiply_add(builder: Builder, x: Value, y: Value, z: Value) -> Value:
    return call_overloaded(builder, "fmuladd", x, y, z)


def filled(vector: Value, number: float) -> Value:
    """A constant of the vector's type."""
    return ir.Constant(vector.type, [number] * vector.type.count)


def retyped(vector: Value, element: Type) -> Type:
    return ir.VectorType(element, vector.type.count)


def shuffle(builder: Builder, x: Value, y: Value, order: Sequence[int]) -> Value:
    return builder.shuffle_vector(x, y, ir.Constant(ir.VectorType(I32, len(order)), list(order)))


def broadcast(builder: Builder, scalar: Value, count: int) -> Value:
    first = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, count), None), scalar, I32(0))
    return shuffle(builder, first, first, [0] * count)


def row_at(builder: Builder, pointer: Value, row: Value, pitch: Value) -> Value:
    return builder.gep(pointer, [builder.mul(row, pitch)])


def load_vector(builder: Builder, pointer: Value, element: Type, count: int) -> Value:
    return builder.load(builder.bitcast(pointer, ir.VectorType(element, count).as_pointer()), align=1)


def store_vector(builder: Builder, pointer: Value, vector: Value) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def define_operator(
    function: Callable[..., Any], signature_of: Callable[..., Any], emit: Callable[..., Value], *patterns: tuple
) -> None:
    """Teach Numba an operator. Unlike `numba.extending.overload`, this compiles no wrapper for each use."""

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: tuple, keywords: dict) -> Any:
            matches = any(len(p) == len(arguments) and all(map(isinstance, arguments, p)) for p in patterns)
            return signature_of(*arguments) if matches else None

    infer_global(function)(Template)
    for pattern in patterns:
        lower_builtin(function, *pattern)(emit)
