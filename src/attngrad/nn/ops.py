"""The layers' arithmetic. Sums are kept in the wide dtype, and results are rounded once to that of the inputs."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attngrad.layout import wide_dtype


class AdamRule(NamedTuple):
    gradient_scale: float
    beta1: float
    beta2: float
    step_size: float
    square_scale: float
    epsilon: float


def _wide(x: NDArray) -> NDArray:
    return x.astype(wide_dtype(x.dtype), copy=False)


def _rows(x: NDArray) -> NDArray:
    return _wide(x).reshape(-1, x.shape[-1])


def matmul(a: NDArray, b: NDArray, plus: NDArray | None = None) -> NDArray:
    return (_wide(a) @ _wide(b) + (0 if plus is None else _rows(plus))).astype(a.dtype)


def add(x: NDArray, y: NDArray) -> NDArray:
    return x + y


def column_sums(x: NDArray) -> NDArray:
    return _rows(x).sum(axis=0).astype(x.dtype)


def sum_by_id(x: NDArray, ids: NDArray, count: int) -> NDArray:
    sums = np.zeros((count, x.shape[-1]), wide_dtype(x.dtype))
    np.add.at(sums, ids.ravel(), _rows(x))
    return sums.astype(x.dtype)


def _standardise(x: NDArray, epsilon: float) -> tuple[NDArray, NDArray]:
    scale = 1 / np.sqrt(x.var(axis=-1, keepdims=True) + epsilon)
    return (x - x.mean(axis=-1, keepdims=True)) * scale, scale


def layer_norm(x: NDArray, gain: NDArray, bias: NDArray | None, epsilon: float) -> NDArray:
    return (_standardise(_wide(x), epsilon)[0] * _wide(gain) + (0 if bias is None else _wide(bias))).astype(x.dtype)


def layer_norm_backward(dout: NDArray, x: NDArray, gain: NDArray, epsilon: float) -> tuple[NDArray, NDArray]:
    z, scale = _standardise(_wide(x), epsilon)
    dz = _wide(dout) * _wide(gain)
    dx = scale * (dz - dz.mean(axis=-1, keepdims=True) - z * (dz * z).mean(axis=-1, keepdims=True))
    return dx.astype(x.dtype), column_sums(_wide(dout) * z).astype(x.dtype)


def _gate(x: NDArray) -> NDArray:
    return (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2


def activate(x: NDArray, kind: str) -> NDArray:
    return (_wide(x) * (_gate(_wide(x)) if kind == "gelu" else x > 0)).astype(x.dtype)


def activate_backward(dout: NDArray, x: NDArray, kind: str) -> NDArray:
    x, gate = _wide(x), _gate(_wide(x))
    slope = gate + x * gate * (1 - gate) * 2 * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x)
    return (_wide(dout) * (slope if kind == "gelu" else x > 0)).astype(dout.dtype)


def dropout(x: NDArray, rate: float, seed: int) -> NDArray:
    return np.where(np.random.default_rng(seed).random(x.shape) >= rate, _wide(x) / (1 - rate), 0).astype(x.dtype)


def _log_softmax(logits: NDArray) -> NDArray:
    shifted = _rows(logits) - _rows(logits).max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def cross_entropy(logits: NDArray, targets: NDArray) -> NDArray:
    targets = targets.ravel()
    return np.where(targets >= 0, -_log_softmax(logits)[np.arange(len(targets)), np.maximum(targets, 0)], 0)


def cross_entropy_backward(scale: float, logits: NDArray, targets: NDArray) -> NDArray:
    column = targets.reshape(-1, 1)
    dlogits = scale * (np.exp(_log_softmax(logits)) - (column == np.arange(logits.shape[-1])))
    return np.where(column >= 0, dlogits, 0).astype(logits.dtype).reshape(logits.shape)


def sum_of_squares(x: NDArray) -> float:
    return float(np.square(x.astype(np.float64)).sum())


def adamw(
    weights: NDArray, master: NDArray, gradient: NDArray, mean: NDArray, square: NDArray, rule: AdamRule, shrink: float
) -> None:
    gradient = _wide(gradient) * rule.gradient_scale
    mean[...] = rule.beta1 * mean + (1 - rule.beta1) * gradient
    square[...] = rule.beta2 * square + (1 - rule.beta2) * gradient**2
    master[...] = master * shrink - rule.step_size * mean / (np.sqrt(square * rule.square_scale) + rule.epsilon)
    weights[...] = master
