"""Attention, softmax and LayerNorm with planted faults. They are written apart from the catalogue that names them."""

from typing import NamedTuple

import numpy as np

from attngrad.reference import softmax


class Planted(NamedTuple):
    forward: object
    inputs: dict
    backward: object


def weights(q, k, causal=True, shift=0):
    scores = q @ np.repeat(k, q.shape[1] // k.shape[1], axis=1).mT * q.shape[-1] ** -0.5
    return softmax(np.where(np.tri(*scores.shape[-2:], shift, dtype=bool) | (not causal), scores, -np.inf))


def attention_forward(q, k, v):
    return weights(q, k) @ np.repeat(v, q.shape[1] // v.shape[1], axis=1)


def half_sum(terms):
    total = np.zeros(terms[0].shape, np.float16)
    for term in terms:
        total += term
    return total.astype(terms[0].dtype)


def attention_backward(fault, dout, q, k, v):
    group, scale = q.shape[1] // k.shape[1], q.shape[-1] ** -0.5
    A = weights(q, k, fault != "mask ignored", int(fault == "mask off by one"))
    K, V = np.repeat(k, group, axis=1), np.repeat(v, group, axis=1)
    dA = dout @ V.mT
    dS = A * (dA - (dA * A).sum(axis=-2 if fault == "row term on the wrong axis" else -1, keepdims=True))
    dS = {"diagonal only": A * (1 - A) * dA, "no row term": A * dA}.get(fault, dS)
    dS = dS * {"no scale": 1, "scale twice": scale**2}.get(fault, scale)
    dq = dS @ K
    dk = (dS if fault == "dS not transposed" else dS.mT) @ q
    dv = (A if fault == "A not transposed" else A.mT) @ dout
    whole = q.shape[2] // 16 * 16 or q.shape[2] // 4 * 4
    if fault == "last query tile lost":
        dk, dv = dS[:, :, :whole].mT @ q[:, :, :whole], A[:, :, :whole].mT @ dout[:, :, :whole]
    if fault == "dv summed in half precision":
        dv = half_sum([A[:, :, i, :, None] * dout[:, :, i, None] for i in range(q.shape[2])])
    dk, dv = (x.reshape(*k.shape[:2], group, *x.shape[2:]) for x in (dk, dv))
    dk, dv = (x[:, :, -1] if fault == "groups overwritten" else x.sum(axis=2) for x in (dk, dv))
    if fault == "dk and dv swapped":
        dk, dv = dv, dk
    if fault == "one row of dq lost":
        dq[1, 2, -3] = 0
    if fault == "last row of dk lost":
        dk[0, 1, -1] = 0
    if fault == "one head of dv 2% high":
        dv[1, 0] *= 1.02
    return {
        "q": dq * {"dq zero": 0, "dq 2% high": 1.02}.get(fault, 1),
        "k": dk * (0.98 if fault == "dk 2% low" else 1),
        "v": dv,
    }


def softmax_backward(fault, dout, z):
    p = softmax(z)
    dz = p * (dout - (dout * p).sum(axis=0 if fault == "sum on the wrong axis" else -1, keepdims=True))
    if fault == "one row lost":
        dz[2] = 0
    return {"z": {"diagonal only": p * (1 - p) * dout, "sign reversed": -dz, "2% high": 1.02 * dz}.get(fault, dz)}


def normalised(x):
    deviation = np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)
    return (x - x.mean(axis=-1, keepdims=True)) / deviation, deviation


def norm_backward(fault, dout, x, gain, shift):
    unit, deviation = normalised(x)
    dunit = dout if fault == "gain left out of dx" else dout * gain
    mean_term = dunit.mean(axis=-1, keepdims=True) * (fault != "no mean term")
    variance_term = unit * (dunit * unit).mean(axis=-1, keepdims=True) * (fault != "no variance term")
    dx = (dunit - mean_term - variance_term) / deviation
    if fault == "one row of dx lost":
        dx[-1] = 0
    dgain = (dout * (x if fault == "dgain from raw x" else unit))[: -1 if fault == "dgain skips a row" else None].sum(
        axis=0
    )
    dshift = dout.mean(axis=0) if fault == "dshift averaged" else dout.sum(axis=0)
    return {"x": dx * (1.02 if fault == "dx 2% high" else 1), "gain": dgain, "shift": dshift}


# (function, fault): the inputs whose gradients it spoils, and its diagnosis if it has one
FAULTS = {
    ("attention", "no scale"): ("q k", "scale-missing"),
    ("attention", "scale twice"): ("q k", "scale-twice"),
    ("attention", "dS not transposed"): ("k", "dk-not-transposed"),
    ("attention", "A not transposed"): ("v", "dv-not-transposed"),
    ("attention", "diagonal only"): ("q k", "jacobian-diagonal"),
    ("attention", "row term on the wrong axis"): ("q k", "row-term-axis"),
    ("attention", "no row term"): ("q k", "row-term-missing"),
    ("attention", "mask ignored"): ("q k v", "mask-ignored"),
    ("attention", "mask off by one"): ("q k v", "mask-misaligned"),
    ("attention", "groups overwritten"): ("k v", "groups-overwritten"),
    ("attention", "last query tile lost"): ("k v", "partial-tile"),
    ("attention", "dk and dv swapped"): ("k v", "gradients-swapped"),
    ("attention", "dv summed in half precision"): ("v", "half-precision-sum"),
    ("attention", "dq zero"): ("q", "zero"),
    ("attention", "dq 2% high"): ("q", "constant-factor"),
    ("attention", "dk 2% low"): ("k", "constant-factor"),
    ("attention", "one head of dv 2% high"): ("v", None),
    ("attention", "one row of dq lost"): ("q", None),
    ("attention", "last row of dk lost"): ("k", None),
    ("softmax", "diagonal only"): ("z", "jacobian-diagonal"),
    ("softmax", "sum on the wrong axis"): ("z", "row-term-axis"),
    ("softmax", "sign reversed"): ("z", "constant-factor"),
    ("softmax", "2% high"): ("z", "constant-factor"),
    ("softmax", "one row lost"): ("z", None),
    ("layer norm", "no mean term"): ("x", None),
    ("layer norm", "no variance term"): ("x", None),
    ("layer norm", "gain left out of dx"): ("x", None),
    ("layer norm", "dx 2% high"): ("x", "constant-factor"),
    ("layer norm", "one row of dx lost"): ("x", None),
    ("layer norm", "dgain from raw x"): ("gain", None),
    ("layer norm", "dgain skips a row"): ("gain", None),
    ("layer norm", "dshift averaged"): ("shift", "constant-factor"),
}
FUNCTIONS = {
    "attention": (attention_forward, attention_backward),
    "softmax": (softmax, softmax_backward),
    "layer norm": (lambda x, gain, shift: normalised(x)[0] * gain + shift, norm_backward),
}


def shapes(function, large):
    """The first input has 30,000 entries when large."""
    length, size, rows, width = (75, 50, 300, 100) if large else (5, 3, 4, 7)
    return {
        "attention": {"q": (2, 4, length, size), "k": (2, 2, length, size), "v": (2, 2, length, size)},
        "softmax": {"z": (rows, width)},
        "layer norm": {"x": (rows, width), "gain": (width,), "shift": (width,)},
    }[function]


def plant(function, fault, dtype, large, seed=0):
    """With `fault` None, the backward pass is right."""
    rng = np.random.default_rng(seed)
    inputs = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes(function, large).items()}
    forward, backward = FUNCTIONS[function]
    return Planted(forward, inputs, lambda dout, **inputs: backward(fault, dout, **inputs))
