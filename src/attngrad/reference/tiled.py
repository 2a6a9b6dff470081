"""What the fused kernels do, for one head with no options: the same results, with no L×L table.

Two facts make that possible. A row's weights can be rebuilt from its scores and two numbers, its largest score and
its sum. And the row term dA·A, which seems to need the whole row, equals dO·O:

    dA·A = Σⱼ (dO·Vⱼ) Aⱼ = dO · Σⱼ Aⱼ Vⱼ = dO·O
"""

import numpy as np
from numpy.typing import NDArray


def tiles(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def tiled_forward(Q: NDArray, K: NDArray, V: NDArray, tile: int = 64) -> tuple[NDArray, NDArray, NDArray]:
    """O (Lq, Dv), and each row's largest score and sum (Lq, 1): with the inputs, all that backward needs."""
    scale = Q.shape[1] ** -0.5
    O = np.zeros((len(Q), V.shape[1]))
    largest, total = np.full((len(Q), 1), -np.inf), np.zeros((len(Q), 1))
    for i in tiles(len(Q), tile):
        for j in tiles(len(K), tile):
            S = Q[i] @ K[j].T * scale
            new_largest = np.maximum(largest[i], S.max(axis=1, keepdims=True))
            shrink = np.exp(largest[i] - new_largest)  # what was summed so far, restated for the new maximum
            weights = np.exp(S - new_largest)
            largest[i] = new_largest
            total[i] = total[i] * shrink + weights.sum(axis=1, keepdims=True)
            O[i] = O[i] * shrink + weights @ V[j]
    return O / total, largest, total


def tiled_backward(
    dO: NDArray, Q: NDArray, K: NDArray, V: NDArray, O: NDArray, largest: NDArray, total: NDArray, tile: int = 64
) -> tuple[NDArray, NDArray, NDArray]:
    """dQ, dK and dV. Each tile of A is recomputed, used and forgotten."""
    scale = Q.shape[1] ** -0.5
    dQ, dK, dV = np.zeros(Q.shape), np.zeros(K.shape), np.zeros(V.shape)
    row_term = (dO * O).sum(axis=1, keepdims=True)
    for i in tiles(len(Q), tile):
        for j in tiles(len(K), tile):
            A = np.exp(Q[i] @ K[j].T * scale - largest[i]) / total[i]
            dV[j] += A.T @ dO[i]
            dS = A * (dO[i] @ V[j].T - row_term[i])
            dQ[i] += dS @ K[j] * scale
            dK[j] += dS.T @ Q[i] * scale
    return dQ, dK, dV
