"""What a check found, as data and as text."""

import math
import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

from numpy.typing import NDArray

from attngrad.check.heat_map import shaded

Status = Literal["ok", "wrong", "undecided"]
Region = tuple[tuple[int, int], ...]  # (start, stop) along each axis

_AXIS_NAMES = ("batch", "head", "row", "column")


@dataclass(frozen=True)
class Finding:
    """The verdict on one input's gradient, or on the output if `name` is "out" or "lse"."""

    name: str
    status: Status
    method: str
    shape: tuple[int, ...] = ()
    error: float = math.nan  # in the L2 norm, relative to the gradient's
    tolerance: float = math.nan  # likewise
    largest_absolute: float | None = None  # over entries; None when they were not measured one by one
    largest_relative: float | None = None  # |a - n| / max(|a|, |n|)
    region: Region | None = None  # where the error lies
    note: str = ""
    errors: NDArray | None = field(default=None, repr=False, compare=False)  # each entry's absolute error

    @property
    def place(self) -> str:
        """The region in words."""
        if self.region is None:
            return ""
        rank = len(self.shape)
        names = {1: ("index",), 2: _AXIS_NAMES[2:], 3: ("batch", *_AXIS_NAMES[2:]), 4: _AXIS_NAMES}
        index, words = [], []
        for axis, ((start, stop), size) in enumerate(zip(self.region, self.shape, strict=True)):
            index.append(":" if stop - start == size else str(start) if stop - start == 1 else f"{start}:{stop}")
            if stop - start < size:
                words.append(f"{names[rank][axis] if rank in names else f'axis {axis} at'} {index[-1]}")
        return f"{self.name}[{', '.join(index)}] ({', '.join(words)})" if words else f"all over {self.name}"

    def noting(self, *remarks: str) -> "Finding":
        """The same finding, with more in its note."""
        return replace(self, note="; ".join(filter(None, (self.note, *remarks))))

    def heat_map(self, height: int = 24, width: int = 64) -> str:
        """The errors as shaded text. Leading axes are stacked as rows, and a cell shows the worst entry in it."""
        if self.errors is None or not self.errors.size:
            return f"{self.name}: no heat map, as its entries were not measured one by one (see every_entry)"
        return shaded(self.name, self.errors, height, width)


@dataclass(frozen=True)
class Diagnosis:
    """A known mistake that accounts for the gradients of `inputs`."""

    name: str
    title: str
    explanation: str
    formula: str  # the right one
    inputs: tuple[str, ...]


@dataclass(frozen=True)
class Failure:
    """The smallest input found on which an attention function fails."""

    case: str
    wrong: tuple[str, ...]
    arguments: dict[str, Any] = field(repr=False, compare=False)  # q, k, v, dout and options, as attngrad takes them


@dataclass(frozen=True)
class HardCase:
    name: str
    ok: bool
    detail: str = ""


@dataclass(frozen=True, repr=False)
class Report:
    """The result of a check. It is true when it is ok, and prints as a table."""

    findings: dict[str, Finding]
    diagnoses: list[Diagnosis] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    hard_cases: list[HardCase] = field(default_factory=list)
    not_tried: list[str] = field(default_factory=list)
    forward_calls: int = 0
    strict: bool = False

    @property
    def wrong(self) -> list[str]:
        """The inputs whose gradients are wrong, after "out" if the forward pass is."""
        return [name for name, finding in self.findings.items() if finding.status == "wrong"]

    @property
    def undecided(self) -> list[str]:
        return [name for name, finding in self.findings.items() if finding.status == "undecided"]

    @property
    def ok(self) -> bool:
        return not (self.wrong or self.undecided or (self.strict and not all(case.ok for case in self.hard_cases)))

    @property
    def verdict(self) -> str:
        """The outcome in one line."""
        failed = sum(not case.ok for case in self.hard_cases)
        parts = [f"WRONG: {', '.join(self.wrong)}"] if self.wrong else []
        parts += [f"CANNOT TELL: {', '.join(self.undecided)}"] if self.undecided else []
        parts += [f"OK: {', '.join(self.findings)}"] if self.ok else []
        if failed:
            parts.append(f"{failed} of {len(self.hard_cases)} hard cases {'FAILED' if self.strict else 'failed'}")
        return "; ".join(parts)

    def assert_ok(self) -> None:
        """Raise an AssertionError that holds the whole report, unless it is ok."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def heat_map(self) -> str:
        """Where the errors lie in each wrong gradient, or in every one if none is wrong."""
        return "\n\n".join(self.findings[name].heat_map() for name in self.wrong or self.findings)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the arrays, ready for JSON. A figure that is not finite becomes None."""
        return {
            "ok": self.ok,
            "verdict": self.verdict,
            "wrong": self.wrong,
            "undecided": self.undecided,
            "findings": {name: _plain(finding) | {"place": finding.place} for name, finding in self.findings.items()},
            "diagnoses": [asdict(diagnosis) for diagnosis in self.diagnoses],
            "failures": [_plain(failure) for failure in self.failures],
            "hard_cases": [asdict(case) for case in self.hard_cases],
            "not_tried": self.not_tried,
            "forward_calls": self.forward_calls,
        }

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return "\n\n".join("\n".join(lines) for lines in self._sections() if lines)

    def _sections(self) -> Iterator[list[str]]:
        yield [self.verdict + (f" ({self.forward_calls:,} forward calls)" if self.forward_calls else "")]
        yield self._table()
        yield self._remarks()
        for found in self.diagnoses:
            heading = f"Diagnosis for {', '.join(found.inputs)}: {found.title}."
            yield [heading, _wrapped(found.explanation, "  "), f"  Right: {found.formula}"]
        yield _listed("Smallest failing input", [f"{f.case}; wrong: {', '.join(f.wrong)}" for f in self.failures])
        failed = [f"{case.name}: {case.detail}" for case in self.hard_cases if not case.ok]
        yield _listed("Hard cases failed" + ("" if self.strict else " (they count only when strict)"), failed)
        yield _listed("Not tried", self.not_tried)

    def _remarks(self) -> list[str]:
        notes: dict[str, list[str]] = {}
        for finding in self.findings.values():
            if finding.note:
                notes.setdefault(finding.note, []).append(finding.name)
        places = "; ".join(finding.place for finding in self.findings.values() if finding.place)
        lines = [f"Where: {places}"] if places else []
        lines += [f"{', '.join(names)}: {note}" for note, names in notes.items()]
        return [_wrapped(line) for line in lines]

    def _table(self) -> list[str]:
        rows: list[tuple[str, ...]] = [("", "verdict", "error", "tolerance", "largest rel.", "largest abs.", "method")]
        for f in self.findings.values():
            figures = (f.error, f.tolerance, f.largest_relative, f.largest_absolute)
            rows.append(
                (f.name, f.status, *("-" if x is None or math.isnan(x) else f"{x:.1e}" for x in figures), f.method)
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def _plain(record: Finding | Failure) -> dict[str, Any]:
    values = {entry.name: getattr(record, entry.name) for entry in fields(record) if entry.repr}
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in values.items()}


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 110, initial_indent=indent, subsequent_indent=" " * (len(indent) or 2))


def _listed(heading: str, items: list[str]) -> list[str]:
    return [f"{heading}:", *(_wrapped(item, "  - ") for item in items)] if items else []
