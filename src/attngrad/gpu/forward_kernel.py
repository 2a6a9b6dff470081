"""The forward pass: each program owns a block of queries and walks over its keys, with a running softmax."""

import triton
import triton.language as tl

from attngrad.gpu.arithmetic import LOWEST, exp, matmul, narrow
from attngrad.gpu.call import Call, Table
from attngrad.gpu.memory import address, load_rows, padded, program_place, store_rows
from attngrad.gpu.pattern import drop, keep_factor
from attngrad.gpu.scores import is_real, per_head, score, worth_computing
from attngrad.gpu.spans import plan_walk, tile_tokens


@triton.jit
def query_block(call: Call, size: tl.constexpr) -> tl.tuple:
    """This program's place. Late blocks go first: under a causal mask they are the longest jobs."""
    batch, head, block = program_place(call.batch_shape, call.heads, call.queries.length, size)
    return batch, head, tl.cdiv(call.queries.length, size) - 1 - block


@triton.jit
def load_keys(call: Call, batch: tl.tuple, head: tl.tensor, keys: tl.tensor, masked: tl.constexpr) -> tl.tuple:
    """The k and v that a query head reads. Padding is zeros, whatever it holds."""
    real = is_real(call.keys, batch, keys) if masked else None
    k = load_rows(call.k, batch, head // call.group, keys, real, call.key_size)
    return k, load_rows(call.v, batch, head // call.group, keys, real, call.value_size)


@triton.jit
def attend(
    call: Call,
    out: Table,
    wide_out: Table | None,
    statistics: Table,
    lse: Table | None,
    spans: Table | None,
    size: tl.constexpr,
    step: tl.constexpr,
) -> None:
    batch, head, block = query_block(call, size)
    queries = block * size + tl.arange(0, size)
    inside = queries < call.queries.length
    q = load_rows(call.q, batch, head, queries, inside, call.key_size)
    largest, total = tl.full([size], LOWEST, tl.float32), tl.zeros([size], tl.float32)
    weighted = tl.zeros([size, padded(call.value_size)], tl.float32)

    walk = plan_walk(call.queries, call.keys, spans, batch, head, block, size, step)
    for masked in tl.static_range(2):
        for turn in range(walk.masked_tiles if masked else walk.clear_tiles):
            keys = tile_tokens(walk, turn, masked, step)
            query, key = queries[:, None], keys[None, :]
            if not masked or worth_computing(call, batch, head, query, key):
                k, v = load_keys(call, batch, head, keys, masked)
                scores, _ = score(call, batch, head, query, key, masked, matmul(q, tl.trans(k), None, call.tf32))
                new_largest = tl.maximum(largest, tl.max(scores, 1))
                weights, shrink = exp(scores - new_largest[:, None]), exp(largest - new_largest)
                largest, total = new_largest, tl.fma(total, shrink, tl.sum(weights, 1))
                kept = narrow(drop(call, batch, head, query, key, weights), v.dtype)
                weighted = matmul(kept, v, weighted * shrink[:, None], call.tf32)

    factor = tl.full([size], keep_factor(call), tl.float32)
    if call.sinks is not None:  # last, or a large sink would push the weights under float16's range
        sink = per_head(call.sinks, batch, head)
        with_sink = tl.maximum(largest, sink)
        factor *= exp(largest - with_sink)
        largest, total = with_sink, total * exp(largest - with_sink) + exp(sink - with_sink)
    result = tl.where(total[:, None] == 0, 0.0, weighted * tl.div_rn(factor, total)[:, None])

    store_rows(out, batch, head, queries, inside, call.value_size, result)
    if wide_out is not None:
        store_rows(wide_out, batch, head, queries, inside, call.value_size, result)
    tl.store(address(statistics, batch, head, queries, 0), largest, inside)
    tl.store(address(statistics, batch, head, queries, 1), total, inside)
    if lse is not None:
        tl.store(address(lse, batch, head, queries, 0), largest + tl.log(total), inside)
