"""A tiled attention kernel in the manner of FlashAttention, into which one fault can be planted."""

import numpy as np

TILE = 32


def tiled(fault=None, bottom_right=True):
    """(forward, backward). Sums are wide, and the weights and the saved output are rounded to the inputs' dtype."""

    def prepare(q, k, v, causal, scale, dropout, seed, backward=False):
        wide = np.promote_types(np.float32, q.dtype if q.itemsize > 2 else np.float32)
        group = q.shape[1] // k.shape[1]
        Q, K, V = q.astype(wide), np.repeat(k.astype(wide), group, 1), np.repeat(v.astype(wide), group, 1)
        S = Q @ K.mT * scale
        if causal and not (backward and fault == "mask ignored"):
            flipped = backward and fault == "other alignment"
            offset = k.shape[2] - q.shape[2] if bottom_right != flipped else 0
            S = np.where(np.tri(*S.shape[2:], offset, dtype=bool), S, -np.inf)
        keep = np.ones((), wide)
        if dropout and fault != "dropout does nothing":
            rng = np.random.default_rng(seed + (backward and fault == "new pattern"))
            keep = (rng.random(S.shape) >= dropout).astype(wide) / (1 - dropout)
        return Q, K, V, S, keep

    def forward(q, k, v, causal=False, scale=None, dropout=0.0, seed=0):
        _, _, V, S, keep = prepare(q, k, v, causal, q.shape[-1] ** -0.5 if scale is None else scale, dropout, seed)
        largest = S.max(axis=-1, keepdims=True)
        weights = np.exp(S - largest)
        total = weights.sum(axis=-1, keepdims=True)
        out = (weights * keep).astype(q.dtype).astype(V.dtype) @ V / total
        return out.astype(q.dtype), (largest + np.log(total))[..., 0]

    def backward(dout, q, k, v, out, lse, causal=False, scale=None, dropout=0.0, seed=0):
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        Q, K, V, S, keep = prepare(q, k, v, causal, scale, dropout, seed, backward=True)
        if fault == "strides ignored":
            dout = dout.ravel(order="K").reshape(dout.shape)
        dO, A = dout.astype(Q.dtype), np.exp(S - lse[..., None])
        dA = dO @ V.mT * (np.ones_like(keep) if fault == "dA not dropped" else keep)
        dS = A * (dA - (dO * out.astype(Q.dtype)).sum(axis=-1, keepdims=True))
        dS = (dS * (1 if fault == "no scale" else scale)).astype(q.dtype).astype(Q.dtype)
        dropped = (A * keep).astype(q.dtype).astype(Q.dtype)
        narrow = fault == "narrow sum"
        dq, dk, dv = np.zeros_like(Q), np.zeros_like(K), np.zeros(V.shape, np.float16 if narrow else V.dtype)
        tile = 1 if narrow else TILE
        for start in range(0, q.shape[2] - (tile - 1) * (fault == "partial tile"), tile):
            rows = np.s_[:, :, start : start + tile]
            dq[rows] = dS[rows] @ K
            dk += dS[rows].mT @ Q[rows]
            dv += dropped[rows].mT @ dO[rows]
        dk, dv = (x.reshape(*k.shape[:2], q.shape[1] // k.shape[1], *x.shape[2:]) for x in (dk, dv))
        dk, dv = (x[:, :, -1] if fault == "groups overwritten" else x.sum(axis=2) for x in (dk, dv))
        return tuple(x.astype(q.dtype) for x in ((dk, dq, dv) if fault == "swapped" else (dq, dk, dv)))

    return forward, backward
