"""Reading and writing tables. Offsets are 64-bit, except within a matrix that is small enough."""

import triton
import triton.language as tl

from attngrad.gpu.arithmetic import narrow
from attngrad.gpu.call import Table


@triton.jit
def unravel(flat: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """The index along each axis of the entry with this number."""
    index: tl.tuple = ()
    for axis in tl.static_range(len(shape) - 1, 0, -1):
        index = (flat % shape[axis],) + index  # noqa: RUF005 (Triton has no unpacking)
        flat = flat // shape[axis]
    return (flat,) + index  # noqa: RUF005


@triton.jit
def program_place(batch_shape: tl.tuple, heads: tl.tensor, length: tl.tensor, size: tl.constexpr) -> tl.tuple:
    """This program's batch index, head and block of tokens. Neighbours share a head, and so its place in the cache."""
    blocks = tl.cdiv(length, size)
    matrix = tl.program_id(0) // blocks
    return unravel(matrix // heads, batch_shape), matrix % heads, tl.program_id(0) % blocks


@triton.jit
def matrix_start(table: Table, batch: tl.tuple, head: tl.tensor) -> tl.tensor:
    pointer = table.pointer + tl.cast(head, tl.int64) * table.head
    for axis in tl.static_range(len(batch)):
        pointer += tl.cast(batch[axis], tl.int64) * table.batch[axis]
    return pointer


@triton.jit
def address(table: Table, batch: tl.tuple, head: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    start = matrix_start(table, batch, head)
    return start + tl.cast(column, table.index_type) * table.column + tl.cast(row, table.index_type) * table.row


@triton.constexpr_function
def padded(size: int) -> int:
    """A tile's sides are powers of two, and tensor cores need 16."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def load_rows(
    table: Table, batch: tl.tuple, head: tl.tensor, rows: tl.tensor, wanted: tl.tensor | None, size: tl.constexpr
) -> tl.tensor:
    """Rows of `size` numbers, padded with zeros. Rows that are not `wanted` are zeros; None wants them all."""
    columns = tl.arange(0, padded(size))[None, :]
    pointers = address(table, batch, head, rows[:, None], columns)
    if wanted is not None:
        values = tl.load(pointers, wanted[:, None] & (columns < size), 0.0)
    elif size < padded(size):
        values = tl.load(pointers, columns < size, 0.0)
    else:
        values = tl.load(pointers)
    return values


@triton.jit
def store_rows(
    table: Table,
    batch: tl.tuple,
    head: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    size: tl.constexpr,
    values: tl.tensor,
) -> None:
    columns = tl.arange(0, padded(size))[None, :]
    pointers = address(table, batch, head, rows[:, None], columns)
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), wanted[:, None] & (columns < size))
