"""Reading the fields of a page as they were typed."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_CHARACTERS = 40
MAX_MAGNITUDE = 1_000_000

_DECIMAL = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?"
_NUMBER = re.compile(
    rf"(?P<sign>[+-]?)\s*(?:(?P<infinite>inf|∞)|ln\s*(?:\(\s*(?P<ln>{_DECIMAL})\s*\)|(?P<bare_ln>{_DECIMAL}))"
    rf"|(?P<top>{_DECIMAL})(?:\s*/\s*(?P<bottom>{_DECIMAL}))?)"
)


class FormError(ValueError):
    """Each fault has a `field`, a `message` and, in a table, a `cell`."""

    def __init__(self, faults: list[dict[str, Any]]) -> None:
        super().__init__("; ".join(f"{fault['field']}: {fault['message']}" for fault in faults))
        self.faults = faults


def parse_number(text: str, may_hide: bool = False) -> float:
    """A decimal, a fraction or a logarithm: -0.5, 1/3, ln 2. With `may_hide`, also -inf."""
    match = _NUMBER.fullmatch(text.strip().lower().replace("−", "-"))
    if match is None:
        problem = f"“{text}” is not a number." if text.strip() else "This is empty."
        raise ValueError(f"{problem} Write it like -0.5, 1/3 or ln 2.")
    if logarithm := match["ln"] or match["bare_ln"]:
        size = math.log(float(logarithm)) if float(logarithm) else math.nan
    elif match["infinite"]:
        size = math.inf
    else:
        bottom = float(match["bottom"] or 1)
        size = float(match["top"]) / bottom if bottom else math.nan
    number = -size if match["sign"] == "-" else size
    if math.isnan(number):
        raise ValueError(f"“{text}” has no finite value.")
    if abs(number) > MAX_MAGNITUDE and not (may_hide and match["infinite"] and number < 0):
        raise ValueError(f"“{text}” is too large: stay within ±{MAX_MAGNITUDE:,}.")
    return number


class Form:
    """A bad field gives a stand-in value and is noted, so that `check` can report all of them at once."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = fields
        self._faults: list[dict[str, Any]] = []

    def refuse(self, field: str, message: str, cell: tuple[int, int] | None = None) -> None:
        self._faults.append({"field": field, "message": message, "cell": cell})

    def check(self) -> None:
        if self._faults:
            raise FormError(self._faults)

    def switch(self, field: str) -> bool:
        value = self._fields.get(field)
        if not isinstance(value, bool):
            self.refuse(field, "Expected on or off.")
        return value is True

    def choice(self, field: str, options: Collection[str]) -> str:
        value = self._fields.get(field)
        if isinstance(value, str) and value in options:
            return value
        self.refuse(field, f"Choose one of: {', '.join(options)}.")
        return next(iter(options))

    def integer(self, field: str, lowest: int, highest: int) -> int:
        text = str(self._fields.get(field)).strip()
        if re.fullmatch(r"[0-9]{1,15}|[0-9]{1,3}(,[0-9]{3}){1,4}", text):
            number = int(text.replace(",", ""))
            if lowest <= number <= highest:
                return number
        self.refuse(field, f"Use a whole number from {lowest:,} to {highest:,}.")
        return lowest

    def parsed(self, field: str, parse: Callable[[str], Any]) -> Any:
        """What `parse` makes of the text; the ValueError that it raises is the message."""
        return self._parse(self._fields.get(field), parse, field)

    def table(self, field: str, rows: int, columns: int, may_hide: bool = False) -> NDArray:
        """Cells that were never typed are 0, and those outside the shape are left for when it grows again."""
        values, typed = np.zeros((rows, columns)), self._fields.get(field)
        if not isinstance(typed, list) or not all(isinstance(row, list) for row in typed):
            self.refuse(field, "Expected a list of rows.")
            return values
        for i, row in enumerate(typed[:rows]):
            for j, text in enumerate(row[:columns]):
                values[i, j] = self._parse(text, partial(parse_number, may_hide=may_hide), field, (i, j))
        return values

    def _parse(self, typed: Any, parse: Callable[[str], Any], field: str, cell: tuple[int, int] | None = None) -> Any:
        try:
            if len(str(typed)) > MAX_CHARACTERS:
                raise ValueError(f"That is too long: use at most {MAX_CHARACTERS} characters.")
            return parse(str(typed))
        except ValueError as error:
            self.refuse(field, str(error), cell)
            return 0
