"""The only place that checks the arguments of an attention call. It reads shapes and dtypes, never array contents."""

import functools
import math
import numbers
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import numpy as np

from attngrad.problem import Array, Problem, Settings

MAX_LENGTH = 2**30  # with offsets held to the same limit, positions and distances fit in 32 bits
MAX_HEAD_SIZE = 2**16
_LARGEST_FLOAT = sys.float_info.max
FLOAT_DTYPES = ("float32", "bfloat16", "float16", "float64")


class Options(TypedDict, total=False):
    """The keyword arguments that define the mathematics of a call; see `attngrad.attention`."""

    scale: float | None
    causal: bool
    window: tuple[int | None, int | None] | None
    q_offset: int | Array | None
    key_mask: Array | None
    segments: Array | tuple[Array, Array] | None
    mask: Array | None
    softcap: float | None
    bias: Array | None
    alibi: Array | None
    sinks: Array | None
    dropout: float
    seed: int | Array | None


class Framework(NamedTuple):
    """What checking needs to know about one array library."""

    array_type: type
    # (name, value, q): an option as an array beside q. Raises TypeError or ValueError if it cannot be one.
    adopt: Callable[[str, Any, Array], Array]
    # (seed, q): Problem.seed from a signed 64-bit integer, an integer array of one entry, or None to draw one.
    make_seed: Callable[[Any, Array], Array]


def _adopt_numpy(name: str, value: Any, q: Array) -> Array:
    if not isinstance(value, np.ndarray | np.generic | list | tuple):
        raise TypeError(f"{name} is a {type_name(value)} but q is a NumPy array; pass arrays of one kind")
    refuse_masked(name, value)
    return np.asarray(value)


def _make_numpy_seed(seed: Any, q: Array) -> Array:
    # The global generator, so that np.random.seed makes a run repeatable.
    return np.asarray(np.random.randint(2**63, dtype=np.int64) if seed is None else seed).astype(np.int64)


NUMPY = Framework(np.ndarray, _adopt_numpy, _make_numpy_seed)


def prepare(
    framework: Framework,
    q: Array,
    k: Array,
    v: Array,
    /,
    *,
    scale: Any = None,
    causal: Any = False,
    window: Any = None,
    q_offset: Any = None,
    key_mask: Any = None,
    segments: Any = None,
    mask: Any = None,
    softcap: Any = None,
    bias: Any = None,
    alibi: Any = None,
    sinks: Any = None,
    dropout: Any = 0.0,
    seed: Any = None,
    **unknown: Any,
) -> Problem:
    """Check a call and bring it into the form that back ends take. Arrays are reshaped, never copied."""
    if unknown:
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"attention has no option {', '.join(map(repr, unknown))}; its options are {known}")
    _check_qkv(framework, q, k, v)
    rank = q.ndim
    if rank == 2:
        q, k, v = q[None], k[None], v[None]
    option = _ArrayOptions(framework, q, k, rank)

    left, right = _window(window)
    if flag("causal", causal):
        right = 0
    offsets = None
    if q_offset is None:
        if (left is not None or right is not None or alibi is not None) and q.shape[-2] != k.shape[-2]:
            raise ValueError(
                f"causal, window and alibi need q_offset when the lengths differ ({q.shape[-2]} queries, "
                f"{k.shape[-2]} keys): 0 aligns top-left, Lk - Lq = {k.shape[-2] - q.shape[-2]} bottom-right"
            )
        q_offset = 0
    elif isinstance(q_offset, framework.array_type | np.ndarray):
        q_offset, offsets = 0, option.offsets(q_offset)
    else:
        q_offset = _integer("q_offset", q_offset, -MAX_LENGTH, MAX_LENGTH)

    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else _real("scale", scale)
    if softcap is not None:
        softcap = _real("softcap", softcap)
        if softcap <= 0:
            raise ValueError(f"softcap is {softcap}; expected a positive number, or None for no cap")
    dropout = _real("dropout", dropout)
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout is {dropout}; expected a probability from 0 to 1")
    if seed is not None:
        seed = option.seed(seed)
    query_ids, key_ids = (None, None) if segments is None else option.segments(segments)
    return Problem(
        Settings(scale, left, right, q_offset, softcap, dropout),
        q,
        k,
        v,
        None if bias is None else option.per_score("bias", bias, "float"),
        None if sinks is None else option.per_head("sinks", sinks),
        None if alibi is None else option.per_head("alibi", alibi),
        None if mask is None else option.per_score("mask", mask, "bool"),
        None if key_mask is None else option.per_token("key_mask", key_mask, "bool", k.shape[-2]),
        query_ids,
        key_ids,
        offsets,
        framework.make_seed(seed, q) if dropout else None,
    )


