"""A stack of cache lines that will soon be needed, which products start to fetch a few at a time while they compute.

Fetching them all at once would stall, as the CPU tracks only some dozens of misses. The stack is an int64 pointer:
`[0]` is the count, and the addresses begin at `[BATCH]`. Fetching any address is safe, so what lies between is unset.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from attngrad.cpu.ir.emit import I8, I32, I64, Builder, Type, Typed, Value, call

BATCH = 16


def emit_fetch(builder: Builder, stack: Value) -> None:
    """Pop a batch of lines, if there are any, into the second cache level."""
    count = builder.load(stack)
    with builder.if_then(builder.icmp_signed(">", count, I64(0))):
        for index in range(BATCH):
            line = builder.inttoptr(builder.load(builder.gep(stack, [builder.add(count, I64(index))])), I8.as_pointer())
            call(builder, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))
        builder.store(builder.sub(count, I64(BATCH)), stack)


def emit_paced_fetch(builder: Builder, stack: Value, wait: Value, period: Value) -> None:
    """Fetch at one call in `period`. `wait` points to a count of the calls until then."""
    with builder.if_then(builder.icmp_signed("<=", builder.load(wait), I64(0))):
        emit_fetch(builder, stack)
        builder.store(period, wait)
    builder.store(builder.sub(builder.load(wait), I64(1)), wait)


def stack_or_empty(builder: Builder, lines: Value) -> Value:
    """For an argument that may be None."""
    return lines if lines.type == I64.as_pointer() else cgutils.alloca_once_value(builder, I64(0))


@intrinsic
def fetch(_: Any, lines: Type) -> Typed:
    return types.none(lines), lambda _, builder, __, args: emit_fetch(builder, args[0])
