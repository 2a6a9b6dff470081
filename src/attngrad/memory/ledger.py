"""The account of one training step, whether it comes from formulas or from a trace."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Protocol

from attngrad.memory.plan import Plan
from attngrad.memory.state import State


class Entry(NamedTuple):
    """A tensor that is kept for the backward pass, or `copies` like it in as many layers."""

    layer: str
    name: str
    kind: str
    shape: tuple[int, ...]
    dtype: str
    nbytes: int  # of one copy, on one device
    rule: str  # the backward rule that needs it
    copies: int = 1


class Model(Protocol):
    """A source of ledgers."""

    @property
    def description(self) -> str: ...

    def ledger(self, plan: Plan) -> "Ledger": ...

    def state(self, plan: Plan) -> State:
        """The part of a ledger that needs no trace."""

    def limit(self, plan: Plan, option: str) -> int | None:
        """The largest `batch` or `length` that can be asked for, or None if it has no bearing on this model."""


@dataclass(frozen=True, repr=False)
class Ledger:
    """Bytes on one device."""

    model: Model
    plan: Plan
    state: State
    entries: tuple[Entry, ...]
    at_peak: dict[str, int]  # what is alive at the peak, by kind
    peak_phase: str = "backward pass"
    extra_arithmetic: float = 0.0  # what recomputation adds to the step's matrix products, as a fraction
    notes: tuple[str, ...] = ()

    @property
    def parameters(self) -> int:
        return self.state.parameters

    @property
    def weights(self) -> int:
        return self.state.weights

    @property
    def gradients(self) -> int:
        return self.state.gradients

    @property
    def optimizer(self) -> int:
        return self.state.optimizer

    @property
    def saved(self) -> int:
        """What is kept for the backward pass when the forward pass ends."""
        return sum(entry.nbytes * entry.copies for entry in self.entries)

    @property
    def peak(self) -> int:
        return sum(self.at_peak.values())

    @property
    def by_kind(self) -> dict[str, int]:
        return totals(self.entries, "kind")

    @property
    def by_layer(self) -> dict[str, int]:
        return totals(self.entries, "layer")

    def changed(self, **options: Any) -> "Ledger":
        """The ledger of the same model with some options changed."""
        return self.model.ledger(replace(self.plan, **options))

    def as_dict(self) -> dict[str, Any]:
        """The figures, ready for JSON."""
        return {
            "model": self.model.description,
            "parameters": self.parameters,
            "trainable_parameters": self.state.trainable,
            "bytes": {name: getattr(self, name) for name in ("weights", "gradients", "optimizer", "saved", "peak")},
            "peak_phase": self.peak_phase,
            "at_peak": self.at_peak,
            "saved_by_kind": self.by_kind,
            "saved_by_layer": self.by_layer,
            "extra_arithmetic": self.extra_arithmetic,
            "options": asdict(self.plan),
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        figures = ", ".join(f"{name}={nbytes:,}" for name, nbytes in self.as_dict()["bytes"].items())
        return f"Ledger({self.model.description}: {figures})"


def totals(entries: Iterable[Entry], column: str) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for entry in entries:
        sums[getattr(entry, column)] += entry.nbytes * entry.copies
    return dict(sums)


def with_state(state: State, others: dict[str, int], gradients: int | None = None) -> dict[str, int]:
    """A ledger's `at_peak`. `gradients` are those that exist by then, if not all."""
    parts = {
        "weights": state.weights,
        "gradients": state.gradients if gradients is None else gradients,
        "optimizer": state.optimizer,
        "gathered weights": state.gathered,
    }
    return {kind: nbytes for kind, nbytes in (parts | others).items() if nbytes}
