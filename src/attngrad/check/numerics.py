"""Sizes of errors and of rounding."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attngrad.arguments import FLOAT_DTYPES


def norm(x: NDArray) -> float:
    length = float(np.linalg.norm(np.ravel(x)))
    return length if 1e-140 < length < 1e140 else float(np.hypot.reduce(np.ravel(x)))  # slow, but no square overflows


def rms(x: NDArray | Sequence[float]) -> float:
    return norm(np.asarray(x)) / math.sqrt(max(np.size(x), 1))


def epsilon(*dtypes: np.dtype) -> float:
    """That of the coarsest float dtype."""
    return max(float(ml_dtypes.finfo(dtype if dtype.name in FLOAT_DTYPES else np.float64).eps) for dtype in dtypes)
