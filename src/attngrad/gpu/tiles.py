"""Tile sizes, by kernel, head size and architecture. Nothing is tuned at run time."""

import functools
from typing import NamedTuple

MAX_ROW_BYTES = 1024  # head size 512 in half precision, 256 in float32


class Tiles(NamedTuple):
    size: int  # tokens that a program owns
    step: int  # tokens of the other side that it takes at a time
    warps: int
    stages: int  # tiles in flight from memory


# Each row gives attend, query_gradients and key_gradients for head sizes up to its key.
_HOPPER = {
    64: ((128, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3)),
    128: ((128, 128, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
    256: ((128, 64, 8, 2), (128, 32, 8, 2), (64, 32, 8, 2)),
    512: ((32, 32, 8, 2), (32, 16, 8, 2), (16, 16, 8, 2)),
}
_SMALL_MEMORY = {  # 99 kB of shared memory, as on sm_86, sm_89 and sm_120
    64: ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3)),
    128: ((128, 64, 8, 2), (128, 32, 8, 2), (64, 32, 8, 2)),
    256: ((64, 32, 8, 2), (32, 32, 8, 2), (32, 32, 8, 2)),
    512: ((32, 16, 8, 2), (16, 16, 8, 1), (16, 16, 8, 1)),
}
_AMPERE = _SMALL_MEMORY | {
    128: ((128, 64, 8, 2), (128, 32, 8, 3), (64, 64, 8, 2)),
    256: ((64, 32, 8, 2), (64, 32, 8, 2), (32, 32, 8, 2)),
}
_FLOAT32 = {
    64: ((64, 32, 8, 2), (64, 32, 8, 2), (64, 32, 8, 2)),
    128: ((32, 32, 8, 2), (32, 16, 8, 2), (32, 16, 8, 2)),
    256: ((32, 16, 8, 2), (16, 16, 8, 2), (16, 16, 8, 1)),
}
_HALF_PRECISION = {80: _AMPERE, 90: _HOPPER}
_COLUMNS = {"attend": 0, "query_gradients": 1, "key_gradients": 2, "bias_gradients": 2}


@functools.cache
def choices(kernel: str, architecture: int, itemsize: int, head_size: int, busy: bool) -> tuple[Tiles, ...]:
    """The tiles to use, then smaller ones in case a call's options leave too little shared memory for those.

    A `busy` call has options that need registers of their own in the inner loop.
    """
    rows = _FLOAT32 if itemsize == 4 else _HALF_PRECISION.get(architecture, _SMALL_MEMORY)
    size, step, warps, stages = rows[min(limit for limit in rows if limit >= head_size)][_COLUMNS[kernel]]
    if busy and (size, warps) == (128, 4):
        warps = 8
    elif busy and (kernel, architecture) != ("query_gradients", 90):  # which has registers to spare
        step = max(step // 2, 16)
    ladder = [Tiles(size, step, warps, fewer) for fewer in range(stages, 0, -1)]
    return (*ladder, Tiles(16, 16, 4, 1))
