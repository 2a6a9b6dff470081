"""The score function that every pass shares.

`query` and `key` are token numbers, one a column and the other a row, so a tile may lie either way round.
"""

import triton
import triton.language as tl

from attngrad.arguments import MAX_LENGTH
from attngrad.gpu.arithmetic import tanh, widen
from attngrad.gpu.call import Call, Side, Table
from attngrad.gpu.memory import address, matrix_start

MAX_OFFSET = tl.constexpr(MAX_LENGTH)


@triton.jit
def per_token(table: Table, side: Side, batch: tl.tuple, token: tl.tensor) -> tl.tensor:
    return tl.load(address(table, batch, 0, token, 0), token < side.length, 0)


@triton.jit
def per_head(table: Table, batch: tl.tuple, head: tl.tensor) -> tl.tensor:
    return widen(tl.load(matrix_start(table, batch, head)))


@triton.jit
def per_score(
    table: Table, call: Call, batch: tl.tuple, head: tl.tensor, query: tl.tensor, key: tl.tensor
) -> tl.tensor:
    inside = (query < call.queries.length) & (key < call.keys.length)
    return tl.load(address(table, batch, head, query, key), inside, 0)


@triton.jit
def is_real(side: Side, batch: tl.tuple, token: tl.tensor) -> tl.tensor:
    """Whether each token exists and is not padding."""
    return token < side.length if side.real is None else per_token(side.real, side, batch, token) != 0


@triton.jit
def position(side: Side, batch: tl.tuple, token: tl.tensor) -> tl.tensor:
    place = token + side.start
    if side.offsets is not None:
        offset = per_token(side.offsets, side, batch, token).to(tl.int64)
        place += tl.minimum(tl.maximum(offset, -MAX_OFFSET), MAX_OFFSET).to(tl.int32)
    return place


@triton.jit
def visibility(call: Call, batch: tl.tuple, head: tl.tensor, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    # Bounds for each query leave one comparison a score. They are written so that nothing passes 2³¹.
    place, last = position(call.queries, batch, query), call.keys.length - 1
    if call.queries.after is not None:
        last = place + tl.minimum(last - place, call.queries.after)
    visible = key <= tl.where(query < call.queries.length, last, -1)
    if call.queries.before is not None:
        visible &= key >= place - tl.minimum(place, call.queries.before)
    if call.keys.real is not None:
        visible &= is_real(call.keys, batch, key)
    if call.keys.ids is not None:
        query_ids = per_token(call.queries.ids, call.queries, batch, query)
        visible &= query_ids == per_token(call.keys.ids, call.keys, batch, key)
    if call.mask is not None:
        visible &= per_score(call.mask, call, batch, head, query, key) != 0
    return visible


@triton.jit
def worth_computing(call: Call, batch: tl.tuple, head: tl.tensor, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    """A mask may hide whole tiles inside a span. Other calls do without the branch, which stops loads running ahead."""
    return True if call.mask is None else tl.max(visibility(call, batch, head, query, key).to(tl.int32)) > 0


@triton.jit
def score(
    call: Call,
    batch: tl.tuple,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    masked: tl.constexpr,
    products: tl.tensor,
) -> tl.tuple:
    """The scores of a tile of q·k, and the soft cap's derivative. Only a `masked` tile has hidden scores."""
    scores, slope = products * call.scale, 1.0
    if call.softcap is not None:
        squashed = tanh(scores, call.q.pointer.dtype.element_ty)
        scores, slope = squashed * call.softcap, tl.fma(-squashed, squashed, 1.0)
    if call.bias is not None:
        scores += widen(per_score(call.bias, call, batch, head, query, key))
    if call.alibi is not None:
        distance = tl.abs(key - position(call.queries, batch, query)).to(tl.float32)
        scores = tl.fma(-per_head(call.alibi, batch, head), distance, scores)
    if masked:
        scores = tl.where(visibility(call, batch, head, query, key), scores, float("-inf"))
    return scores, slope


@triton.jit
def product_scale(call: Call) -> tl.tensor:
    """The derivative of a score with respect to q·k, apart from the soft cap's slope."""
    return call.scale if call.softcap is None else call.scale * call.softcap
