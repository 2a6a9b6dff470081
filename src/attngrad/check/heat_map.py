"""An array of errors as shaded text."""

import math

import numpy as np
from numpy.typing import NDArray

_SHADES = "·░▒▓█"
_STEPS = np.array([1e-3, 1e-2, 1e-1, 0.5])  # between the shades, as shares of the largest error


def shaded(name: str, errors: NDArray, height: int, width: int) -> str:
    stacked = np.where(np.isfinite(errors), errors, np.inf).reshape(-1, np.atleast_1d(errors).shape[-1])
    largest = stacked.max(where=np.isfinite(stacked), initial=0)
    rows = _first_rows(len(stacked), np.atleast_2d(errors).shape[-2], height)
    columns = np.arange(0, stacked.shape[1], math.ceil(stacked.shape[1] / width))
    cells = np.maximum.reduceat(np.maximum.reduceat(stacked, rows, axis=0), columns, axis=1)
    levels = np.digitize(cells, largest * _STEPS, right=True)

    lines = [f"{name} {errors.shape}: █ is an error near {largest:.1e}, · is under a thousandth of that"]
    labels = [str([int(i) for i in np.unravel_index(row, errors.shape[:-1] or (1,))]) for row in rows]
    for label, row in zip(labels, levels, strict=True):
        lines.append(f"{label:>{max(map(len, labels))}} {''.join(_SHADES[level] for level in row)}")
    return "\n".join(lines)


def _first_rows(rows: int, length: int, height: int) -> NDArray:
    """Where each line starts, among stacked tables of `length` rows. A line holds whole tables, or a band of one."""
    tables = rows // length
    bands = np.arange(0, length, math.ceil(length / max(height // tables, 1)))
    return (np.arange(0, tables, math.ceil(tables / height))[:, None] * length + bands).ravel()
