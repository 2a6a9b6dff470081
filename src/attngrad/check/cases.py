"""The inputs that an attention function is tried on, and the smaller inputs that a failing one leads to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

OPTIONS = (
    "causal",
    "scale",
    "window",
    "key_mask",
    "segments",
    "mask",
    "softcap",
    "bias",
    "alibi",
    "sinks",
    "dropout",
    "return_lse",
)
OPTIONS_AND_OFFSET = (*OPTIONS, "q_offset")  # that one is never tried alone
POSITIONAL = ("causal", "window", "alibi")  # the options that depend on where the queries stand
STRIDES = ("swapped axes", "sliced rows", "strided columns", "broadcast dout")
BIAS_GRADIENT = "bias gradient"  # some functions take another path for it, or have none
# A function need not support these, so long as it refuses them with an exception.
FEATURES = (
    "grouped heads",
    "one key head",
    "unequal lengths",
    "unequal head sizes",
    "broadcast tables",
    BIAS_GRADIENT,
    *STRIDES,
)
ODD_LENGTHS = "odd lengths"
EDGES = (1, 2, 3, 15, 17, 31, 33, 63, 65, 127, 129, 257)
DROPOUT = 0.25


@dataclass(frozen=True)
class Case:
    dtype: np.dtype
    layout: str  # the axes that the function has, in its order
    size: int
    value_size: int
    queries: int
    keys: int
    batch: int = 2
    heads: int = 3
    group: int = 1  # query heads to a key head
    traits: frozenset[str] = frozenset()  # options, those FEATURES that are not sizes, "peaked weights" and "long sums"

    def __post_init__(self) -> None:
        for axis, name in ("b", "batch"), ("h", "heads"), ("h", "group"):
            if axis not in self.layout:
                object.__setattr__(self, name, 1)

    def having(self, *traits: str, **changes: Any) -> "Case":
        return replace(self, traits=self.traits.union(traits), **changes)

    def of_length(self, queries: int, keys: int | None = None) -> "Case":
        return replace(self, queries=queries, keys=queries if keys is None else keys)

    @property
    def features(self) -> frozenset[str]:
        shapes = {
            "grouped heads": self.group > 1,
            "one key head": self.group == self.heads > 1,
            "unequal lengths": self.queries != self.keys,
            "unequal head sizes": self.size != self.value_size,
            ODD_LENGTHS: self.queries % 64 > 0 or self.keys % 64 > 0,
        }
        return self.traits.union(name for name, present in shapes.items() if present)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        of_queries, of_keys = (self.batch, self.heads, self.queries), (self.batch, self.heads // self.group, self.keys)
        return {
            "q": (*of_queries, self.size),
            "k": (*of_keys, self.size),
            "v": (*of_keys, self.value_size),
            "dout": (*of_queries, self.value_size),
        }

    def __str__(self) -> str:
        shapes = (f"{name} {tuple(self.shapes[name]['bhld'.index(axis)] for axis in self.layout)}" for name in "qkv")
        options = self._options(np.random.default_rng(0))
        plain = {name for name, value in options.items() if isinstance(value, float | int) or name == "window"}
        traits = (f"{name}={options[name]}" if name in plain else name for name in sorted(self.traits))
        return ", ".join((self.dtype.name, *shapes, *traits))

    def build(self, seed: int) -> dict[str, Any]:
        """q, k, v, dout and the options, as attngrad takes them. Memory is in the function's own layout."""
        rng = np.random.default_rng(seed)
        arrays: dict[str, NDArray] = {
            name: rng.standard_normal(shape, np.float32) for name, shape in self.shapes.items()
        }
        if "peaked weights" in self.traits:
            arrays["q"] *= 4
        if "long sums" in self.traits:  # terms of one sign, so that a narrow running sum outgrows them
            arrays["v"], arrays["dout"] = 1 + arrays["v"] / 4, 1 + arrays["dout"] / 4
        arrays = {name: laid_out(x.astype(self.dtype), self.layout, self.traits) for name, x in arrays.items()}
        if "broadcast dout" in self.traits:  # as after out.sum().backward()
            arrays["dout"] = np.broadcast_to(np.ones((), self.dtype), arrays["dout"].shape)
        return arrays | self._options(rng)

    def _options(self, rng: np.random.Generator) -> dict[str, Any]:
        """Each query keeps a key to see, its anchor: rows that see nothing are among the hard cases."""
        batch, heads, queries, keys = self.batch, self.heads, self.queries, self.keys
        table = (1, 1, queries, keys) if "broadcast tables" in self.traits else (batch, heads, queries, keys)
        local = not self.traits.isdisjoint({"window", "segments"})
        anchors = np.minimum(np.arange(queries), keys - 1) // 2 * 2 * local
        key = np.arange(keys)

        def ids(positions: NDArray) -> NDArray:
            return (positions // 2 * 2 * (2 + np.arange(batch)[:, None]) // keys).astype(np.int32)

        makers = {
            "causal": lambda: True,
            "scale": lambda: round(0.7 * self.size**-0.5, 3),
            "window": lambda: (max(keys // 4, 1), keys // 10),
            "key_mask": lambda: (key < rng.integers(1, max(keys, 2), (batch, 1))) | (key % 2 == 0) & local,
            "segments": lambda: ids(key) if queries == keys else (ids(anchors), ids(key)),
            "mask": lambda: (rng.random(table) < 0.6) | (key == anchors[:, None]),
            "softcap": lambda: 2.0,
            "bias": lambda: rng.standard_normal(table).astype(self.dtype),
            "alibi": lambda: 0.5 ** np.arange(2, heads + 2, dtype=np.float32),
            "sinks": lambda: (1 + rng.standard_normal(heads)).astype(self.dtype),
            "dropout": lambda: DROPOUT,
            "return_lse": lambda: True,
            "q_offset": lambda: (keys - queries) // 2,
        }
        return {name: make() for name, make in makers.items() if name in self.traits}


def laid_out(x: NDArray, layout: str, traits: frozenset[str] = frozenset()) -> NDArray:
    """The same (B, H, L, D) values, stored in the layout's order, and then with the strides that are asked for."""
    order = "".join(axis for axis in "bh" if axis not in layout) + layout
    if "swapped axes" in traits:
        order = order.translate(str.maketrans("hl", "lh") if "h" in layout else str.maketrans("ld", "dl"))
    stored = x.transpose(["bhld".index(axis) for axis in order])
    width = stored.shape[-1]
    columns = slice(width, 2 * width) if "sliced rows" in traits else slice(0, None, 3)
    if traits.isdisjoint({"sliced rows", "strided columns"}):
        view = np.ascontiguousarray(stored)
    else:  # the first is how q, k and v come out of one packed projection
        view = np.zeros((*stored.shape[:-1], 3 * width), x.dtype)[..., columns]
        view[...] = stored
    return view.transpose([order.index(axis) for axis in "bhld"])


def plan(base: Case, options: list[str], sizes: tuple[int, ...], multiple: int) -> list[Case]:
    """Each feature comes alone before it comes with others, so that a refusal or a failure points at one cause."""
    cases = (
        case.of_length(rounded_up(case.queries, multiple), rounded_up(case.keys, multiple))
        for case in _plan(base, options, sizes, multiple)
    )
    return list(dict.fromkeys(cases))


def rounded_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def _plan(base: Case, options: list[str], sizes: tuple[int, ...], multiple: int) -> Iterator[Case]:
    short, slim = base.of_length(max(70, 2 * multiple)), replace(base, batch=1, heads=2)
    alone = [name for name in OPTIONS if name in options]
    causal = ["causal"] if "causal" in options else []
    yield from (base, slim.of_length(135))
    yield short.having("peaked weights")
    yield from (short.having(name) for name in alone)
    learned = [BIAS_GRADIENT] if "bias" in options else []
    yield short.having("bias", *learned) if learned else short
    grouped = replace(short, heads=6, group=3)
    yield from (grouped, replace(short, heads=4, group=4))
    wide, tall = short.of_length(37, 101 + multiple), short.of_length(101 + multiple, 37)
    yield from (wide, tall, short.of_length(1, 19), short.of_length(5, 131), short.of_length(67, 1))
    yield replace(short, value_size=next((size for size in sizes if size != base.size), base.size))
    yield from (replace(slim.of_length(70), size=size, value_size=size) for size in sizes)
    yield from (short.having(kind) for kind in STRIDES)
    for length in EDGES:
        yield from (slim.of_length(length), slim.of_length(length).having(*causal))
    for name in alone:
        yield wide.having(name)
        if name in POSITIONAL and "q_offset" in options:
            yield wide.having(name, "q_offset")
        if name in ("mask", "bias"):
            yield short.having(name, "broadcast tables")
        if name == "bias":
            yield from (case.having(name, *learned) for case in (short.having("broadcast tables"), wide, grouped))
        yield short.having(name, *causal)
    yield from (short.having(*alone), grouped.having(*causal), grouped.having(*alone, *learned, STRIDES[0]))
    single = replace(base, batch=1, heads=1)
    if base.dtype.itemsize == 2:
        yield from (single.having("long sums").of_length(*lengths) for lengths in ((512, 512), (2048, 16), (16, 2048)))
    else:  # here a half-precision sum shows at any length
        yield single.of_length(512)


def reductions(case: Case, sizes: tuple[int, ...], multiple: int) -> Iterator[Case]:
    """Cases that are simpler in one way, the boldest of each kind first."""
    yield replace(case, batch=1)
    yield from (
        replace(case, heads=heads, group=group)
        for heads, group in ((1, 1), (2, 1), (2, 2), (4, 2))
        if heads < case.heads and group <= case.group
    )
    yield from (replace(case, traits=case.traits - {trait}) for trait in sorted(case.traits))
    lengths = sorted(
        {rounded_up(length, multiple) for length in (*range(1, 10), *EDGES, 16, 32, 64, 128, 256, 512, 1024)}
    )
    yield from (case.of_length(length) for length in lengths if length < max(case.queries, case.keys))
    if case.queries != case.keys:
        fewer_queries = [case.of_length(length, case.keys) for length in lengths if length < case.queries]
        fewer_keys = [case.of_length(case.queries, length) for length in lengths if length < case.keys]
        is_wide = case.queries < case.keys
        yield from (smaller for smaller in fewer_queries + fewer_keys if (smaller.queries < smaller.keys) == is_wide)
    yield from (
        replace(case, size=size, value_size=size) for size in sorted(sizes) if size < max(case.size, case.value_size)
    )
