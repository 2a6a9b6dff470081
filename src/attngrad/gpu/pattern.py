"""The pattern of `attngrad.dropout`. A small kernel does the 64-bit hashing, so tiles need only 32-bit arithmetic."""

import triton
import triton.language as tl

from attngrad import dropout
from attngrad.gpu.call import Call, Dropout, Table
from attngrad.gpu.memory import address, matrix_start, program_place

INCREMENT = tl.constexpr(int(dropout.INCREMENT))
MIX_FIRST, MIX_SECOND = tl.constexpr(int(dropout.MIX_FIRST)), tl.constexpr(int(dropout.MIX_SECOND))
DRAW_FIRST, DRAW_SECOND = tl.constexpr(int(dropout.DRAW_FIRST)), tl.constexpr(int(dropout.DRAW_SECOND))


@triton.jit
def absorb(state: tl.tensor, number: tl.tensor) -> tl.tensor:
    x = state + (number.to(tl.uint64) + 1) * INCREMENT
    x = (x ^ (x >> 30)) * MIX_FIRST
    x = (x ^ (x >> 27)) * MIX_SECOND
    return x ^ (x >> 31)


@triton.jit(do_not_specialize=["heads", "entries", "queries", "keys", "query_start", "key_start"])
def hash_tokens(
    words: Dropout,
    seed: Table,
    batch_shape: tl.tuple,
    heads: tl.tensor,
    entries: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    query_start: tl.tensor,
    key_start: tl.tensor,
    size: tl.constexpr,
) -> None:
    """Fills `words`, for so many `queries` and `keys`. Each seed serves so many batch `entries`."""
    length = tl.maximum(queries, keys)
    batch, head, block = program_place(batch_shape, heads, length, size)
    matrix = tl.program_id(0) // tl.cdiv(length, size)
    token = block * size + tl.arange(0, size)
    zero = tl.zeros((), tl.uint64)

    stream = absorb(absorb(zero, tl.load(matrix_start(seed, batch, 0))), matrix // heads % entries)
    row = absorb(absorb(stream, head), token.to(tl.int64) + query_start)
    tl.store(address(words.query_words, batch, head, token, 0), row.to(tl.uint32), token < queries)
    tl.store(address(words.query_words, batch, head, token, 1), (row >> 32).to(tl.uint32), token < queries)
    if matrix == 0:
        word = absorb(zero, token.to(tl.int64) + key_start).to(tl.uint32)
        tl.store(address(words.key_words, batch, 0, token, 0), word, token < keys)


@triton.jit
def drop(call: Call, batch: tl.tuple, head: tl.tensor, query: tl.tensor, key: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """The tile with zeros where dropout removes a weight. What is kept is not yet scaled up."""
    if call.dropout is not None:
        inside = query < call.queries.length
        low = tl.load(address(call.dropout.query_words, batch, head, query, 0), inside, 0)
        high = tl.load(address(call.dropout.query_words, batch, head, query, 1), inside, 0)
        word = tl.load(address(call.dropout.key_words, batch, 0, key, 0), key < call.keys.length, 0)
        x = (low ^ word) * DRAW_FIRST
        number = (x ^ (x >> 16) ^ high) * DRAW_SECOND
        tile = tl.where(number >= tl.cast(call.dropout.threshold, tl.uint32) ^ 0x80000000, tile, 0.0)
    return tile


@triton.jit
def keep_factor(call: Call) -> tl.tensor:
    return 1.0 if call.dropout is None else call.dropout.factor
