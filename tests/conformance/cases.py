"""Seeded attention calls: a shape, some options and a memory layout, from which the arrays are drawn."""

import math
import zlib
from typing import NamedTuple

import numpy as np

from attngrad.layout import wide_dtype
from tests.conformance.route import map_arrays

LENGTHS = (1, 2, 7, 16, 33, 63, 64, 65, 129, 257, 300)  # on both sides of every tile edge
HEAD_SIZES = (1, 3, 8, 17, 32, 48, 64, 80, 128)


class Shape(NamedTuple):
    batch: tuple[int, ...] = (2,)
    heads: int = 6
    key_heads: int = 3
    queries: int = 70
    keys: int = 83
    key_size: int = 12
    value_size: int = 9

    @property
    def scores(self):
        return math.prod(self.batch) * self.heads * self.queries * self.keys

    def __str__(self):
        return "x".join(map(str, (*self.batch, *self[1:])))


class Case(NamedTuple):
    name: str
    shape: Shape = Shape()
    options: tuple[str, ...] = ()  # keys of OPTIONS
    layouts: tuple[str, ...] = ("dense",)  # keys of LAYOUTS; each array gets one of them

    def build(self, dtype):
        """The arguments of a route: q, k, v, dout and the options. The same for the same name."""
        rng, shape = generator(self.name), self.shape
        rows, keys = (*shape.batch, shape.heads, shape.queries), (*shape.batch, shape.key_heads, shape.keys)
        arguments = {
            "q": (2 * rng.standard_normal((*rows, shape.key_size))).astype(dtype),  # 2 makes the weights peaked
            "k": rng.standard_normal((*keys, shape.key_size)).astype(dtype),
            "v": rng.standard_normal((*keys, shape.value_size)).astype(dtype),
            "dout": rng.standard_normal((*rows, shape.value_size)).astype(dtype),
        }
        if shape.queries != shape.keys:
            arguments["q_offset"] = pick(rng, 0, shape.keys - shape.queries)
        for option in self.options:
            arguments |= OPTIONS[option](rng, shape, np.dtype(dtype))
        return map_arrays(lambda array: LAYOUTS[pick(rng, *self.layouts)](array, rng), arguments)


