"""What a page shows: tables whose cells know how they were worked out, and single figures.

Adding a table gives back an array of `Term`s, one for each cell. NumPy arithmetic on those writes the sum out
instead of computing it, so `A.mT @ dO` on terms is the working of every cell of dV.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

ROUNDING_NOISE = 1e-12
_SUM, _PRODUCT, _ATOM = range(3)  # how tightly a term binds


class Term:
    """A formula as text, in which `{name|row|column}` stands for a cell."""

    __slots__ = ("binding", "text")

    def __init__(self, text: str, binding: int = _ATOM) -> None:
        self.text, self.binding = text, binding

    def _within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"

    def __add__(self, other: "Term") -> "Term":
        return Term(f"{self.text} + {other.text}", _SUM)

    def __sub__(self, other: "Term") -> "Term":
        return Term(f"{self.text} − {other._within(_PRODUCT)}", _SUM)

    def __rsub__(self, number: int) -> "Term":
        return Term(str(number)) - self

    def __mul__(self, other: "Term") -> "Term":
        return Term(f"{self._within(_PRODUCT)} × {other._within(_PRODUCT)}", _PRODUCT)

    def __truediv__(self, other: "Term") -> "Term":
        return Term(f"{self._within(_PRODUCT)} / {other._within(_ATOM)}", _PRODUCT)

    def exp(self) -> "Term":  # np.exp calls this
        return Term(f"exp({self.text})")


class Sheet:
    def __init__(self, decimals: int = 3) -> None:
        self.decimals = decimals
        self.tables: dict[str, dict[str, Any]] = {}
        self.figures: dict[str, str] = {}

    def add(self, name: str, values: NDArray, working: ArrayLike = "", limit: float | None = None) -> NDArray:
        """Show `values`, with any batch axis stacked along the rows, and return their terms.

        `working` has a term, or a remark in plain words, for each cell. Colours are strongest at ±`limit`.
        """
        columns = values.shape[-1]
        limit = max(largest(values) if limit is None else limit, ROUNDING_NOISE)
        workings = np.broadcast_to(np.asarray(working, dtype=object), values.shape)
        cells = [
            {
                "text": brief(value, self.decimals),
                "precise": precise(value),
                "shade": round(max(-1, min(1, value / limit)), 2) if math.isfinite(value) else None,
                **({"working": how.text} if isinstance(how, Term) else {"remark": how}),
            }
            for value, how in zip(values.ravel().tolist(), workings.ravel(), strict=True)
        ]
        self.tables[name] = {
            "rows": [cells[start : start + columns] for start in range(0, len(cells), columns)],
            "block": values.shape[-2],
            "shape": "×".join(map(str, values.shape)),
        }
        terms = [Term(f"{{{name}|{index // columns}|{index % columns}}}") for index in range(values.size)]
        return np.array(terms).reshape(values.shape)

    def as_json(self, **more: Any) -> dict[str, Any]:
        return {"tables": self.tables, "figures": self.figures, **more}


def largest(*arrays: NDArray) -> float:
    """The largest finite magnitude."""
    return max(float(np.abs(array[np.isfinite(array)]).max(initial=0)) for array in arrays)


def precise(value: float, digits: int = 5) -> str:
    text = f"{value + 0.0:.{digits}g}"  # adding 0.0 turns -0.0 into 0.0
    return text.replace("e-0", "e-").replace("e+0", "e").replace("e+", "e").replace("inf", "∞").replace("-", "−")


def brief(value: float, decimals: int) -> str:
    """Short enough for a cell. Trailing zeros stay on a rounded number: 1 is exact, and 1.000 is not."""
    size = abs(value)
    if 0 < size < ROUNDING_NOISE:
        return "≈0"
    if not 10**-decimals <= size < 10 ** (decimals + 1):
        return precise(value, decimals - 2)
    places = decimals - max(0, math.floor(math.log10(size)))
    if math.isclose(value, round(value, places), rel_tol=ROUNDING_NOISE):
        return precise(value)
    return f"{value:.{places}f}".replace("-", "−")
