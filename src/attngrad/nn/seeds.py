"""The layers' randomness: initial weights, and the seeds of dropout."""

from typing import TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from attngrad.nn.checks import check_count, check_range

Seed: TypeAlias = int | np.random.Generator | None

INITIAL_STD = 0.02  # GPT-2's


def normal(seed: Seed, shape: tuple[int, ...], std: float, dtype: DTypeLike) -> NDArray:
    """Initial weights. One seed gives the same numbers, but for rounding, in every dtype."""
    check_range("std", std)
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * std).astype(dtype, copy=False)


def dropout_seeds(seed: int | None, count: int) -> list[int]:
    """Unrelated seeds for a layer's parts. With none given, NumPy's global generator draws one, as for attention."""
    if seed is None:
        seed = int(np.random.randint(2**63, dtype=np.int64))
    check_count("seed", seed, lowest=0)
    return [(int(seed) * 0x9E3779B97F4A7C15 + part + 1) % (2**61 - 1) for part in range(count)]
