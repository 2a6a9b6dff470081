"""The built-in cases, and the speed that the project holds itself to on each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from attngrad.bench import machine
from attngrad.bench.cases import Case


class Entry(NamedTuple):
    case: Case
    speedup: float | None = None  # the least speed, as a multiple of PyTorch's
    limit_share: float | None = None  # the least share of the matrix product's rate
    twin: Case | None = None  # a case of our own to compare with, by the time that an operation takes
    twin_cost: float | None = None  # the most that that ratio may be
    overview: bool = False  # part of the default run


class Group(NamedTuple):
    title: str
    entries: list[Entry]
    mean_speedup: float | None = None  # the least geometric mean


_AMD = machine.is_amd()
_LONG_SPEEDUP = 2.5 if _AMD else 1.3


def _float32() -> Group:
    shapes = [
        (8, 8, 128, 64),
        (4, 12, 197, 64),
        (4, 8, 256, 32),
        (2, 8, 512, 128),
        (1, 12, 777, 80),
        (1, 12, 1024, 64),
        (1, 8, 2048, 32),
        (1, 4, 2048, 64),
        (1, 2, 3001, 96),
        (1, 2, 4096, 128),
        (1, 2, 8192, 64),
    ]
    entries = [
        Entry(
            Case(*shape, causal=causal),
            speedup=1.1,
            limit_share=0.95 if shape[2] >= 2048 and not causal else None,
            overview=(shape[2:], causal)
            in (((128, 64), False), ((777, 80), True), ((1024, 64), True), ((2048, 64), False), ((4096, 128), True)),
        )
        for shape in shapes
        for causal in (False, True)
    ]
    return Group("plain float32", entries, _LONG_SPEEDUP)


def _dropout() -> Group:
    entries = []
    for shape in (2, 8, 512, 64), (1, 8, 1024, 64), (1, 4, 2048, 64), (1, 8, 777, 32), (1, 4, 1024, 128):
        for causal in True, False:
            twin, usual = Case(*shape, causal=causal), causal and shape[3] == 64
            overview = usual and shape[2] == 1024
            entries.append(Entry(replace(twin, dropout=0.1), 10 if usual else 3, None, twin, 1.15, overview))
    return Group("dropout", entries)


def _bfloat16() -> Group:
    speedup = 3 if machine.bfloat16_is_avx512() else 1
    entries = [
        Entry(Case(*shape, dtype="bfloat16", causal=causal), speedup, overview=causal and shape[2] == 2048)
        for shape in ((1, 8, 1024, 64), (1, 4, 2048, 64), (1, 2, 3001, 128))
        for causal in (False, True)
    ]
    return Group("half precision", [*entries, Entry(Case(1, 8, 1024, 64, dtype="float16", causal=True))])


def _sparse() -> Group:
    entries = []
    for case in Case(1, 2, 8192, 64, causal=True, window=256), Case(1, 2, 8192, 64, causal=True, documents=512):
        entries.append(Entry(case, 40 if _AMD else 20, overview=True))
        entries.append(Entry(replace(case, sliced_peer=True), overview=True))
    return Group("windows and packed documents", entries)


def _scores() -> Group:
    entries = []
    for shape in (2, 4, 1024, 64), (1, 4, 2048, 64):
        overview = shape[2] == 1024
        entries.append(Entry(Case(*shape, bias=True), 3, overview=overview))
        entries.append(Entry(Case(*shape, causal=True, softcap=50.0), 8, overview=overview))
        entries.append(Entry(Case(*shape, causal=True, sinks=True), 8, overview=overview))
    return Group("learned bias, soft cap and sinks", entries)


def _heads() -> Group:
    entries = [
        Entry(case, _LONG_SPEEDUP, twin=replace(case, heads=4, key_heads=None), overview=index == 0)
        for index, case in enumerate(
            (Case(1, 1, 5000, 64, causal=True), Case(1, 1, 5000, 64), Case(1, 4, 2048, 64, key_heads=1, causal=True))
        )
    ]
    return Group("one head, or one key head", entries)


def _generation() -> Group:
    entries = [
        Entry(Case(1, heads, queries, size, 4096, key_heads, forward_only=True), 1, overview=(queries, size) in shown)
        for heads, size, key_heads, shown in ((12, 64, None, [(1, 64)]), (32, 128, 8, [(8, 128)]))
        for queries in (1, 2, 4, 8)
    ]
    return Group("generation", entries)


GROUPS = {
    "float32": _float32(),
    "dropout": _dropout(),
    "half": _bfloat16(),
    "sparse": _sparse(),
    "scores": _scores(),
    "heads": _heads(),
    "generation": _generation(),
    "tiny": Group("a tiny call", [Entry(Case(1, 2, 16, 16), 1 / 3, overview=True)]),
}


def select(names: Sequence[str]) -> dict[str, Group]:
    """The named groups in full ("all" names each), or with no names a few cases of each."""
    if unknown := [name for name in names if name not in (*GROUPS, "all")]:
        raise ValueError(f"there is no group {unknown[0]!r}; the groups are {', '.join(GROUPS)} and all")
    if names:
        return {name: GROUPS[name] for name in (GROUPS if "all" in names else names)}
    return {
        name: Group(group.title, [entry for entry in group.entries if entry.overview]) for name, group in GROUPS.items()
    }
