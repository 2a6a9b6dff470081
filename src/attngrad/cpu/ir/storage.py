"""Reading and writing numbers whose dtype in memory is known only at run time, so that one kernel serves them all."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from attngrad.cpu.host import HAS_FLOAT16_CONVERSION, LANES
from attngrad.cpu.ir.emit import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    Builder,
    Type,
    Typed,
    Value,
    broadcast,
    call_overloaded,
    dtype_of,
    filled,
    load_vector,
    retyped,
    store_vector,
)
from attngrad.cpu.ir.lanes import LanesType

# A storage code's low four bits are its size in bytes.
BOOL, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = 1, 2, 18, 4, 8
SIZE_BITS = 15
STORAGE = {
    np.dtype(np.bool_): BOOL,
    np.dtype(np.float16): FLOAT16,
    np.dtype(ml_dtypes.bfloat16): BFLOAT16,
    np.dtype(np.float32): FLOAT32,
    np.dtype(np.float64): FLOAT64,
}
_ELEMENTS = {FLOAT32: F32, BFLOAT16: I16, FLOAT16: I16, FLOAT64: F64, BOOL: I8}


def _widen_float16(builder: Builder, stored: Value) -> Value:
    floats = retyped(stored, F32)
    if HAS_FLOAT16_CONVERSION:
        return builder.fpext(builder.bitcast(stored, retyped(stored, F16)), floats)
    bits = builder.shl(builder.sext(stored, retyped(stored, I32)), ir.Constant(retyped(stored, I32), 13))
    size = builder.bitcast(builder.and_(bits, filled(bits, 0x0FFFE000)), floats)
    size = builder.fmul(size, filled(size, 2.0**112))  # moves the exponent's bias from 15 to 127
    special = builder.bitcast(builder.or_(builder.bitcast(size, bits.type), filled(bits, 0x7F800000)), floats)
    size = builder.select(builder.fcmp_ordered(">=", size, filled(size, 2.0**16)), special, size)
    return call_overloaded(builder, "copysign", size, builder.bitcast(bits, floats))


def _narrow_float16(builder: Builder, x: Value) -> Value:
    if HAS_FLOAT16_CONVERSION:
        return builder.bitcast(builder.fptrunc(x, retyped(x, F16)), retyped(x, I16))
    size = call_overloaded(builder, "fabs", x)
    bits = builder.bitcast(size, retyped(x, I32))
    normal = _round_off(builder, builder.sub(bits, filled(bits, 112 << 23)), 13)
    # Next to 0.5, a float32's last place is 2^-24: that of a subnormal float16.
    result = builder.bitcast(builder.fadd(size, filled(x, 0.5)), bits.type)
    result = builder.select(builder.fcmp_ordered(">=", size, filled(x, 2.0**-14)), normal, result)
    result = builder.select(builder.fcmp_ordered(">=", size, filled(x, 2.0**16)), filled(bits, 0x7C00), result)
    result = builder.select(builder.fcmp_unordered("uno", x, x), filled(bits, 0x7E00), result)
    sign = builder.lshr(builder.xor(builder.bitcast(x, bits.type), bits), filled(bits, 16))
    return builder.trunc(builder.or_(result, sign), retyped(x, I16))


def _narrow_bfloat16(builder: Builder, x: Value) -> Value:
    bits = builder.bitcast(x, retyped(x, I32))
    result = builder.select(builder.fcmp_unordered("uno", x, x), filled(bits, 0x7FC0), _round_off(builder, bits, 16))
    return builder.trunc(result, retyped(x, I16))


def _round_off(builder: Builder, bits: Value, count: int) -> Value:
    """Drop the low bits, rounding to nearest and ties to even."""
    odd = builder.and_(builder.lshr(bits, filled(bits, count)), filled(bits, 1))
    return builder.lshr(builder.add(builder.add(bits, odd), filled(bits, 2 ** (count - 1) - 1)), filled(bits, count))


def _resize(builder: Builder, x: Value, element: Type) -> Value:
    if x.type.element == element:
        return x
    return (builder.fpext if element == F64 else builder.fptrunc)(x, retyped(x, element))


def _widen(builder: Builder, stored: Value, storage: int, element: Type) -> Value:
    if storage == BOOL:
        return builder.uitofp(builder.icmp_unsigned("!=", stored, filled(stored, 0)), retyped(stored, element))
    if storage == FLOAT16:
        stored = _widen_float16(builder, stored)
    elif storage == BFLOAT16:
        bits = builder.zext(stored, retyped(stored, I32))
        stored = builder.bitcast(builder.shl(bits, filled(bits, 16)), retyped(stored, F32))
    elif storage == FLOAT64 and element == F32:  # a finite number stays finite: -1e300 is a score, -inf hides a key
        size, limit = call_overloaded(builder, "fabs", stored), filled(stored, float(np.finfo(np.float32).max))
        finite = builder.fcmp_ordered("<", size, filled(stored, np.inf))
        too_large = builder.and_(finite, builder.fcmp_ordered(">", size, limit))
        stored = builder.select(too_large, call_overloaded(builder, "copysign", limit, stored), stored)
    return _resize(builder, stored, element)


def _narrow(builder: Builder, x: Value, storage: int) -> Value:
    if storage in (FLOAT32, FLOAT64):
        return _resize(builder, x, _ELEMENTS[storage])
    return (_narrow_float16 if storage == FLOAT16 else _narrow_bfloat16)(builder, _resize(builder, x, F32))


def _for_storage(builder: Builder, storage: Value, codes: list[int], emit: Callable[[int], None]) -> None:
    done = builder.append_basic_block()
    blocks = [builder.append_basic_block() for _ in codes]
    switch = builder.switch(storage, blocks[0])
    for code, block in zip(codes, blocks, strict=True):
        switch.add_case(code, block)
        builder.position_at_end(block)
        emit(code)
        builder.branch(done)
    builder.position_at_end(done)


def _read(builder: Builder, address: Value, storage: Value, element: Type, count: int) -> Value:
    pointer, cases = builder.inttoptr(address, I8.as_pointer()), []

    def emit(code: int) -> None:
        stored = load_vector(builder, pointer, _ELEMENTS[code], count)
        cases.append((_widen(builder, stored, code, element), builder.block))

    _for_storage(builder, storage, list(_ELEMENTS), emit)
    result = builder.phi(ir.VectorType(element, count))
    for case in cases:
        result.add_incoming(*case)
    return result


@intrinsic
def read_lanes(_: Any, address: Type, storage: Type, like: Type) -> Typed:
    """LANES adjacent numbers, in the dtype of `like`."""
    dtype = dtype_of(like)
    signature = LanesType(dtype)(types.int64, types.int64, like)
    return signature, lambda c, builder, _, args: _read(builder, args[0], args[1], c.get_value_type(dtype), LANES)


@intrinsic
def read_number(_: Any, address: Type, storage: Type, like: Type) -> Typed:
    dtype = dtype_of(like)

    def lower(context: Any, builder: Builder, _: Any, values: list[Value]) -> Value:
        return builder.extract_element(_read(builder, values[0], values[1], context.get_value_type(dtype), 1), I32(0))

    return dtype(types.int64, types.int64, like), lower


@intrinsic
def write(_: Any, address: Type, storage: Type, numbers: Type) -> Typed:
    """Round lanes, or one number, to a float storage."""

    def lower(_: Any, builder: Builder, __: Any, values: list[Value]) -> None:
        pointer = builder.inttoptr(values[0], I8.as_pointer())
        vector = values[2] if isinstance(numbers, LanesType) else broadcast(builder, values[2], 1)
        floats = [code for code in _ELEMENTS if code != BOOL]
        _for_storage(builder, values[1], floats, lambda c: store_vector(builder, pointer, _narrow(builder, vector, c)))

    return types.none(types.int64, types.int64, numbers), lower
