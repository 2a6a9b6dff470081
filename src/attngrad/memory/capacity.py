"""Whether a step fits a device, and the largest that does."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from attngrad.memory.ledger import Ledger
from attngrad.memory.plan import whole_number

CUDA_CONTEXT = 750_000_000  # bytes for the driver, kernels and library workspaces
SLACK_PERCENT = 10  # of what is allocated and freed in every step, for the allocator's gaps

_UNITS = {"": 1} | {
    prefix + infix: base**power for power, prefix in enumerate("kmgtp", 1) for infix, base in (("", 1000), ("i", 1024))
}
_SIZE = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*(?:([kmgtp]i?)b?|(b))?\s*", re.IGNORECASE | re.ASCII)
_LARGEST_CAPACITY = 2**60


@dataclass(frozen=True)
class Fit:
    capacity: int
    peak: int
    margin: int  # left for what a ledger does not count

    @property
    def fits(self) -> bool:
        """With the margin to spare."""
        return self.peak + self.margin <= self.capacity

    @property
    def verdict(self) -> str:
        return "fits" if self.fits else "borderline" if self.peak <= self.capacity else "does not fit"


def parse_capacity(capacity: int | float | str) -> int:
    """Bytes, from a number or from text such as "80GB" (10⁹ bytes each) or "24 GiB" (2³⁰)."""
    if not isinstance(capacity, str):
        return whole_number("capacity", capacity, _LARGEST_CAPACITY)
    match = _SIZE.fullmatch(capacity)
    # A small bare number was meant as gigabytes of one kind or the other, and never as bytes.
    if match is None or (not match[2] and not match[3] and float(match[1]) < 1e6):
        raise ValueError(f"capacity is {capacity!r}; expected a size with its unit, such as 80GB or 24GiB")
    nbytes = float(match[1]) * _UNITS[(match[2] or "").lower()]
    return whole_number("capacity", round(min(nbytes, 2 * _LARGEST_CAPACITY)), _LARGEST_CAPACITY)


def fit(ledger: Ledger, capacity: int | float | str) -> Fit:
    slack = (ledger.peak - ledger.weights - ledger.optimizer) * SLACK_PERCENT // 100
    return Fit(parse_capacity(capacity), ledger.peak, slack + CUDA_CONTEXT * (ledger.plan.target == "cuda"))


def largest(ledger: Ledger, option: Literal["batch", "length"], capacity: int | float | str) -> int | None:
    """The largest batch or length that fits, with all else unchanged: 0 if none does, None if it has no bearing."""
    if option not in ("batch", "length"):
        raise ValueError(f"option is {option!r}; expected 'batch' or 'length'")
    capacity, limit = parse_capacity(capacity), ledger.model.limit(ledger.plan, option)
    if limit is None:
        return None
    if ledger.state.total > capacity:
        return 0
    excess: dict[int, int] = {}  # bytes over the capacity, for each size tried
    spare = capacity - ledger.weights - ledger.optimizer
    fitting, too_large, size = 0, limit + 1, min(getattr(ledger.plan, option), limit)
    while too_large - fitting > 1:
        tried = fit(ledger.changed(**{option: size}), capacity)
        excess[size] = tried.peak + tried.margin - capacity
        fitting, too_large = (size, too_large) if tried.fits else (fitting, size)
        size = _next_size(excess if len(excess) > 1 else {0: -spare} | excess, fitting, too_large)
    return fitting


def _next_size(excess: dict[int, int], fitting: int, too_large: int) -> int:
    """A trace is slow, so follow the curve through the nearest sizes: memory is quadratic, piece by piece."""
    nearest = sorted(excess, key=lambda size: abs(excess[size]))[:3]
    if len({excess[size] for size in nearest}) == len(nearest) > 1 and len(excess) < 12:
        curve = np.polynomial.Polynomial.fit(nearest, [float(excess[size]) for size in nearest], len(nearest) - 1)
        for root in map(complex, curve.trim(0.5).roots()):
            if root.imag == 0 and fitting <= root.real <= too_large:
                return min(max(int(root.real), fitting + 1), too_large - 1)
    if not fitting:
        return 1 if len(excess) > 1 else too_large // 2
    return min(8 * fitting, (fitting + too_large) // 2)
