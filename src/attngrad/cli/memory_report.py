"""How `attngrad memory` prints a ledger."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from rich.table import Table
from rich.text import Text

from attngrad import memory
from attngrad.cli.display import console, flag_name, table
from attngrad.memory import Entry, Ledger
from attngrad.memory.capacity import CUDA_CONTEXT, SLACK_PERCENT
from attngrad.units import format_bytes

_BAR_WIDTH = 30
_ASSUMED = "precision", "optimizer", "target"
_ASSUMED_FOR_ACTIVATIONS = "batch", "length", "attention"


class Advice(NamedTuple):
    fit: memory.Fit
    largest: dict[str, int | None]
    remedies: list[memory.Remedy]

    @staticmethod
    def of(ledger: Ledger, capacity: int) -> "Advice":
        batch, length = memory.largest(ledger, "batch", capacity), memory.largest(ledger, "length", capacity)
        return Advice(
            memory.fit(ledger, capacity), {"batch": batch, "length": length}, memory.remedies(ledger, capacity)
        )

    def as_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self.fit, name) for name in ("fits", "verdict", "capacity", "margin")},
            **{f"largest_{option}": size for option, size in self.largest.items()},
            "remedies": [
                {"options": one.options, "costs": one.costs, "peak": one.ledger.peak} for one in self.remedies
            ],
        }


def show(
    ledger: Ledger, advice: Advice | None, given: Collection[str], with_tensors: bool, chart: Sequence[Ledger]
) -> None:
    parts: list[Any] = [_heading(ledger, given), _totals(ledger)]
    if ledger.entries:
        parts += [_bars(f"At the peak, in the {ledger.peak_phase}", ledger.at_peak)]
        parts += [_bars("Saved, by kind", ledger.by_kind), _bars("Saved, by layer", _grouped_layers(ledger))]
        parts += [_tensors(ledger.entries)] if with_tensors else []
    if len(chart) > 1:
        parts.append(_chart(chart, advice))
    if advice is not None:
        parts += [_verdict(ledger, advice), *([_remedies(advice.remedies)] if advice.remedies else [])]
    parts.append(_notes(ledger))
    terminal = console()
    for part in parts:
        terminal.print(part)
        if part is not parts[-1]:
            terminal.print()


def _heading(ledger: Ledger, given: Collection[str]) -> str:
    plan, trainable = ledger.plan, ledger.state.trainable
    lines = [f"{ledger.model.description}: {ledger.parameters:,} parameters"]
    lines[0] += f", of which {trainable:,} train" if trainable != ledger.parameters else ""
    relevant = _ASSUMED_FOR_ACTIVATIONS + _ASSUMED if ledger.entries else _ASSUMED
    assumed = {name: getattr(plan, name) for name in relevant if name not in given}
    for name in "quantize", "recompute":  # a config may ask for these
        if getattr(plan, name) and name not in given:
            assumed[name] = getattr(plan, name)
    if plan.zero and "devices" not in given:
        assumed["devices"] = plan.devices
    if assumed:
        lines.append(f"Assumed: {_flags(assumed)}")
    if plan.lora_rank and not plan.lora_targets:
        lines.append("Assumed: LoRA adapts every linear layer but the output's")
    return "\n".join(lines)


def _totals(ledger: Ledger) -> Table:
    rows = {
        "weights": ledger.weights,
        "gradients": ledger.gradients,
        "optimizer": ledger.optimizer,
        "saved for backward": ledger.saved,
        "peak": ledger.peak,
    }
    return _bars("On one device", rows)


def _bars(title: str, rows: dict[str, int]) -> Table:
    result, longest = table(title, "size", ""), max(rows.values())
    result.columns[0].min_width, result.columns[1].min_width, result.columns[2].justify = 34, 9, "left"
    for label, nbytes in rows.items():
        result.add_row(label, format_bytes(nbytes), Text(_bar(nbytes, longest), "cyan"))
    return result


def _bar(nbytes: int, longest: int) -> str:
    return ("█" if console().encoding.startswith("utf") else "#") * round(_BAR_WIDTH * nbytes / max(longest, 1))


def _grouped_layers(ledger: Ledger) -> dict[str, int]:
    """Numbered layers that keep the same bytes share a row."""
    copies = {entry.layer: entry.copies for entry in ledger.entries}
    groups: dict[tuple[str, int], list[str]] = {}
    for layer, nbytes in ledger.by_layer.items():
        groups.setdefault((_unnumbered(layer), nbytes // copies[layer]), []).extend([layer] * copies[layer])
    return {
        f"{name} ({len(layers)} × {format_bytes(each)})" if len(layers) > 1 else layers[0]: each * len(layers)
        for (name, each), layers in groups.items()
    }


def _tensors(entries: Sequence[Entry]) -> Table:
    copies: dict[Entry, int] = {}
    for entry in entries:
        alike = entry._replace(layer="", name=_unnumbered(entry.name), copies=0)
        copies[alike] = copies.get(alike, 0) + entry.copies
    result = table("Saved tensor", "needed by", "shape", "dtype", "each", "copies", left_aligned=4)
    for entry, count in copies.items():
        shape = "×".join(map(str, entry.shape)) or "scalar"
        result.add_row(entry.name, entry.rule, shape, entry.dtype, format_bytes(entry.nbytes), str(count))
    return result


def _chart(ledgers: Sequence[Ledger], advice: Advice | None) -> Table:
    rows = {f"{ledger.plan.length:,}": ledger.peak for ledger in ledgers}
    return _bars("Peak, by length", rows if advice is None else rows | {"capacity": advice.fit.capacity})


def _verdict(ledger: Ledger, advice: Advice) -> Text:
    fit, plan = advice.fit, ledger.plan
    context = f"{format_bytes(CUDA_CONTEXT)} for the CUDA context, and " if plan.target == "cuda" else ""
    lines = [
        f": a peak of {_both_units(fit.peak)} against {_both_units(fit.capacity)}.",
        f"It needs a margin of {format_bytes(fit.margin)}: {context}{SLACK_PERCENT}% of gradients and activations "
        "for the allocator's slack.",
    ]
    if fit.capacity % 10**9 == 0:
        sold_as = fit.capacity // 10**9
        lines.append(f'A card sold as "{sold_as} GB" usually holds about {sold_as} GiB: write {sold_as}GiB for that.')
    for option, other in ("batch", "length"), ("length", "batch"):
        if (size := advice.largest[option]) is not None:
            at = f" at {other} {getattr(plan, other):,}" if advice.largest[other] is not None else ""
            capped = " (the most that the model or the trace takes)" if size == ledger.model.limit(plan, option) else ""
            lines.append(f"Largest {option} that fits{at}: {f'{size:,}' if size else 'none'}{capped}")
    if not fit.fits and not advice.remedies:
        lines.append("No change of options makes it fit.")
    colour = {"fits": "green", "borderline": "yellow"}.get(fit.verdict, "red")
    return Text.assemble((fit.verdict.capitalize(), f"bold {colour}"), "\n".join(lines))


def _remedies(remedies: Sequence[memory.Remedy]) -> Table:
    result = table("It fits with (cheapest first)", "at the cost of", "peak", left_aligned=2)
    for remedy in remedies:
        work = [f"+{remedy.ledger.extra_arithmetic:.0%} arithmetic"] if remedy.ledger.extra_arithmetic else []
        result.add_row(_flags(remedy.options), "; ".join([*remedy.costs, *work]), format_bytes(remedy.ledger.peak))
    return result


def _notes(ledger: Ledger) -> str:
    extra = ledger.extra_arithmetic
    lines = [f"Recomputation adds {extra:.1%} to the step's arithmetic."] if extra else []
    uncounted = ["the allocator's slack"]
    uncounted += ["the CUDA context"] if ledger.plan.target == "cuda" else []
    uncounted += ["communication buffers"] if ledger.plan.devices * ledger.plan.tensor_parallel > 1 else []
    return "\n".join([*lines, f"Not counted: {', '.join(uncounted)}.", *ledger.notes])


def _flags(options: dict[str, Any]) -> str:
    return " ".join(
        flag_name(name) if value is True else f"{flag_name(name)} {value}" for name, value in options.items()
    )


def _both_units(nbytes: int) -> str:
    return f"{nbytes / 10**9:,.2f} GB ({nbytes / 2**30:,.2f} GiB)"


def _unnumbered(path: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.:])", "*", path)
