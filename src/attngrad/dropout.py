"""The dropout pattern, which every back end reproduces bit for bit.

Each (seed, batch entry, head, query) is hashed to two 32-bit words and each key to one. A weight's random number
mixes those three words with two multiplications, so any tile of the pattern can be made alone, in either pass.
"""

import math

import numpy as np
from numpy.typing import NDArray

from attngrad.problem import Problem

# SplitMix64's increment and multipliers (Steele, Lea and Flood, 2014).
INCREMENT = np.uint64(0x9E3779B97F4A7C15)
MIX_FIRST, MIX_SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
# The multipliers of MurmurHash3's 32-bit finaliser.
DRAW_FIRST, DRAW_SECOND = np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


def absorb(state: NDArray[np.uint64], number: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Hash a number into a 64-bit state."""
    x = state + (number + np.uint64(1)) * INCREMENT
    x = (x ^ (x >> np.uint64(30))) * MIX_FIRST
    x = (x ^ (x >> np.uint64(27))) * MIX_SECOND
    return x ^ (x >> np.uint64(31))


def draw(row_low: NDArray[np.uint32], row_high: NDArray[np.uint32], key: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """The random number of one weight, from its row's two words and its key's word."""
    x = (row_low ^ key) * DRAW_FIRST
    return (x ^ (x >> np.uint32(16)) ^ row_high) * DRAW_SECOND


def threshold(rate: float) -> int:
    """A weight is kept when its random number is at least this."""
    return min(round(rate * 2**32), 2**32 - 1)


def keep_factor(rate: float) -> float:
    """What kept weights are multiplied by, so that the expected output is unchanged."""
    return 1 / (1 - rate) if rate < 1 else 0.0


def kept(problem: Problem) -> NDArray[np.bool_]:
    """The whole pattern, (*batch, Hq, Lq, Lk): True where a weight survives."""
    *batch, heads, queries, _ = problem.q.shape
    settings, seed = problem.settings, np.asarray(problem.seed).astype(np.uint64)
    numbered = batch[seed.ndim :]
    entries = np.arange(math.prod(numbered), dtype=np.uint64).reshape(*numbered, 1, 1, 1)
    head = np.arange(heads, dtype=np.uint64)[:, None, None]
    query = np.arange(queries, dtype=np.uint64)[:, None] + np.uint64(settings.query_start)
    key = np.arange(problem.k.shape[-2], dtype=np.uint64) + np.uint64(settings.key_start)

    zero = np.zeros(1, np.uint64)
    stream = absorb(absorb(zero, seed.reshape(seed.shape + (1,) * entries.ndim)), entries)
    row = absorb(absorb(stream, head), query)
    row_low, row_high = row.astype(np.uint32), (row >> np.uint64(32)).astype(np.uint32)
    numbers = draw(row_low, row_high, absorb(zero, key).astype(np.uint32))
    return np.broadcast_to(numbers >= threshold(settings.dropout), (*batch, heads, queries, len(key)))
