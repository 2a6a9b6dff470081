"""The reference on a call too large for whole tables: a few queries of a few heads at a time."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attngrad import dropout
from attngrad.check.oracle import expectations
from attngrad.problem import Problem
from attngrad.reference.accuracy import Expected

Index = tuple[slice, ...]


def expectations_in_blocks(arguments: Mapping[str, Any], problem: Problem, scores: int) -> dict[str, Expected]:
    """What `expectations` gives, but for "lse", from blocks of about so many scores. `problem` is the same call."""
    arrays = problem._asdict() | {"out": arguments["dout"].reshape(*problem.q.shape[:-1], -1)}
    names = [name for name in ("out", "q", "k", "v", "bias", "sinks") if arrays[name] is not None]
    values = {name: np.zeros(arrays[name].shape) for name in names}
    allowances: dict[str, dict[tuple[int, ...], float]] = {name: defaultdict(float) for name in names}

    for rows in _runs(problem.q.shape[-2], _height(problem, scores)):
        kept = _kept(problem, rows)
        for *batch, key_heads in _head_blocks(problem, scores // (rows.stop - rows.start)):
            places = _places(problem, tuple(batch), key_heads, rows)
            keep = None if kept is None else kept[places["q"][:-1]] * dropout.keep_factor(problem.settings.dropout)
            expected = expectations({**arguments, **_block(problem, arrays, places)}, keep)
            for name, total in values.items():
                index = _within(total, places[name])
                total[index] += expected[name].value.reshape(total[index].shape)
                allowances[name][tuple(part.start for part in index)] += expected[name].allowance

    # Allowances for the same entries have been added. Those for different entries combine as norms do.
    shapes = {name: np.shape(arguments["dout" if name == "out" else name]) for name in names}
    return {
        name: Expected(values[name].reshape(shapes[name]), math.hypot(*allowances[name].values())) for name in names
    }


def _runs(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _group(problem: Problem) -> int:
    return problem.q.shape[-3] // problem.k.shape[-3]


def _height(problem: Problem, scores: int) -> int:
    """As many queries as fit, since each block passes over all of its keys and values."""
    keys = problem.k.shape[-2]
    height = scores // (_group(problem) * keys)
    if problem.settings.dropout:  # its table spans all heads: keep that to one block's size, or about q's and k's
        height = min(height, max(scores // (math.prod(problem.q.shape[:-2]) * keys), problem.q.shape[-1]))
    return max(height, 1)


def _head_blocks(problem: Problem, scores_a_row: int) -> Iterator[Index]:
    """Slices of the batch axes and the key heads."""
    room, runs = scores_a_row // (_group(problem) * problem.k.shape[-2]), []
    for length in reversed(problem.k.shape[:-2]):
        runs.append(_runs(length, max(room, 1)))
        room //= length
    return itertools.product(*reversed(runs))


def _kept(problem: Problem, rows: slice) -> NDArray[np.bool_] | None:
    """Of all heads at once, as the pattern depends on each one's place in the whole call."""
    if not problem.settings.dropout:
        return None
    settings = problem.settings._replace(query_start=rows.start)
    return dropout.kept(problem._replace(q=problem.q[..., rows, :], settings=settings))


def _places(problem: Problem, batch: Index, key_heads: slice, rows: slice) -> dict[str, Index]:
    """Where a block lies along the leading axes of each array."""
    heads = slice(key_heads.start * _group(problem), key_heads.stop * _group(problem))
    return {
        **dict.fromkeys(("q", "out", "bias", "mask"), (*batch, heads, rows)),
        **dict.fromkeys(("k", "v"), (*batch, key_heads)),
        **dict.fromkeys(("sinks", "alibi"), (*batch, heads)),
        **dict.fromkeys(("query_ids", "offsets"), (*batch, rows)),
        **dict.fromkeys(("key_ids", "key_mask"), batch),
    }


def _within(array: NDArray, place: Index) -> Index:
    """An axis that is broadcast belongs to every block."""
    return tuple(slice(0, 1) if size == 1 else part for size, part in zip(array.shape, place, strict=False))


def _block(problem: Problem, arrays: Mapping[str, Any], places: Mapping[str, Index]) -> dict[str, Any]:
    """The arguments in which a block differs from the whole call."""
    block = {name: x[_within(x, place)] for name, place in places.items() if (x := arrays[name]) is not None}
    block |= {name: block[name].ravel() for name in ("sinks", "alibi") if name in block}
    block["dout"] = block.pop("out")
    block["q_offset"] = problem.settings.q_offset + places["q"][-1].start
    if "offsets" in block:
        block["q_offset"] += block.pop("offsets").astype(np.int64)
    if "query_ids" in block:
        block["segments"] = block.pop("query_ids"), block.pop("key_ids")
    return block
