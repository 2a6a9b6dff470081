"""The backward pass. Each gradient tile has one owner, which sums it in a fixed order, so results repeat bit for bit.

`query_gradients` runs first, and leaves three numbers for each query that the other kernels read.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attngrad.gpu.arithmetic import LOG2_E, exp, matmul, narrow
from attngrad.gpu.call import Call, Table
from attngrad.gpu.forward_kernel import load_keys, query_block
from attngrad.gpu.memory import address, load_rows, program_place, store_rows, unravel
from attngrad.gpu.pattern import drop, keep_factor
from attngrad.gpu.scores import is_real, per_head, product_scale, score, visibility, worth_computing
from attngrad.gpu.spans import plan_walk, tile_tokens


class Rows(NamedTuple):
    """What softmax's backward needs to know about each query."""

    largest: tl.tensor
    normaliser: tl.tensor  # 1 / total for float32 inputs; for the others its log2, which rides in the exponent free
    mean: tl.tensor  # dO·O - dlse


@triton.jit
def load_row_terms(call: Call, terms: Table, batch: tl.tuple, head: tl.tensor, query: tl.tensor) -> Rows:
    inside = query < call.queries.length
    return Rows(
        tl.load(address(terms, batch, head, query, 0), inside, 0.0),
        tl.load(address(terms, batch, head, query, 1), inside, 0.0),
        tl.load(address(terms, batch, head, query, 2), inside, 0.0),
    )


@triton.jit
def load_queries(
    call: Call, dout: Table, batch: tl.tuple, head: tl.tensor, queries: tl.tensor, wanted: tl.tensor | None
) -> tl.tuple:
    q = load_rows(call.q, batch, head, queries, wanted, call.key_size)
    return q, load_rows(dout, batch, head, queries, wanted, call.value_size)


@triton.jit
def sees_something(call: Call, terms: Table, batch: tl.tuple, head: tl.tensor, queries: tl.tensor) -> tl.tensor:
    """A query that sees nothing takes no part, whatever its q and dout hold. Its `largest` is marked as infinite."""
    largest = tl.load(address(terms, batch, head, queries, 0), queries < call.queries.length, float("inf"))
    return largest != float("inf")


@triton.jit
def softmax(call: Call, rows: Rows, scores: tl.tensor) -> tl.tensor:
    """The weights A, as the forward pass ended with them."""
    if call.q.pointer.dtype.element_ty == tl.float32:
        weights = exp(scores - rows.largest) * rows.normaliser
    else:
        weights = tl.exp2(tl.fma(scores - rows.largest, LOG2_E, rows.normaliser))
    return weights


@triton.jit
def softmax_backward(call: Call, rows: Rows, weights: tl.tensor, dweights: tl.tensor) -> tl.tensor:
    """dS = A * (dA - dO·O). `dweights` is dA before dropout scales up what it keeps."""
    return weights * tl.fma(dweights, keep_factor(call), -rows.mean)


