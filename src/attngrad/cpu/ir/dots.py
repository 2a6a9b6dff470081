"""C = factor · A Bᵀ with depth along the lanes, for a B with too few rows to fill them: a few queries, many keys."""

import itertools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from attngrad.cpu.host import LANES
from attngrad.cpu.ir.emit import (
    I64,
    Builder,
    Type,
    Typed,
    Value,
    broadcast,
    load_vector,
    multiply_add,
    row_at,
    shuffle,
    store_vector,
)
from attngrad.cpu.ir.prefetch import emit_fetch, stack_or_empty
from attngrad.cpu.ir.product import ROW_MULTIPLE, SHAPE


def _sum_each(builder: Builder, vectors: list[Value]) -> Value:
    """Lane i of the result is the sum of vector i."""
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [builder.fadd(*(shuffle(builder, x, y, range(n, 2 * LANES, 2)) for n in (0, 1))) for x, y in pairs]
    return vectors[0]


def _emit(builder: Builder, values: list[Value], width: int) -> None:
    c, a, b = (cgutils.unpack_tuple(builder, tile, 2) for tile in values[:3])
    rows, depth, columns = cgutils.unpack_tuple(builder, values[3])
    element, lines = values[4].type, stack_or_empty(builder, values[5])
    height, zero = min(LANES // width, ROW_MULTIPLE), ir.Constant(ir.VectorType(element, LANES), None)

    def at(tile: list[Value], first_row: Value, row: int, column: Value) -> Value:
        return builder.gep(row_at(builder, tile[0], builder.add(first_row, I64(row)), tile[1]), [column])

    with (
        cgutils.for_range_slice(builder, I64(0), rows, I64(height)) as (row, _),
        cgutils.for_range_slice(builder, I64(0), columns, I64(width)) as (column, _),
    ):
        totals = [cgutils.alloca_once_value(builder, zero) for _ in range(height * width)]
        with cgutils.for_range_slice(builder, I64(0), depth, I64(LANES)) as (step, _):
            with builder.if_then(builder.icmp_signed("==", builder.urem(step, I64(256 // height)), I64(0))):
                emit_fetch(builder, lines)  # about one line for each that is read, which keeps memory busy throughout
            left = [load_vector(builder, at(a, row, r, step), element, LANES) for r in range(height)]
            right = [load_vector(builder, at(b, column, r, step), element, LANES) for r in range(width)]
            for (x, y), total in zip(itertools.product(left, right), totals, strict=True):
                builder.store(multiply_add(builder, x, y, builder.load(total)), total)
        sums = _sum_each(builder, [builder.load(total) for total in totals])
        sums = builder.fmul(sums, broadcast(builder, values[4], LANES))
        for r in range(height):
            own = shuffle(builder, sums, sums, range(r * width, (r + 1) * width))
            store_vector(builder, at(c, row, r, column), own)


@intrinsic
def set_dot_products(_: Any, c: Type, a: Type, b: Type, shape: Type, factor: Type, lines: Type) -> Typed:
    """As `set_product`, but B is not transposed. Depth is rounded up to LANES, and columns past one to 4."""

    def lower(_: Any, builder: Builder, __: Any, values: list[Value]) -> None:
        with builder.if_else(builder.icmp_signed("==", builder.extract_value(values[3], 2), I64(1))) as (one, several):
            with one:
                _emit(builder, values, 1)
            with several:
                _emit(builder, values, 4)

    return types.none(c, a, b, SHAPE, c.dtype, lines), lower
