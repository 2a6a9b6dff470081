"""C = factor · A Bᵀ with depth along the lanes, for an A with too few rows to fill them: a few queries, many keys."""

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
from attngrad.cpu.ir.prefetch import emit_paced_fetch, stack_or_empty
from attngrad.cpu.ir.product import ROW_MULTIPLE, SHAPE


def _sum_each(builder: Builder, vectors: list[Value]) -> Value:
    """Lane i of the result is the sum of vector i."""
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [builder.fadd(*(shuffle(builder, x, y, range(n, 2 * LANES, 2)) for n in (0, 1))) for x, y in pairs]
    return vectors[0]


def _emit(_: Any, builder: Builder, __: Any, values: list[Value]) -> None:
    c, a, b = (cgutils.unpack_tuple(builder, tile, 2) for tile in values[:3])
    rows, depth, columns = cgutils.unpack_tuple(builder, values[3])
    element, lines = values[4].type, stack_or_empty(builder, values[5])
    wait, period = cgutils.alloca_once_value(builder, I64(0)), values[6]
    zero = ir.Constant(ir.VectorType(element, LANES), None)

    def at(tile: list[Value], row: Value, column: Value) -> Value:
        return builder.gep(row_at(builder, tile[0], row, tile[1]), [column])

    with (
        cgutils.for_range_slice(builder, I64(0), columns, I64(ROW_MULTIPLE)) as (column, _),
        cgutils.for_range(builder, rows) as row,
    ):
        totals = [cgutils.alloca_once_value(builder, zero) for _ in range(ROW_MULTIPLE)]
        with cgutils.for_range_slice(builder, I64(0), depth, I64(LANES)) as (step, _):
            emit_paced_fetch(builder, lines, wait, period)
            left = load_vector(builder, at(a, row.index, step), element, LANES)
            for index, total in enumerate(totals):
                right = load_vector(builder, at(b, builder.add(column, I64(index)), step), element, LANES)
                builder.store(multiply_add(builder, left, right, builder.load(total)), total)
        sums = _sum_each(builder, [builder.load(total) for total in totals])
        sums = builder.fmul(sums, broadcast(builder, values[4], LANES))
        store_vector(builder, at(c, row.index, column), shuffle(builder, sums, sums, range(ROW_MULTIPLE)))


@intrinsic
def set_dot_products(_: Any, c: Type, a: Type, b: Type, shape: Type, factor: Type, lines: Type, period: Type) -> Typed:
    """As `set_product`, but B is not transposed. Depth is rounded up to LANES, and columns to ROW_MULTIPLE.

    It fetches a batch of `lines` once in `period` steps. A step is a vector of A times ROW_MULTIPLE of B.
    """
    return types.none(c, a, b, SHAPE, c.dtype, lines, types.int64), _emit
