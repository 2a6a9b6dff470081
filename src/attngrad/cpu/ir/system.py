"""Atomics, waiting, memory and the floating-point mode. Shared words are 64-bit integers, given by their address."""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from attngrad.cpu.host import IS_X86
from attngrad.cpu.ir.emit import I8, I32, I64, Builder, Type, Typed, Value, call

_VOID, _BYTES = ir.VoidType(), I8.as_pointer()
_FLUSH_TO_ZERO = 0x8000
_PAUSES_BEFORE_YIELDING = 200 if IS_X86 else 0  # on a busy machine, a yield loses the core for milliseconds


def _word(builder: Builder, address: Value) -> Value:
    return builder.inttoptr(address, I64.as_pointer())


@intrinsic
def atomic_add(_: Any, address: Type, amount: Type) -> Typed:
    """Returns the old value."""
    signature = types.int64(types.int64, types.int64)
    return signature, lambda _, builder, __, args: builder.atomic_rmw(
        "add", _word(builder, args[0]), args[1], "seq_cst"
    )


@intrinsic
def atomic_load(_: Any, address: Type) -> Typed:
    signature = types.int64(types.int64)
    return signature, lambda _, builder, __, args: builder.load_atomic(_word(builder, args[0]), "seq_cst", 8)


@intrinsic
def atomic_store(_: Any, address: Type, value: Type) -> Typed:
    def lower(_: Any, builder: Builder, __: Any, values: list[Value]) -> None:
        builder.store_atomic(values[1], _word(builder, values[0]), "seq_cst", 8)

    return types.none(types.int64, types.int64), lower


@intrinsic
def pause(_: Any, earlier_pauses: Type) -> Typed:
    """Wait for about a microsecond, and return the count plus one. A long wait offers its core to other threads."""

    def lower(_: Any, builder: Builder, __: Any, values: list[Value]) -> Value:
        if IS_X86:
            with cgutils.for_range(builder, I64(16)):
                call(builder, "llvm.x86.sse2.pause", _VOID)
        with builder.if_then(builder.icmp_signed(">=", values[0], I64(_PAUSES_BEFORE_YIELDING))):
            call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)
        return builder.add(values[0], I64(1))

    return types.int64(types.int64), lower


@intrinsic
def malloc(_: Any, size: Type) -> Typed:
    return types.int64(types.int64), lambda _, b, __, args: b.ptrtoint(call(b, "malloc", _BYTES, args[0]), I64)


@intrinsic
def free(_: Any, address: Type) -> Typed:
    def lower(_: Any, builder: Builder, __: Any, values: list[Value]) -> None:
        call(builder, "free", _VOID, builder.inttoptr(values[0], _BYTES))

    return types.none(types.int64), lower


@intrinsic
def local_word(_: Any) -> Typed:
    """A pointer to a zero that lives until the calling function returns."""
    return types.CPointer(types.int64)(), lambda _, builder, *__: cgutils.alloca_once_value(builder, I64(0))


@intrinsic
def call_address(_: Any, function: Type, argument: Type) -> Typed:
    """Call a C function of one pointer-sized argument."""

    def lower(_: Any, builder: Builder, __: Any, values: list[Value]) -> None:
        builder.call(builder.inttoptr(values[0], ir.FunctionType(_VOID, [I64]).as_pointer()), [values[1]])

    return types.none(types.int64, types.int64), lower


@intrinsic
def record_at(_: Any, address: Type, record: Type) -> Typed:
    result = record.instance_type
    return result(types.int64, record), lambda c, builder, _, args: builder.inttoptr(args[0], c.get_value_type(result))


def _set_mode(builder: Builder, mode: Value) -> None:
    call(builder, "llvm.x86.sse.ldmxcsr", _VOID, builder.bitcast(cgutils.alloca_once_value(builder, mode), _BYTES))


@intrinsic
def flush_subnormals(_: Any) -> Typed:
    """Make subnormal results zero, as x86 takes about 100 cycles over each. Returns the old mode."""

    def lower(_: Any, builder: Builder, *__: Any) -> Value:
        mode = cgutils.alloca_once_value(builder, I32(0))
        if IS_X86:
            call(builder, "llvm.x86.sse.stmxcsr", _VOID, builder.bitcast(mode, _BYTES))
            _set_mode(builder, builder.or_(builder.load(mode), I32(_FLUSH_TO_ZERO)))
        return builder.load(mode)

    return types.int32(), lower


@intrinsic
def restore_mode(_: Any, mode: Type) -> Typed:
    return types.none(types.int32), lambda _, builder, __, args: _set_mode(builder, args[0]) if IS_X86 else None
