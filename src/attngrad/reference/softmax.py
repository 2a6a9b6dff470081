"""Softmax along the last axis, and the two ways to send a gradient back through it."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def softmax(z: ArrayLike) -> NDArray:
    """p = exp(z) / sum(exp(z)). A score of -inf gets no weight, and a row of nothing else gives zeros."""
    z = np.asarray(z)
    largest, total = row_statistics(z)
    return np.exp(z - largest) / np.where(total == 0, 1, total)


def row_statistics(z: NDArray) -> tuple[NDArray, NDArray]:
    """Each row's largest score, and its sum of exp(score - largest).

    Adding one number to every score changes nothing, so we subtract the largest, and exp cannot overflow.
    """
    z = z.astype(np.result_type(z, np.float32), copy=False)
    largest = z.max(axis=-1, keepdims=True, initial=np.finfo(z.dtype).min)
    return largest, np.exp(z - largest).sum(axis=-1, keepdims=True)


def softmax_jacobian(p: ArrayLike) -> NDArray:
    """J[i, j] = ∂p[i]/∂z[j] = p[i] (δ[i, j] - p[j]). The long way back is dz = dp @ J.

    Each row sums to 0, because raising every score alike moves no weight. When one weight is near 1, all of J is
    near 0: a saturated softmax passes almost no gradient.
    """
    p = np.asarray(p)
    return p[..., :, None] * (np.eye(p.shape[-1], dtype=p.dtype) - p[..., None, :])


def softmax_backward(p: ArrayLike, dp: ArrayLike) -> NDArray:
    """The short way back, dz = p ⊙ (dp - dp·p), which is dp @ J without building J.

    dp·p is the weighted mean of dp. A score's gradient is its weight times how far its dp lies above that mean.
    """
    p, dp = np.asarray(p), np.asarray(dp)
    return p * (dp - (dp * p).sum(axis=-1, keepdims=True))
