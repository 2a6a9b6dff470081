"""The memory of a training step against its length, from the formula ledger."""

import math
from typing import Any, NamedTuple

from attngrad import memory
from attngrad.lab.form import Form
from attngrad.memory.plan import PRECISIONS
from attngrad.units import format_bytes


class Slider(NamedTuple):
    label: str
    stops: list[int]  # any whole number from 1 to the last may be typed


def _doubling(first: int, last: int) -> list[int]:
    """Powers of two, and the numbers half way between them."""
    powers = [2**exponent for exponent in range(last.bit_length())]
    return sorted({size for power in powers for size in (power, power * 3 // 2) if first <= size <= last})


SLIDERS = {
    "layers": Slider("Layers", _doubling(1, 256)),
    "heads": Slider("Heads", _doubling(1, 256)),
    "head_size": Slider("Head size", _doubling(16, 512)),
    "vocab": Slider("Vocabulary", _doubling(256, 524_288)),
    "batch": Slider("Batch", _doubling(1, 4096)),
    "length": Slider("Length", _doubling(64, 2_097_152)),
}
# From the bottom of the chart up: each band's label, and the kinds of the ledger that it adds up.
BANDS = {
    "weights": ("Weights", ["weights"]),
    "gradients": ("Gradients", ["gradients"]),
    "optimizer": ("Optimizer state", ["optimizer"]),
    "saved": ("Saved activations", []),  # whatever no other band names
    "tables": ("Saved attention weights", ["attention weights"]),
    "working": ("Working memory", ["recomputed layer", "temporaries"]),
}
SAMPLES = 32


def compute(form: Form) -> dict[str, Any]:
    sizes = {field: form.integer(field, 1, slider.stops[-1]) for field, slider in SLIDERS.items()}
    fused, recompute, textbook = (form.switch(field) for field in ("fused", "recompute", "textbook"))
    precision, capacity = form.choice("precision", PRECISIONS), form.parsed("capacity", memory.parse_capacity)
    form.check()

    width = sizes["heads"] * sizes["head_size"]
    ledger = memory.account(
        memory.GPTShape(sizes["layers"], sizes["heads"], width, sizes["vocab"], textbook=textbook),
        batch=sizes["batch"],
        length=sizes["length"],
        precision=precision,
        attention="fused" if fused else "plain",
        recompute=recompute,
    )
    fit, longest = memory.fit(ledger, capacity), memory.largest(ledger, "length", capacity)
    state = ledger.state.total
    layer = [entry for entry in ledger.entries if entry.layer == "blocks"]
    figures = {
        "parameters": f"{ledger.parameters:,}",
        "width": f"{width:,}",
        "precision": PRECISIONS[precision].summary,
        "peak": format_bytes(ledger.peak),
        "verdict": fit.verdict,
        "margin": format_bytes(fit.margin),
        "longest": f"{longest:,}" if longest else "none",
        "state": format_bytes(state),
        "state a parameter": f"{state / ledger.parameters:.3g}",
        "extra arithmetic": f"+{ledger.extra_arithmetic:.0%}",
        "layer": format_bytes(sum(entry.nbytes for entry in layer)),
        "other attention": "plain" if fused else "fused",
        **{band: format_bytes(nbytes) for band, nbytes in _bands(ledger).items()},
    }
    return {"tables": {}, "figures": figures, "chart": _chart(ledger, capacity), "layer": _layer_rows(layer)}


def _bands(ledger: memory.Ledger) -> dict[str, int]:
    named = {band: sum(ledger.at_peak.get(kind, 0) for kind in kinds) for band, (_, kinds) in BANDS.items()}
    return named | {"saved": ledger.peak - sum(named.values())}


def _chart(ledger: memory.Ledger, capacity: int) -> dict[str, Any]:
    """Places are fractions of the axes, which follow the length and the capacity so that a switch's effect shows."""
    end = max(4096, 2 ** math.ceil(math.log2(1.25 * ledger.plan.length)))
    top = max(1.5 * capacity, 1.15 * ledger.peak)
    lengths = [max(1, end * sample // SAMPLES) for sample in range(SAMPLES + 1)]
    samples = [_bands(ledger.changed(length=length)) for length in lengths]
    other = "plain" if ledger.plan.attention == "fused" else "fused"

    tops, bands = [0] * len(lengths), {}
    for band in BANDS:
        tops = [below + sample[band] for below, sample in zip(tops, samples, strict=True)]
        bands[band] = [nbytes / top for nbytes in tops]
    decade = 10 ** max(0, math.floor(math.log10(top / 6)))
    tick = next(multiple * decade for multiple in (1, 2, 5, 10) if top / (multiple * decade) <= 6)
    return {
        "lengths": lengths,
        "bands": list(bands.items()),
        "other": [ledger.changed(length=length, attention=other).peak / top for length in lengths],
        "x_ticks": [(quarter / 4, f"{end * quarter // 4:,}") for quarter in range(5)],
        "y_ticks": [(nbytes / top, format_bytes(nbytes).replace(".00", "")) for nbytes in range(0, int(top), tick)],
        "capacity": (capacity / top, f"Device: {format_bytes(capacity)} ({capacity / 2**30:,.1f} GiB)"),
        "now": (ledger.plan.length / end, ledger.peak / top),
    }


def _layer_rows(layer: list[memory.Entry]) -> list[dict[str, Any]]:
    largest = max(entry.nbytes for entry in layer)
    return [
        {
            "texts": [e.name, " × ".join(f"{size:,}" for size in e.shape), e.dtype, e.rule, format_bytes(e.nbytes)],
            "share": e.nbytes / largest,
            "band": "tables" if e.kind == "attention weights" else "saved",
        }
        for e in layer
    ]