def generator(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_shape(rng, max_scores=150_000):
    while True:
        queries, key_size, key_heads = pick(rng, *LENGTHS), pick(rng, *HEAD_SIZES), pick(rng, 1, 2, 3)
        shape = Shape(
            batch=pick(rng, (), (1,), (2,), (3,), (2, 3)),
            heads=key_heads * pick(rng, 1, 1, 2, 4),
            key_heads=key_heads,
            queries=queries,
            keys=pick(rng, queries, pick(rng, *LENGTHS)),
            key_size=key_size,
            value_size=pick(rng, key_size, pick(rng, *HEAD_SIZES)),
        )
        if shape.scores <= max_scores:
            return shape


def random_case(number):
    rng = generator(f"case {number}")
    options = tuple(option for option in OPTIONS if rng.random() < 0.22)
    return Case(f"{number}-{'+'.join(options)}", random_shape(rng), options, pick(rng, ("dense",), tuple(LAYOUTS)))


def _score_shape(rng, shape, full=False):
    """A shape that broadcasts to the scores'."""
    sizes = (*shape.batch, shape.heads, shape.queries, shape.keys)
    if full:
        return sizes
    return pick(rng, sizes[-2:], *[tuple(size if rng.random() < 0.6 else 1 for size in sizes) for _ in range(3)])


def _floats(rng, size, dtype):
    """bias, alibi and sinks need not have q's dtype."""
    return rng.standard_normal(size).astype(pick(rng, dtype, wide_dtype(dtype)))


def _documents(rng, shape, length):
    return np.cumsum(rng.random((*shape.batch, length)) < 3 / length, axis=-1).astype(pick(rng, np.int32, np.int64))


def _segments(rng, shape, dtype):
    ids = _documents(rng, shape, shape.queries)
    return {"segments": ids if shape.queries == shape.keys else (ids, _documents(rng, shape, shape.keys))}


def _scattered_segments(rng, shape, dtype):
    ids = np.array([-5, 0, 7])
    return {"segments": tuple(rng.choice(ids, (*shape.batch, length)) for length in (shape.queries, shape.keys))}


def _padding(rng, shape, dtype):
    real = np.arange(shape.keys) < rng.integers(shape.keys + 1, size=(*shape.batch, 1))
    return {"key_mask": pick(rng, real, ~real)}  # on the right or on the left


def _block_mask(rng, shape, dtype):
    """Hides some whole tiles and leaves others whole."""
    blocks = rng.random((shape.queries // 64 + 1, shape.keys // 64 + 1)) < 0.6
    return {"mask": blocks.repeat(64, axis=0).repeat(64, axis=1)[: shape.queries, : shape.keys].copy()}


def _hiding_bias(rng, shape, dtype):
    bias = _floats(rng, _score_shape(rng, shape), dtype)
    bias[rng.random(bias.shape) < 0.3] = -np.inf
    return {"bias": bias}


def _window(rng, shape, dtype):
    return {"window": (pick(rng, 0, 5, 40, 64, 100), pick(rng, None, 0, 3, 70))}


OPTIONS = {
    "scale": lambda rng, shape, dtype: {"scale": pick(rng, 0.37, -0.6, 1.5) / shape.key_size**0.5},
    "causal": lambda rng, shape, dtype: {"causal": True},
    "window": _window,
    "window_ahead": lambda rng, shape, dtype: {"window": (None, pick(rng, 1, 17, 64))},
    "q_offset": lambda rng, shape, dtype: {"causal": True, "q_offset": int(rng.integers(-shape.queries, shape.keys))},
    "own_offsets": lambda rng, shape, dtype: {
        "causal": True,
        "q_offset": rng.integers(-3, shape.keys, (*shape.batch, pick(rng, 1, shape.queries))),
    },
    "padding": _padding,
    "key_mask": lambda rng, shape, dtype: {"key_mask": rng.random((*shape.batch, shape.keys)) < 0.7},
    "segments": _segments,
    "scattered_segments": _scattered_segments,
    "mask": lambda rng, shape, dtype: {"mask": rng.random(_score_shape(rng, shape)) < 0.8},
    "block_mask": _block_mask,
    "softcap": lambda rng, shape, dtype: {"softcap": pick(rng, 0.5, 3.0, 50.0)},
    "bias": lambda rng, shape, dtype: {"bias": _floats(rng, _score_shape(rng, shape), dtype)},
    "full_bias": lambda rng, shape, dtype: {"bias": _floats(rng, _score_shape(rng, shape, full=True), dtype)},
    "hiding_bias": _hiding_bias,
    "alibi": lambda rng, shape, dtype: {"alibi": (0.5 ** rng.uniform(1, 8, shape.heads)).astype(wide_dtype(dtype))},
    "sinks": lambda rng, shape, dtype: {"sinks": _floats(rng, shape.heads, dtype)},
    "dropout": lambda rng, shape, dtype: {"dropout": pick(rng, 0.1, 0.5), "seed": int(rng.integers(2**63))},
    "lse": lambda rng, shape, dtype: {
        "dlse": rng.standard_normal((*shape.batch, shape.heads, shape.queries)).astype(wide_dtype(dtype))
    },
}


def _transposed(array, rng):
    order = rng.permutation(array.ndim)
    return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


def _sliced(array, rng):
    """A view into a larger array, whose other entries would spoil any result that read them."""
    steps = [pick(rng, 1, 2) if array.ndim - axis <= 2 else 1 for axis in range(array.ndim)]
    filler = np.nan if array.dtype.kind in "fV" else 1
    whole = np.full([size * step + 1 for size, step in zip(array.shape, steps, strict=True)], filler, array.dtype)
    view = whole[tuple(slice(1, None, step) for step in steps)]
    view[...] = array
    return view


def _reversed(array, rng):
    axes = tuple(axis for axis in range(array.ndim) if rng.random() < 0.6)
    return np.flip(np.flip(array, axes).copy(), axes)


def _broadcast(array, rng):
    first = array.take([0], axis=rng.integers(array.ndim))
    strides = [step if size > 1 else 0 for step, size in zip(first.strides, first.shape, strict=True)]
    return np.lib.stride_tricks.as_strided(first, array.shape, strides)


def _unaligned(array, rng):
    """Neither the address nor the strides are multiples of the item size."""
    view = np.zeros(array.shape, [("gap", np.uint8), ("item", array.dtype)])["item"]
    view[...] = array
    return view


def _read_only(array, rng):
    return np.broadcast_to(array, array.shape)


LAYOUTS = {
    "dense": lambda array, rng: array,
    "transposed": _transposed,
    "sliced": _sliced,
    "reversed": _reversed,
    "broadcast": _broadcast,
    "unaligned": _unaligned,
    "read_only": _read_only,
}
