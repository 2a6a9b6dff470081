"""Findings from comparing a result with the right one, entry by entry."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attngrad.check.numerics import norm
from attngrad.check.report import Finding, Region
from attngrad.reference.accuracy import Expected


def bounding_region(faulty: NDArray[np.bool_]) -> Region | None:
    """The smallest box around the marked entries."""
    if not faulty.any() or not faulty.ndim:
        return None
    return tuple((int(indices.min()), int(indices.max()) + 1) for indices in np.nonzero(faulty))


def entry_errors(given: NDArray, right: NDArray, noise: NDArray | float = 0.0) -> dict[str, Any]:
    """The fields of a Finding that come from comparing every entry. Entries within the noise of 0 have no ratio."""
    errors = np.where(given == right, 0, np.abs(given - right))
    size = np.maximum(np.abs(given), np.abs(right))
    ratios = np.where(size > noise, errors / size, 0)
    return {
        "errors": errors,
        "largest_absolute": float(errors.max(initial=0)),
        "largest_relative": float(ratios.max(initial=0)),
    }


def misshapen(name: str, method: str, given: NDArray, shape: tuple[int, ...]) -> Finding:
    return Finding(name, "wrong", method, shape, note=f"the result has shape {given.shape}; expected {shape}")


def not_finite(finding: Finding, broken: NDArray[np.bool_]) -> Finding:
    note = f"{broken.sum():,} of {broken.size:,} entries are NaN or infinite"
    return replace(finding, status="wrong", region=bounding_region(broken), note=note)


@np.errstate(all="ignore")
def compare(name: str, result: NDArray, expected: Expected, method: str = "float64 reference") -> Finding:
    right = expected.value
    if result.shape != right.shape:
        return misshapen(name, method, result, right.shape)
    size = norm(right[np.isfinite(right)]) or 1.0
    each = expected.allowance / max(right.size, 1) ** 0.5
    entries = entry_errors(result.astype(np.float64), right, each)
    finding = Finding(
        name, "ok", method, right.shape, expected.error(result) / size, expected.allowance / size, **entries
    )
    if expected.accepts(result):
        return finding
    errors = entries["errors"]
    if (broken := ~np.isfinite(errors)).any():
        return not_finite(finding, broken)
    faulty = errors >= min(max(8 * each, errors.max() / 1e3), errors.max() / 4)
    return replace(finding, status="wrong", region=bounding_region(faulty))


def judge(results: Mapping[str, NDArray | None], expected: Mapping[str, Expected]) -> dict[str, Finding]:
    return {
        name: Finding(name, "wrong", "inspection", note="nothing came back for it")
        if result is None
        else compare(name, result, expected[name])
        for name, result in results.items()
    }
