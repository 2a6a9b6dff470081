"""Draws measurements as bars of GFLOP/s, with the machine's limit as a line."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from attngrad.bench.measurement import Measurement
from attngrad.extras import require
from attngrad.files import check_folder, replacing

FORMATS = (".png", ".svg", ".pdf")
_COLOURS = {"attngrad": "#0072b2", "torch": "#e69f00", "jax": "#009e73", "numpy": "#999999"}


def check_chart(path: Path) -> None:
    """Whatever would stop `draw_chart`, found before the time is spent."""
    require("matplotlib", "a chart")
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{path} must end in one of {', '.join(FORMATS)}")
    check_folder(path)


def draw_chart(path: Path, measurements: Sequence[Measurement], limit_gflops: float, title: str) -> None:
    rates = {"attngrad": [measured.gflops for measured in measurements]}
    for peer in _COLOURS:
        if any(peer in measured.peers for measured in measurements):
            rates[peer] = [m.gflops / m.peers[peer].speedup if peer in m.peers else np.nan for m in measurements]

    size = (10, 1.5 + 0.16 * (len(rates) + 0.5) * len(measurements))
    figure = require("matplotlib.figure", "a chart").Figure(figsize=size, layout="constrained")
    axes, rows, height = figure.subplots(), np.arange(len(measurements)), 0.84 / len(rates)
    for index, (name, values) in enumerate(rates.items()):
        bars = axes.barh(
            rows + (index - (len(rates) - 1) / 2) * height, values, height, color=_COLOURS[name], label=name
        )
        labels = [_label(name, value, measured) for value, measured in zip(values, measurements, strict=True)]
        axes.bar_label(bars, labels, padding=2, fontsize=8, bbox={"color": "white", "pad": 0})
    axes.axvline(limit_gflops, color="black", linestyle="--", linewidth=1, label="NumPy's float32 matrix product")
    axes.set_yticks(rows, [measured.case for measured in measurements])
    axes.set(title=title, xlabel="GFLOP/s on the visible scores", ylim=(len(rows) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=130)


def _label(name: str, gflops: float, measured: Measurement) -> str:
    if name in measured.peers:
        return f"{gflops:.0f}, {measured.peers[name].speedup:.1f}× our time"
    return f"{gflops:.0f}" if name == "attngrad" else ""