_numpy_name = functools.lru_cache(str)  # NumPy takes 2 µs to print a dtype


def dtype_name(array: Array) -> str:
    """The name that NumPy, PyTorch and JAX share for an array's dtype."""
    dtype = array.dtype
    return _numpy_name(dtype) if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def type_name(value: Any) -> str:
    kind = type(value)
    return kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return bool(value)


def check_like(name: str, array: Any, shape: tuple[int, ...], owner: str) -> None:
    """Check a NumPy gradient or tangent against the array that it belongs to."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"{name} is a {type_name(array)}; expected a NumPy array")
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; expected that of {owner}, {shape}")
    refuse_masked(name, array)
    _check_dtype(name, array, "float")


def refuse_masked(name: str, array: Any) -> None:
    if isinstance(array, np.ndarray) and type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; hide keys with key_mask or mask")


def _check_qkv(framework: Framework, q: Array, k: Array, v: Array) -> None:
    for name, array in ("q", q), ("k", k), ("v", v):
        if not isinstance(array, framework.array_type):
            expected = "a NumPy array" if name == "q" else f"a {type_name(q)}, like q"
            raise TypeError(f"{name} is a {type_name(array)}; expected {expected}")
        refuse_masked(name, array)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must share a dtype; got {dtype_name(q)}, {dtype_name(k)} and {dtype_name(v)}")
    _check_dtype("q", q, "float")
    fault = _shape_fault(tuple(q.shape), tuple(k.shape), tuple(v.shape))
    if fault:
        raise ValueError(f"{fault} (q: {tuple(q.shape)}, k: {tuple(k.shape)}, v: {tuple(v.shape)})")


def _shape_fault(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> str | None:
    if not len(q) == len(k) == len(v) >= 2:
        return "q, k and v must all be (L, D) or all be (..., heads, L, D), with the same number of axes"
    if q[-1] != k[-1]:
        return f"q has head size {q[-1]} but k has {k[-1]}; their last axes must match"
    if k[-2] != v[-2]:
        return f"k has {k[-2]} keys but v has {v[-2]}; their second-to-last axes must match"
    if not q[:-3] == k[:-3] == v[:-3]:
        return "q, k and v must have the same batch axes, those before (heads, L, D)"
    if len(q) > 2 and k[-3] != v[-3]:
        return f"k has {k[-3]} heads but v has {v[-3]}; their third-to-last axes must match"
    if len(q) > 2 and q[-3] != k[-3] and (k[-3] == 0 or q[-3] % k[-3]):
        return f"q's {q[-3]} heads are not a multiple of k's {k[-3]}; the layout is (..., heads, L, D)"
    if not (1 <= q[-1] <= MAX_HEAD_SIZE and 1 <= v[-1] <= MAX_HEAD_SIZE):
        return f"head sizes (the last axes) must be from 1 to {MAX_HEAD_SIZE:,}"
    if q[-2] > MAX_LENGTH or k[-2] > MAX_LENGTH:
        return f"lengths (the second-to-last axes) must be at most {MAX_LENGTH:,}"
    return None


def _check_dtype(name: str, array: Array, kind: str) -> None:
    dtype = dtype_name(array)
    if kind == "float" and dtype not in FLOAT_DTYPES:
        hint = "; pass a boolean table as mask" if name == "bias" and dtype == "bool" else ""
        raise TypeError(f"{name} has dtype {dtype}; expected one of {', '.join(FLOAT_DTYPES)}{hint}")
    if kind == "bool" and dtype != "bool":
        hint = "; pass an additive mask as bias" if name == "mask" and dtype in FLOAT_DTYPES else ""
        raise TypeError(f"{name} has dtype {dtype}; expected bool, with True where a key is visible{hint}")
    if kind == "integer" and not dtype.startswith(("int", "uint")):
        raise TypeError(f"{name} has dtype {dtype}; expected integers")


def _real(name: str, value: Any) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} is a {type_name(value)}; expected a plain number")
    number: Any = value if isinstance(value, int) else float(value)  # an int may be too large to convert
    if not -_LARGEST_FLOAT <= number <= _LARGEST_FLOAT:
        raise ValueError(f"{name} is {value}; expected a finite number")
    return float(number)


def _integer(name: str, value: Any, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} is a {type_name(value)}; expected an integer")
    if not lowest <= value <= highest:
        raise ValueError(f"{name} is {value}; expected an integer from {lowest:,} to {highest:,}")
    return value if isinstance(value, int) else int(value)


def _window(window: Any) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; expected a pair (left, right), with None for no bound")
    return _window_bound("left", window[0]), _window_bound("right", window[1])


def _window_bound(side: str, bound: Any) -> int | None:
    if bound is None:
        return None
    bound = _integer(f"window's {side} bound", bound, -(2**63), 2**63)
    if bound < 0:
        raise ValueError(f"window's {side} bound is {bound}; expected 0 or more, or None for no bound")
    return None if bound > 2 * MAX_LENGTH else bound  # no key is further than that from any query


class _ArrayOptions:
    """Checks the options that are arrays, and gives each the axes that Problem describes."""

    def __init__(self, framework: Framework, q: Array, k: Array, rank: int) -> None:
        self.framework, self.q, self.k = framework, q, k
        self.rank = rank  # of q as it was passed

    def per_score(self, name: str, value: Any, kind: str) -> Array:
        table = self._adopt(name, value, kind)
        scores = (*self.q.shape[:-1], self.k.shape[-2])
        if table.ndim not in (2, self.rank):
            raise ValueError(
                f"{name} has shape {tuple(table.shape)}; expected 2 axes (Lq, Lk) or as many as q, {self.rank}. "
                "Add axes of size 1 to say which are batch and which is heads"
            )
        return _broadcastable(name, table, scores, "(..., Hq, Lq, Lk)")

    def per_head(self, name: str, value: Any) -> Array:
        values = self._adopt(name, value, "float")
        heads = self.q.shape[-3]
        if tuple(values.shape) != (heads,):
            raise ValueError(f"{name} has shape {tuple(values.shape)}; expected one value a query head, ({heads},)")
        return _with_axes(values, self.q.ndim - 2)

    def per_token(self, name: str, value: Any, kind: str, length: int) -> Array:
        values = self._adopt(name, value, kind)
        expected = (*self.q.shape[:-3], length)
        if values.ndim not in (1, len(expected)) or values.shape[-1] != length:
            raise ValueError(
                f"{name} has shape {tuple(values.shape)}; expected {expected}: the batch axes and the length, "
                "with no head axis"
            )
        return _broadcastable(name, values, expected, "(..., L)")

    def segments(self, segments: Any) -> tuple[Array, Array]:
        queries, keys = self.q.shape[-2], self.k.shape[-2]
        if isinstance(segments, (tuple, list)) and len(segments) == 2 and not isinstance(segments[0], int):
            return (
                self.per_token("segments[0]", segments[0], "integer", queries),
                self.per_token("segments[1]", segments[1], "integer", keys),
            )
        if queries != keys:
            raise ValueError(f"with {queries} queries and {keys} keys, segments must be a pair (query_ids, key_ids)")
        ids = self.per_token("segments", segments, "integer", keys)
        return ids, ids

    def offsets(self, value: Any) -> Array:
        offsets = self._adopt("q_offset", value, "integer")
        expected = (*self.q.shape[:-3], self.q.shape[-2])
        if offsets.ndim not in (0, len(expected)):
            raise ValueError(
                f"q_offset has shape {tuple(offsets.shape)}; expected one integer, or an array with the axes of "
                f"{expected}: the batch axes and the queries, each of full size or 1"
            )
        return _broadcastable("q_offset", offsets, expected, "(..., Lq)")

    def seed(self, value: Any) -> Any:
        if not isinstance(value, self.framework.array_type):
            number = _integer("seed", value, -(2**63), 2**64 - 1)
            return number if number < 2**63 else number - 2**64
        seed: Array = value
        _check_dtype("seed", seed, "integer")
        if seed.ndim:
            raise ValueError(f"seed has shape {tuple(seed.shape)}; expected a single integer")
        return seed

    def _adopt(self, name: str, value: Any, kind: str) -> Array:
        array = self.framework.adopt(name, value, self.q)
        _check_dtype(name, array, kind)
        return array


def _with_axes(array: Array, rank: int) -> Array:
    return array if array.ndim == rank else array[(None,) * (rank - array.ndim)]


def _broadcastable(name: str, array: Array, shape: tuple[int, ...], axes: str) -> Array:
    widened = _with_axes(array, len(shape))
    for size, full in zip(widened.shape, shape, strict=True):
        if size != full and size != 1:
            raise ValueError(f"{name} has shape {tuple(array.shape)}, which does not broadcast to {axes} = {shape}")
    return widened
