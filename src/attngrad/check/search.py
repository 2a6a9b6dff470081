"""Narrows a fault to a box of entries, by bisection along each axis."""

from collections.abc import Callable
from functools import cache, partial

from attngrad.check.report import Region


def narrow(shape: tuple[int, ...], is_faulty: Callable[[Region], bool], probes: int) -> Region:
    """A box outside of which nothing is faulty, given that something is. It asks `is_faulty` at most `probes` times."""

    @cache
    def may_be_faulty(box: Region) -> bool:
        nonlocal probes
        probes -= 1
        return probes < 0 or is_faulty(box)

    def along(axis: int, start: int, stop: int) -> bool:
        return may_be_faulty((*region[:axis], (start, stop), *region[axis + 1 :]))

    region = tuple((0, size) for size in shape)
    for axis, size in enumerate(shape):
        region = (*region[:axis], _span(size, partial(along, axis)), *region[axis + 1 :])
    return region


def _span(size: int, is_faulty: Callable[[int, int], bool]) -> tuple[int, int]:
    """The first faulty index, and one past the last. The edges are tried early, as most faults reach them."""
    if size == 1:
        return 0, 1
    start, stop = 0, 1  # the first faulty index is in start:stop
    if not is_faulty(0, 1):
        start, stop = 1, size
        while stop - start > 1:
            middle = (start + stop) // 2
            start, stop = (start, middle) if is_faulty(start, middle) else (middle, stop)
    first = start
    if first + 1 == size or not is_faulty(first + 1, size):
        return first, first + 1
    if is_faulty(size - 1, size):
        return first, size
    start, stop = first + 1, size - 1  # now the last
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (middle, stop) if is_faulty(middle, stop) else (start, middle)
    return first, stop