@triton.jit
def query_gradients(
    call: Call,
    out: Table,
    statistics: Table,
    dout: Table,
    dlse: Table | None,
    terms: Table,
    dq: Table,
    dsinks: Table | None,
    spans: Table | None,
    size: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """Each program owns a block of queries. It fills their `terms`, dq and shares of `dsinks`."""
    batch, head, block = query_block(call, size)
    queries = block * size + tl.arange(0, size)
    inside = queries < call.queries.length
    q, do = load_queries(call, dout, batch, head, queries, inside)

    total = tl.load(address(statistics, batch, head, queries, 1), inside, 0.0)
    blind = total == 0
    largest = tl.where(blind, float("inf"), tl.load(address(statistics, batch, head, queries, 0), inside, 0.0))
    inverse = tl.div_rn(1.0, tl.where(blind, 1.0, total))
    normaliser = inverse if q.dtype == tl.float32 else tl.log2(inverse)
    # The order of this sum follows the strides, and a float32 `out` has q's. In float64 the order leaves no trace.
    wide: tl.constexpr = tl.float64 if q.dtype == tl.float32 else tl.float32
    o = load_rows(out, batch, head, queries, inside, call.value_size)
    mean = tl.sum(do.to(wide) * o.to(wide), 1).to(tl.float32)
    if dlse is not None:
        mean -= tl.load(address(dlse, batch, head, queries, 0), inside, 0.0).to(tl.float32)
    mean = tl.where(blind, 0.0, mean)
    tl.store(address(terms, batch, head, queries, 0), largest, inside)
    tl.store(address(terms, batch, head, queries, 1), normaliser, inside)
    tl.store(address(terms, batch, head, queries, 2), mean, inside)
    if dsinks is not None:  # a sink has no value, so its dA is 0
        sink_weight = exp(per_head(call.sinks, batch, head) - largest) * inverse
        tl.store(address(dsinks, batch, head, queries, 0), -sink_weight * mean, inside)

    rows = Rows(largest[:, None], normaliser[:, None], mean[:, None])
    dq_sum = tl.zeros(q.shape, tl.float32)
    walk = plan_walk(call.queries, call.keys, spans, batch, head, block, size, step)
    for masked in tl.static_range(2):
        for turn in range(walk.masked_tiles if masked else walk.clear_tiles):
            keys = tile_tokens(walk, turn, masked, step)
            query, key = queries[:, None], keys[None, :]
            if not masked or worth_computing(call, batch, head, query, key):
                k, v = load_keys(call, batch, head, keys, masked)
                scores, slope = score(call, batch, head, query, key, masked, matmul(q, tl.trans(k), None, call.tf32))
                weights = softmax(call, rows, scores)
                dweights = drop(call, batch, head, query, key, matmul(do, tl.trans(v), None, call.tf32))
                dscores = softmax_backward(call, rows, weights, dweights)
                dq_sum = matmul(narrow(dscores * slope, k.dtype), k, dq_sum, call.tf32)
    dq_sum = tl.where(blind[:, None], 0.0, dq_sum * product_scale(call))
    store_rows(dq, batch, head, queries, inside, call.key_size, dq_sum)


@triton.jit
def key_gradients(
    call: Call,
    dout: Table,
    terms: Table,
    dk: Table,
    dv: Table,
    dbias: Table | None,
    key_heads: tl.tensor,
    spans: Table | None,
    size: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """Each program owns a block of keys. It fills dk, dv and, for each query head, `dbias`: dS summed over queries.

    Tiles are transposed here, keys down and queries across, so that A and dS feed the next product from registers.
    """
    batch, key_head, block = program_place(call.batch_shape, key_heads, call.keys.length, size)
    keys = block * size + tl.arange(0, size)
    inside, real = keys < call.keys.length, is_real(call.keys, batch, keys)
    k = load_rows(call.k, batch, key_head, keys, real, call.key_size)
    v = load_rows(call.v, batch, key_head, keys, real, call.value_size)
    dk_sum, dv_sum = tl.zeros(k.shape, tl.float32), tl.zeros(v.shape, tl.float32)

    for member in range(call.group):
        head = key_head * call.group + member
        dbias_sum = tl.zeros([size], tl.float32)
        walk = plan_walk(call.keys, call.queries, spans, batch, head, block, size, step)
        for masked in tl.static_range(2):
            for turn in range(walk.masked_tiles if masked else walk.clear_tiles):
                queries = tile_tokens(walk, turn, masked, step)
                query, key = queries[None, :], keys[:, None]
                if not masked or worth_computing(call, batch, head, query, key):
                    if call.bias is not None or (masked and spans is not None):
                        wanted = sees_something(call, terms, batch, head, queries)
                    else:  # a window alone leaves the queries that see nothing outside every span
                        wanted = (queries >= walk.begin) & (queries < walk.end) if masked else None
                    q, do = load_queries(call, dout, batch, head, queries, wanted)
                    products = matmul(k, tl.trans(q), None, call.tf32)
                    scores, slope = score(call, batch, head, query, key, masked, products)
                    rows = load_row_terms(call, terms, batch, head, query)
                    weights = softmax(call, rows, scores)
                    dweights = drop(call, batch, head, query, key, matmul(v, tl.trans(do), None, call.tf32))
                    kept = narrow(drop(call, batch, head, query, key, weights), do.dtype)
                    dv_sum = matmul(kept, do, dv_sum, call.tf32)
                    dscores = softmax_backward(call, rows, weights, dweights)
                    dk_sum = matmul(narrow(dscores * slope, q.dtype), q, dk_sum, call.tf32)
                    if dbias is not None:
                        dbias_sum += tl.sum(dscores, 1)
        if dbias is not None:
            tl.store(address(dbias, batch, head, keys, 0), tl.where(real, dbias_sum, 0.0), inside)

    # Clear tiles did not mask this block's padding, which spoils only its own rows.
    dk_sum = tl.where(real[:, None], dk_sum * product_scale(call), 0.0)
    dv_sum = tl.where(real[:, None], dv_sum * keep_factor(call), 0.0)
    store_rows(dk, batch, key_head, keys, inside, call.key_size, dk_sum)
    store_rows(dv, batch, key_head, keys, inside, call.value_size, dv_sum)


@triton.jit
def bias_gradients(
    call: Call,
    dout: Table,
    terms: Table,
    dbias: Table,
    shape: tl.tuple,
    heads: tl.tensor,
    shared_shape: tl.tuple,
    shared_heads: tl.tensor,
    sharers: tl.tensor,
    spans: Table | None,
    size: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """Each program owns a tile of `dbias`, which has this batch `shape` and these `heads`.

    It sums dS over the `sharers`, the batch entries and heads that the bias is broadcast to.
    """
    key_tiles = tl.cdiv(call.keys.length, step)
    own_batch, own_head, tile = program_place(shape, heads, tl.cdiv(call.queries.length, size) * key_tiles, 1)
    block, first_key = tile // key_tiles, tile % key_tiles * step
    queries, keys = block * size + tl.arange(0, size), first_key + tl.arange(0, step)
    query, key = queries[:, None], keys[None, :]
    dbias_sum = tl.zeros([size, step], tl.float32)

    for sharer in range(sharers):
        shared_batch = unravel(sharer // shared_heads, shared_shape)
        batch: tl.tuple = ()
        for axis in tl.static_range(len(shape)):
            batch += (own_batch[axis] + shared_batch[axis],)
        head = own_head + sharer % shared_heads
        walk = plan_walk(call.queries, call.keys, spans, batch, head, block, size, step)
        if (first_key < walk.end) & (first_key + step > walk.begin):
            q, do = load_queries(call, dout, batch, head, queries, sees_something(call, terms, batch, head, queries))
            k, v = load_keys(call, batch, head, keys, True)
            scores, _ = score(call, batch, head, query, key, True, matmul(q, tl.trans(k), None, call.tf32))
            rows = load_row_terms(call, terms, batch, head, query)
            dweights = drop(call, batch, head, query, key, matmul(do, tl.trans(v), None, call.tf32))
            dscores = softmax_backward(call, rows, softmax(call, rows, scores), dweights)
            dbias_sum += tl.where(visibility(call, batch, head, query, key), dscores, 0.0)

    inside = (query < call.queries.length) & (key < call.keys.length)
    tl.store(address(dbias, own_batch, own_head, query, key), narrow(dbias_sum, dbias.pointer.dtype.element_ty), inside)
