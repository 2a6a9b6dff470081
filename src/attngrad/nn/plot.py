"""A run's losses as an SVG chart and as lines of text, with no plotting library."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

_WIDTH, _HEIGHT, _MARGIN = 720, 400, 50


def loss_svg(losses: Sequence[float], held_out: Mapping[int, float]) -> str:
    steps, means = _averaged(losses, 300)
    low, high = _span([*means, *held_out.values()])

    def x(step: float) -> str:
        return f"{_MARGIN + (_WIDTH - 2 * _MARGIN) * step / len(losses):.1f}"

    def y(loss: float) -> str:
        return f"{_MARGIN + (_HEIGHT - 2 * _MARGIN) * (high - loss) / (high - low):.1f}"

    parts = [f'<rect width="100%" height="100%" fill="white"/><text x="{_MARGIN}" y="30">loss (nats) by step</text>']
    for loss in np.linspace(low, high, 6):
        parts.append(f'<path d="M{x(0)} {y(loss)}H{x(len(losses))}" stroke="#ddd"/>')
        parts.append(f'<text x="{_MARGIN - 6}" y="{y(loss)}" dy="4" text-anchor="end">{loss:.2f}</text>')
    for step in np.unique(np.linspace(0, len(losses), 5).round()):
        parts.append(f'<text x="{x(step)}" y="{_HEIGHT - _MARGIN + 20}" text-anchor="middle">{step:,.0f}</text>')
    curves = ("training", "#0072b2", zip(steps, means, strict=True)), ("held out", "#d55e00", held_out.items())
    for index, (name, colour, points) in enumerate(curves):
        path = " ".join(f"{x(step)},{y(loss)}" for step, loss in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="{_WIDTH - 190 + 80 * index}" y="30" fill="{colour}">{name}</text>')
    parts += [f'<circle cx="{x(step)}" cy="{y(loss)}" r="3" fill="#d55e00"/>' for step, loss in held_out.items()]
    frame = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif"'
    return "\n".join([f'<svg {frame} font-size="13">', *parts, "</svg>\n"])


def loss_lines(losses: Sequence[float], held_out: Mapping[int, float], columns: int = 64, rows: int = 10) -> list[str]:
    steps, means = _averaged(losses, columns)
    low, high = _span([*means, *held_out.values()])
    grid = np.full((rows, columns), " ")
    for mark, points in (".", zip(steps, means, strict=True)), ("o", held_out.items()):
        for step, loss in points:
            grid[round((rows - 1) * (high - loss) / (high - low)), round((columns - 1) * step / len(losses))] = mark
    levels = np.linspace(high, low, rows)
    lines = [f"{loss:6.2f} |{''.join(row)}".rstrip() for loss, row in zip(levels, grid, strict=True)]
    legend = ". training   o held out"
    last_step = f"step {len(losses):,}".rjust(columns - len(legend))
    return [*lines, f"{'':7}+{'-' * columns}", f"{'':8}{legend}{last_step}"]


def _averaged(losses: Sequence[float], points: int) -> tuple[NDArray, NDArray]:
    """The mean step and mean loss of at most `points` stretches of the run."""
    table = np.column_stack([np.arange(1, len(losses) + 1), losses])
    means = np.array([stretch.mean(axis=0) for stretch in np.array_split(table, min(points, len(losses)))])
    return means[:, 0], means[:, 1]


def _span(losses: Sequence[float]) -> tuple[float, float]:
    return min(losses), max(max(losses), min(losses) + 0.1)
