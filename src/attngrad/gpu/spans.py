"""Which tiles a block of tokens visits, and which of those need no masking.

A block of one side (`own`) meets the tokens [begin, end) of the other, and all of it sees all of the clear part,
[clear_begin, clear_end). A window gives these by arithmetic. When arrays hide keys, `find_spans` reads them once
for all heads and leaves the four numbers in a table.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from attngrad.gpu.call import Side, Table
from attngrad.gpu.memory import address, program_place
from attngrad.gpu.scores import is_real, per_token, position

FAR = tl.constexpr(2**63 - 1)


class Walk(NamedTuple):
    """A span in tokens, and the same in tiles."""

    begin: tl.tensor
    end: tl.tensor
    first_tile: tl.tensor
    first_clear_tile: tl.tensor
    clear_tiles: tl.tensor
    masked_tiles: tl.tensor


@triton.jit
def window_span(own: Side, other: Side, first: tl.tensor, last: tl.tensor) -> tl.tuple:
    """The span of tokens at positions `first` to `last`, if the other side has no offsets."""
    first, last = first.to(tl.int64) - other.start, last.to(tl.int64) - other.start
    begin, end = tl.cast(0, tl.int32), tl.cast(other.length, tl.int32)
    clear_begin, clear_end = begin, end
    if own.before is not None:
        begin, clear_begin = clip(first - own.before, other.length), clip(last - own.before, other.length)
    if own.after is not None:
        end, clear_end = clip(last + own.after + 1, other.length), clip(first + own.after + 1, other.length)
    return begin, end, clear_begin, clear_end


@triton.jit
def clip(token: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(token, 0), length).to(tl.int32)


@triton.jit
def extremes(values: tl.tensor, among: tl.tensor) -> tl.tuple:
    values = values.to(tl.int64)
    return tl.min(tl.where(among, values, FAR)), tl.max(tl.where(among, values, -FAR - 1))


@triton.jit
def find_spans(
    own: Side,
    other: Side,
    mask: Table | None,
    spans: Table,
    batch_shape: tl.tuple,
    heads: tl.tensor,
    size: tl.constexpr,
) -> None:
    """Fills `spans` for blocks of `size` tokens. The `mask` has a row for each of the `own` side."""
    step: tl.constexpr = 1024 if mask is None else 64
    batch, head, block = program_place(batch_shape, heads, own.length, size)
    mine = block * size + tl.arange(0, size)
    real = is_real(own, batch, mine)
    first, last = extremes(position(own, batch, mine), real)
    if own.ids is not None:
        lowest_id, highest_id = extremes(per_token(own.ids, own, batch, mine), real)
    scan_begin, scan_end = 0, tl.cast(other.length, tl.int32)
    if other.offsets is None:
        scan_begin, scan_end, _, _ = window_span(own, other, first, last)
    scan_end = tl.where(first <= last, scan_end, 0)  # a block of padding meets nothing

    # Each lane keeps its own bounds, so the loop needs no reduction along the scan.
    begin, end = tl.full([step], other.length, tl.int32), tl.zeros([step], tl.int32)
    clear_begin, clear_end, clear_count = begin, end, end
    for chunk in range(scan_begin // step, tl.cdiv(scan_end, step)):
        theirs = chunk * step + tl.arange(0, step)
        met = is_real(other, batch, theirs)  # perhaps, by one of the block
        clear = met  # surely, by all of it
        place = position(other, batch, theirs)
        if own.before is not None:
            met, clear = met & (place >= first - own.before), clear & (place >= last - own.before)
        if own.after is not None:
            met, clear = met & (place <= last + own.after), clear & (place <= first + own.after)
        if own.ids is not None:
            ids = per_token(other.ids, other, batch, theirs).to(tl.int64)
            met &= (ids >= lowest_id) & (ids <= highest_id)
            clear &= (ids == lowest_id) & (ids == highest_id)
        if mask is not None:
            wanted = real[:, None] & (theirs < other.length)[None, :]
            shown = tl.load(address(mask, batch, head, mine[:, None], theirs[None, :]), wanted, 0) != 0
            viewers = tl.sum(shown.to(tl.int32), 0)
            met, clear = met & (viewers > 0), clear & (viewers == tl.sum(real.to(tl.int32)))
        begin, end = tl.where(met, tl.minimum(begin, theirs), begin), tl.where(met, theirs + 1, end)
        clear_begin = tl.where(clear, tl.minimum(clear_begin, theirs), clear_begin)
        clear_end, clear_count = tl.where(clear, theirs + 1, clear_end), clear_count + clear.to(tl.int32)

    unbroken = tl.sum(clear_count) == tl.max(clear_end) - tl.min(clear_begin)
    span = tl.min(begin), tl.max(end), tl.min(clear_begin), tl.where(unbroken, tl.max(clear_end), 0)
    for column in tl.static_range(4):
        tl.store(address(spans, batch, head, block, column), span[column])


@triton.jit
def plan_walk(
    own: Side,
    other: Side,
    spans: Table | None,
    batch: tl.tuple,
    head: tl.tensor,
    block: tl.tensor,
    size: tl.constexpr,
    step: tl.constexpr,
) -> Walk:
    """How a block of `size` tokens crosses its span in tiles of `step`."""
    if spans is None:
        last = tl.minimum(block * size + size, own.length) - 1
        begin, end, clear_begin, clear_end = window_span(own, other, block * size + own.start, last + own.start)
    else:
        row = address(spans, batch, head, block, 0)
        begin, end, clear_begin, clear_end = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
    tiles = tl.where(begin < end, tl.cdiv(end, step) - begin // step, 0)
    first_clear_tile = tl.cdiv(clear_begin, step)
    clear_tiles = tl.maximum(clear_end // step - first_clear_tile, 0)
    return Walk(begin, end, begin // step, first_clear_tile, clear_tiles, tiles - clear_tiles)


@triton.jit
def tile_tokens(walk: Walk, turn: tl.tensor, masked: tl.constexpr, step: tl.constexpr) -> tl.tensor:
    """The tokens of a clear tile, or of a masked one. Those lie on both sides of the clear ones."""
    if masked:
        tile = walk.first_tile + turn
        tile += tl.where(tile >= walk.first_clear_tile, walk.clear_tiles, 0)
    else:
        tile = walk.first_clear_tile + turn
    return tile * step + tl.arange(0, step)
