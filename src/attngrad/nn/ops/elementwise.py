"""Formulas in which each number stands alone."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attngrad import dropout as pattern
from attngrad.cpu.compiler import inlined
from attngrad.cpu.host import LANES
from attngrad.cpu.ir.exponential import tanh
from attngrad.cpu.ir.lanes import Lanes, fma, where
from attngrad.cpu.ir.tile import load, pointer_at, store
from attngrad.nn.ops.rows import FLAT_WIDTH, READ, WRITE, NoSettings, row_kernel

_GELU_LINEAR = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def add(x: NDArray, y: NDArray) -> NDArray:
    out = np.empty(x.shape, x.dtype)
    _add(NoSettings(), FLAT_WIDTH, (x, y, out))
    return out


@row_kernel(READ, READ, WRITE)
def _add(settings: NoSettings, row: int, width: int, arrays: Any) -> None:
    x, y, out = arrays
    for at in range(0, width, LANES):
        store(out, at, load(x, at) + load(y, at))


class _Activation(NamedTuple):
    is_gelu: int


def activate(x: NDArray, kind: str) -> NDArray:
    out = np.empty(x.shape, x.dtype)
    _activate(_Activation(kind == "gelu"), FLAT_WIDTH, (x, out))
    return out


@inlined
def _gate(x: Lanes) -> Lanes:
    """GELU is x · gate(x)."""
    return fma(tanh(x * fma(x * x, _GELU_CUBIC, _GELU_LINEAR)), 0.5, 0.5)


@row_kernel(READ, WRITE)
def _activate(settings: _Activation, row: int, width: int, arrays: Any) -> None:
    inputs, out = arrays
    for at in range(0, width, LANES):
        x = load(inputs, at)
        store(out, at, x * _gate(x) if settings.is_gelu else where(x < 0, 0, x))


def activate_backward(dout: NDArray, x: NDArray, kind: str) -> NDArray:
    dx = np.empty(x.shape, x.dtype)
    _activate_backward(_Activation(kind == "gelu"), FLAT_WIDTH, (dout, x, dx))
    return dx


@row_kernel(READ, READ, WRITE)
def _activate_backward(settings: _Activation, row: int, width: int, arrays: Any) -> None:
    dout, inputs, dx = arrays
    for at in range(0, width, LANES):
        x = load(inputs, at)
        if settings.is_gelu:
            gate = _gate(x)
            dgate = gate * (1 - gate) * fma(x * x, 6 * _GELU_CUBIC, 2 * _GELU_LINEAR)
            store(dx, at, load(dout, at) * fma(x, dgate, gate))
        else:
            store(dx, at, where(x <= 0, 0, load(dout, at)))


class _Dropout(NamedTuple):
    seed: int
    threshold: int
    column_words: int  # an address
    factor: float


_absorb, _draw = inlined(pattern.absorb), inlined(pattern.draw)
_COLUMN_WORDS = pattern.absorb(np.zeros(1, np.uint64), np.arange(FLAT_WIDTH, dtype=np.uint64)).astype(np.uint32)


def dropout(x: NDArray, rate: float, seed: int) -> NDArray:
    """Its own backward pass. It hashes as attention's dropout does, so the pattern is the same in every dtype."""
    out = np.empty(x.shape, x.dtype)
    settings = _Dropout(seed, pattern.threshold(rate), _COLUMN_WORDS.ctypes.data, pattern.keep_factor(rate))
    _dropout(settings, FLAT_WIDTH, (x, out))
    return out


@row_kernel(READ, WRITE)
def _dropout(settings: _Dropout, row: int, width: int, arrays: Any) -> None:
    x, out = arrays
    columns, threshold, factor = pointer_at(settings.column_words, np.uint32(0)), settings.threshold, settings.factor
    words = _absorb(_absorb(np.uint64(0), np.uint64(settings.seed)), np.uint64(row))
    for at in range(0, width, LANES):
        numbers = _draw(words, words >> np.uint64(32), load(columns, at))
        store(out, at, where(numbers >= threshold, load(x, at) * factor, 0))
