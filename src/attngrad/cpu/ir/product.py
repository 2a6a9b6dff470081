"""The tile product, C (rows × columns) from A (rows × depth) and B (depth × columns), which is most of all the work.

A few rows of C stay in registers while depth is walked: each step loads vectors of B and broadcasts numbers of A, so A
may be `transposed` for free. `shape` is (rows, depth, columns). Columns are rounded up to LANES and rows to as much as
ROW_MULTIPLE, so the tiles need that room.

With `paired`, each float32 of A and B holds two bfloat16 that are neighbours in depth, and the CPU's dot-product
instruction does two steps at once. `depth` still counts single numbers. `lines` is the stack of prefetch.py, if any.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from attngrad.cpu.host import HAS_BFLOAT16_DOT, LANES, REGISTER_BYTES, REGISTERS
from attngrad.cpu.ir.emit import (
    F32,
    I64,
    Builder,
    Type,
    Typed,
    Value,
    broadcast,
    call,
    load_vector,
    multiply_add,
    row_at,
    shuffle,
    store_vector,
)
from attngrad.cpu.ir.prefetch import emit_fetch, stack_or_empty

ROW_MULTIPLE = 8
# Rows of C to hold, by its width in registers: enough sums to hide their latency, with registers left for B.
_ROWS_BY_WIDTH = {4: 4, 3: 8, 2: 8, 1: 8} if REGISTERS == 32 else {3: 4, 2: 4, 1: 8}
SHAPE = types.UniTuple(types.int64, 3)


class _BFloat16Type(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat16Type(), 2 * LANES)


class _Arguments(NamedTuple):
    c: Value
    c_pitch: Value
    a: Value
    a_pitch: Value
    a_step: Value
    b: Value
    b_pitch: Value
    rows: Value
    depth: Value
    columns: Value
    factor: Value
    adding: Value
    row_factors: Value  # what the old rows of C are multiplied by when adding; null for 1
    lines: Value


def _dot_pairs(builder: Builder, x: Value, y: Value, total: Value) -> Value:
    x, y = builder.bitcast(x, _PAIRS), builder.bitcast(y, _PAIRS)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, x, y)


def _emit_panel(builder: Builder, args: _Arguments, column: Value, width: int, step: Callable[..., Value]) -> None:
    """All rows of C, in the `width` registers from `column` on."""
    element, height = args.factor.type, _ROWS_BY_WIDTH[width]
    count = REGISTER_BYTES // (4 if element == F32 else 8)
    zero = ir.Constant(ir.VectorType(element, count), None)

    def spread(pointer: Value) -> Value:
        return broadcast(builder, builder.load(pointer), count)

    with cgutils.for_range_slice(builder, I64(0), args.rows, I64(height)) as (first_row, _):
        emit_fetch(builder, args.lines)
        a, c = row_at(builder, args.a, first_row, args.a_pitch), row_at(builder, args.c, first_row, args.c_pitch)
        columns = [builder.add(column, I64(register * count)) for register in range(width)]
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in columns] for _ in range(height)]
        with cgutils.for_range(builder, args.depth) as loop:
            a_column, b = row_at(builder, a, loop.index, args.a_step), row_at(builder, args.b, loop.index, args.b_pitch)
            right = [load_vector(builder, builder.gep(b, [offset]), element, count) for offset in columns]
            for row, row_sums in enumerate(sums):
                left = spread(row_at(builder, a_column, I64(row), args.a_pitch))
                for vector, total in zip(right, row_sums, strict=True):
                    builder.store(step(builder, vector, left, builder.load(total)), total)

        factor = broadcast(builder, args.factor, count)

        def finish(combine: Callable[[Value, Value, int], Value]) -> None:
            for row, row_sums in enumerate(sums):
                for offset, total in zip(columns, row_sums, strict=True):
                    target = builder.gep(row_at(builder, c, I64(row), args.c_pitch), [offset])
                    old = load_vector(builder, target, element, count)
                    store_vector(builder, target, combine(builder.load(total), old, row))

        with builder.if_else(args.adding) as (adding, setting):
            with setting:
                finish(lambda new, old, row: builder.fmul(new, factor))
            with adding, builder.if_else(cgutils.is_null(builder, args.row_factors)) as (plain, rescaling):
                with plain:
                    finish(lambda new, old, row: multiply_add(builder, new, factor, old))
                with rescaling:
                    own = builder.gep(args.row_factors, [first_row])
                    factors = [spread(builder.gep(own, [I64(row)])) for row in range(height)]
                    finish(lambda new, old, row: multiply_add(builder, old, factors[row], new))


def _function(module: Any, arguments: _Arguments, paired: bool) -> Value:
    """The product as one function of its module, so that it is compiled once however often it is called."""
    element = arguments.factor.type
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(module, signature, f"attngrad_product_{element}_{paired}")
    if not function.is_declaration:
        return function
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder, args = ir.IRBuilder(function.append_basic_block()), _Arguments(*function.args)
    count, widest = REGISTER_BYTES // (4 if element == F32 else 8), max(_ROWS_BY_WIDTH)
    column = cgutils.alloca_once_value(builder, I64(0))
    choose, done = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(choose)
    builder.position_at_end(choose)
    start = builder.load(column)
    remaining = builder.udiv(builder.sub(args.columns, start), I64(count))
    panels = {width: builder.append_basic_block() for width in _ROWS_BY_WIDTH}
    switch = builder.switch(remaining, panels[widest])
    switch.add_case(0, done)
    switch.add_case(widest + 1, panels[widest - 1])  # a last panel of one register would be slow
    for width, block in panels.items():
        switch.add_case(width, block)
        builder.position_at_end(block)
        _emit_panel(builder, args, start, width, _dot_pairs if paired else multiply_add)
        builder.store(builder.add(start, I64(width * count)), column)
        builder.branch(choose)
    builder.position_at_end(done)
    builder.ret_void()
    return function


def _lowering(adding: bool) -> Callable[..., None]:
    def lower(_: Any, builder: Builder, signature: Any, values: list[Value]) -> None:
        c, a, b = (cgutils.unpack_tuple(builder, tile, 2) for tile in values[:3])
        rows, depth, columns = cgutils.unpack_tuple(builder, values[3])
        factor, paired, lines = values[4:]
        row_factors = ir.Constant(c[0].type, None)
        if isinstance(signature.args[4], types.CPointer):
            factor, row_factors = factor.type.pointee(1), factor
        a_steps = (I64(1), a[1]) if signature.args[1].transposed else (a[1], I64(1))
        columns = builder.and_(builder.add(columns, I64(LANES - 1)), I64(-LANES))
        args = _Arguments._make(
            (
                *c,
                a[0],
                *a_steps,
                *b,
                rows,
                depth,
                columns,
                factor,
                ir.IntType(1)(adding),
                row_factors,
                stack_or_empty(builder, lines),
            )
        )
        if not HAS_BFLOAT16_DOT or factor.type != F32:
            builder.call(_function(builder.module, args, paired=False), args)
            return
        with builder.if_else(paired) as (in_pairs, singly):
            with in_pairs:
                halved = args._replace(depth=builder.lshr(builder.add(depth, I64(1)), I64(1)))
                builder.call(_function(builder.module, args, paired=True), halved)
            with singly:
                builder.call(_function(builder.module, args, paired=False), args)

    return lower


@intrinsic
def set_product(
    _: Any, c: Type, a: Type, b: Type, shape: Type, factor: Type, paired: Type, lines: Type = None
) -> Typed:
    """C = factor · A B."""
    return types.none(c, a, b, SHAPE, c.dtype, types.boolean, lines or types.none), _lowering(adding=False)


@intrinsic
def add_product(
    _: Any, c: Type, a: Type, b: Type, shape: Type, factor: Type, paired: Type, lines: Type = None
) -> Typed:
    """C += factor · A B."""
    return types.none(c, a, b, SHAPE, c.dtype, types.boolean, lines or types.none), _lowering(adding=True)


@intrinsic
def shrink_and_add_product(
    _: Any, c: Type, a: Type, b: Type, shape: Type, row_factors: Type, paired: Type, lines: Type = None
) -> Typed:
    """C[row] = row_factors[row] · C[row] + (A B)[row]."""
    return types.none(c, a, b, SHAPE, row_factors, types.boolean, lines or types.none), _lowering(adding=True)


def _pairing(order: list[int]) -> Callable[..., Value]:
    def lower(_: Any, builder: Builder, __: Any, values: list[Value]) -> Value:
        first, second = values
        if not HAS_BFLOAT16_DOT or first.type.element != F32:  # such a kernel is never asked to pair
            return first
        halves = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _PAIRS, second, first)
        words = builder.bitcast(halves, ir.VectorType(ir.IntType(16), 2 * LANES))
        return builder.bitcast(shuffle(builder, words, words, order), first.type)

    return lower


@intrinsic
def pair_neighbours(_: Any, first: Type, second: Type) -> Typed:
    """The 2 · LANES numbers of two vectors, in order, rounded to bfloat16."""
    return first(first, second), _pairing(list(range(2 * LANES)))


@intrinsic
def pair_lanes(_: Any, first: Type, second: Type) -> Typed:
    """Each lane holds that lane of both vectors, rounded to bfloat16."""
    return first(first, second), _pairing([lane + half for lane in range(LANES) for half in (0, LANES)])
