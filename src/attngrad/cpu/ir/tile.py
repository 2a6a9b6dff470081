"""`Tile`: rows of numbers in memory. `tile[row, column]` is the lanes that start there, `tile[row]` a row's pointer."""

import operator
from typing import Any, TypeAlias

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, make_attribute_wrapper, models, register_model

from attngrad.cpu.host import LANES
from attngrad.cpu.ir.emit import (
    I64,
    Builder,
    Type,
    Typed,
    Value,
    define_operator,
    dtype_of,
    load_vector,
    shuffle,
    store_vector,
)
from attngrad.cpu.ir.lanes import LanesType, as_lanes

Tile: TypeAlias = Any
Pointer: TypeAlias = Any  # Numba's own: `pointer[index]` is one number


class TileType(types.Type):
    def __init__(self, dtype: Type, transposed: bool = False) -> None:
        self.dtype, self.transposed = dtype, transposed
        super().__init__(f"Tile({dtype}){'.T' * transposed}")


@register_model(TileType)
class _TileModel(models.StructModel):
    def __init__(self, manager: Any, kind: TileType) -> None:
        super().__init__(manager, kind, [("data", types.CPointer(kind.dtype)), ("pitch", types.int64)])


make_attribute_wrapper(TileType, "pitch", "pitch")
_INDEX = types.UniTuple(types.int64, 2)


def _element(builder: Builder, tile: Value, row: Value, column: Value) -> Value:
    data, pitch = cgutils.unpack_tuple(builder, tile, 2)
    return builder.gep(data, [builder.add(builder.mul(row, pitch), column)])


def _load(builder: Builder, pointer: Value) -> Value:
    return load_vector(builder, pointer, pointer.type.pointee, LANES)


def _set_lanes(context: Any, builder: Builder, signature: Any, values: list[Value]) -> Value:
    lanes = as_lanes(context, builder, values[2], signature.args[2], signature.args[0].dtype)
    store_vector(builder, _element(builder, values[0], *cgutils.unpack_tuple(builder, values[1])), lanes)
    return context.get_dummy_value()


define_operator(
    operator.getitem,
    lambda tile, _: LanesType(tile.dtype)(tile, _INDEX),
    lambda _, builder, __, args: _load(builder, _element(builder, args[0], *cgutils.unpack_tuple(builder, args[1]))),
    (TileType, types.BaseTuple),
)
define_operator(
    operator.getitem,
    lambda tile, _: types.CPointer(tile.dtype)(tile, types.int64),
    lambda _, builder, __, args: _element(builder, args[0], args[1], I64(0)),
    (TileType, types.Integer),
)
define_operator(
    operator.setitem,
    lambda tile, _, value: types.none(tile, _INDEX, value),
    _set_lanes,
    (TileType, types.BaseTuple, LanesType),
    (TileType, types.BaseTuple, types.Number),
)


@intrinsic
def pointer_at(_: Any, address: Type, like: Type) -> Typed:
    """A pointer to numbers of the dtype of `like`."""
    result = types.CPointer(dtype_of(like))
    return result(types.int64, like), lambda c, builder, _, args: builder.inttoptr(args[0], c.get_value_type(result))


@intrinsic
def address_of(_: Any, pointer: Type) -> Typed:
    return types.int64(pointer), lambda _, builder, __, args: builder.ptrtoint(args[0], I64)


@intrinsic
def size_of(_: Any, like: Type) -> Typed:
    return types.int64(like), lambda *_: I64(dtype_of(like).bitwidth // 8)


@intrinsic
def tile_of(_: Any, pointer: Type, pitch: Type) -> Typed:
    """Rows that start `pitch` numbers apart."""
    signature = TileType(pointer.dtype)(pointer, types.int64)
    return signature, lambda _, builder, __, args: cgutils.make_anonymous_struct(builder, args)


@intrinsic
def part(_: Any, tile: Type, row: Type, column: Type) -> Typed:
    """tile[row:, column:]."""

    def lower(_: Any, builder: Builder, __: Any, values: list[Value]) -> Value:
        return builder.insert_value(values[0], _element(builder, *values), 0)

    return tile(tile, types.int64, types.int64), lower


@intrinsic
def transposed(_: Any, tile: Type) -> Typed:
    """For the left side of a product, which reads the same memory down its columns."""
    return TileType(tile.dtype, transposed=True)(tile), lambda _, __, ___, args: args[0]


@intrinsic
def load(_: Any, pointer: Type, index: Type) -> Typed:
    signature = LanesType(pointer.dtype)(pointer, types.int64)
    return signature, lambda _, builder, __, args: _load(builder, builder.gep(args[0], [args[1]]))


@intrinsic
def store(_: Any, pointer: Type, index: Type, lanes: Type) -> Typed:
    def lower(context: Any, builder: Builder, _: Any, values: list[Value]) -> None:
        vector = as_lanes(context, builder, values[2], lanes, pointer.dtype)
        store_vector(builder, builder.gep(values[0], [values[1]]), vector)

    return types.none(pointer, types.int64, lanes), lower


@intrinsic
def transpose_square(_: Any, target: Type, source: Type) -> Typed:
    """Transpose the first LANES × LANES numbers of one tile into another, or into itself."""

    def lower(_: Any, builder: Builder, __: Any, values: list[Value]) -> None:
        rows = [_load(builder, _element(builder, values[1], I64(row), I64(0))) for row in range(LANES)]
        bit = LANES // 2
        while bit:  # each round swaps one bit of the row index with the same bit of the column index
            upper = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
            lower = [LANES + lane if lane & bit else lane + bit for lane in range(LANES)]
            rows = [shuffle(builder, rows[r & ~bit], rows[r | bit], lower if r & bit else upper) for r in range(LANES)]
            bit //= 2
        for row, vector in enumerate(rows):
            store_vector(builder, _element(builder, values[0], I64(row), I64(0)), vector)

    return types.none(target, source), lower
