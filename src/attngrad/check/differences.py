"""Central differences that measure their own error.

A probe evaluates the function at x + n·step for n from -2 to 2. Those five points give the derivative to fourth
order, and also the third and fourth differences, which are near 0 for a smooth function computed exactly. Whatever
they hold is rounding, randomness, curvature or a kink, and bounds how far the derivative can be trusted.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attngrad.check.libraries import fetch, library_of
from attngrad.check.nested import leaves
from attngrad.check.numerics import epsilon, norm, rms
from attngrad.check.subject import RESULT, Subject, is_ordinary


def signed(rng: np.random.Generator, shape: tuple[int, ...]) -> NDArray:
    """Random signs, and sizes near 1: no entry is left out by being small."""
    x = rng.uniform(-1, 1, shape)
    return x + np.copysign(0.5, x)


class Probe(NamedTuple):
    change: NDArray  # the derivative of dout·out along the step, for each dout
    noise: float  # the standard error of that; infinite if the function left its domain
    kinked: bool  # the two one-sided derivatives differ
    signal: float  # the norm of the output's derivative along the step


class Point:
    """A subject with its output, and the upstream gradients that turn the output into numbers."""

    def __init__(self, subject: Subject, output: NDArray, douts: Sequence[NDArray]) -> None:
        self.subject, self.output, self.douts = subject, output, douts
        out = output.astype(np.float64)
        self.live = is_ordinary(out)
        self.out = out[self.live]
        self.weights = np.stack([dout.astype(np.float64)[self.live] for dout in douts])
        self.rounding = 0.3 * epsilon(output.dtype) * norm(self.out)  # the least noise that the output can have

    @classmethod
    def random(cls, subject: Subject, rng: np.random.Generator, count: int) -> "Point":
        out = subject.output()
        live = is_ordinary(out.astype(np.float64))
        return cls(subject, out, [np.where(live, signed(rng, out.shape), 0).astype(out.dtype) for _ in range(count)])


class Differences:
    """Probes along one input. Steps are given relative to `sizes`, the scale of each entry."""

    def __init__(self, point: Point, name: str) -> None:
        self.point, self.name = point, name
        self.dtype = point.subject.arrays[name].dtype
        self.x = point.subject.arrays[name].astype(np.float64, order="C")
        self.epsilon = epsilon(self.dtype, point.output.dtype)
        self.movable = is_ordinary(self.x)
        magnitudes = np.where(self.movable, np.abs(self.x), 0)
        self.typical = float(np.quantile(magnitudes[magnitudes > 0], 0.75)) if magnitudes.any() else 1.0
        self.sizes = np.maximum(magnitudes, self.typical) * self.movable
        if np.all(self.x > 0):  # the function may need them to stay so
            self.sizes = np.minimum(self.sizes, 8 * magnitudes)
        self.first_step = self.epsilon ** (1 / 3) / 2

    def step(self, relative: NDArray) -> NDArray:
        """The nearest step that the input's dtype can take."""
        moved = (self.x + relative * self.sizes).astype(self.dtype).astype(np.float64)
        return np.where(self.movable, moved - self.x, 0)

    def probe(self, step: NDArray) -> Probe:
        point = self.point
        far_back, back, ahead, far_ahead = (self._rise(n * step) for n in (-2, -1, 1, 2))
        near, far = ahead - back, far_ahead - far_back
        change = (8 * near - far) / 12
        # Each is scaled to have the variance of one evaluation's noise.
        third, fourth = (far - 2 * near) / math.sqrt(10), (far_ahead + far_back - 4 * (ahead + back)) / math.sqrt(70)
        odd, even = (max(norm(x), rms(point.weights @ x)) for x in (third, fourth))
        noise = math.hypot(odd, even, point.rounding)
        if not math.isfinite(noise):
            return Probe(np.zeros(len(point.weights)), math.inf, False, 0.0)
        return Probe(point.weights @ change, noise, even > 3 * odd + 30 * point.rounding, norm(change))

    def best_step(self, direction: NDArray) -> tuple[float, Probe]:
        """Too long a step meets curvature and kinks, and too short a one drowns in noise: walk to between them."""
        tried: dict[float, tuple[float, Probe]] = {}

        def blur(size: float) -> float:
            if size not in tried:
                probe = self.probe(self.step(size * direction))
                tried[size] = probe.noise / probe.signal if probe.signal else math.inf, probe
            return tried[size][0]

        best, sharp = self.first_step, min(max(10 * self.epsilon ** (2 / 3), 1e-9), 1e-3)
        shortest, longest = 2 * epsilon(self.dtype), 0.5 * max(1, 1 / self.typical)
        stride = 2 if self.epsilon > 1e-4 else 4 if self.epsilon > 1e-10 else 16
        for factor in 1 / stride, stride:
            size = self.first_step * factor
            while blur(best) > sharp and shortest <= size <= longest:
                if blur(size) < blur(best):
                    best = size
                elif blur(best) < 0.05:
                    break
                size *= factor if blur(best) < 0.05 else factor**2
            if best != self.first_step and blur(best) < 0.05:
                break
        return best, tried[best][1]

    def entry(self, index: int, size: float) -> tuple[NDArray, float]:
        """One entry's derivative for each dout, and its standard error."""
        x = self.x.flat[index]
        length = float(np.asarray(x + size * self.sizes.flat[index]).astype(self.dtype)) - x
        if not length:
            return np.zeros(len(self.point.weights)), math.inf
        step = np.zeros(self.x.shape)
        step.flat[index] = length
        probe = self.probe(step)
        return probe.change / length, probe.noise / length

    def entries(self, size: float, adapt: bool = True) -> tuple[NDArray, NDArray]:
        """Derivatives (entries, douts) and standard errors (entries,). Blurred entries try other steps."""
        slopes, noise = np.zeros((self.x.size, len(self.point.weights))), np.zeros(self.x.size)
        for index in np.flatnonzero(self.movable):
            slopes[index], noise[index] = self.entry(int(index), size)
        sharp = max(1e-4 * rms(slopes), 4 * float(np.median(noise)))
        for index in np.flatnonzero(noise > sharp) if adapt else ():
            for factor in 1 / 8, 8:
                for other in size * factor ** np.arange(1.0, 5):
                    slope, error = self.entry(int(index), other)
                    if error < noise[index]:
                        slopes[index], noise[index] = slope, error
                    if not sharp < error < 2 * noise[index] and math.isfinite(error):
                        break
                if noise[index] <= sharp:
                    break
        return slopes, noise

    def _rise(self, step: NDArray) -> NDArray:
        out = self.point.subject.output({self.name: self.x + step}).astype(np.float64)
        if out.shape != self.point.output.shape:
            raise ValueError(f"the shape of forward's result changed when {self.name} moved; it must stay the same")
        return out[self.point.live] - self.point.out


@np.errstate(all="ignore")
def numeric_gradient(forward: Callable[..., Any], inputs: Any, dout: Any = None, *, step: float | None = None) -> Any:
    """The gradient of `forward`, or of `sum(dout * forward)`, by central differences on every entry.

    `inputs` is one array, for `forward(x)`, or a dict of them, for `forward(**inputs)`. The result is likewise one
    float64 NumPy array or a dict. By default the step follows from the dtype and the measured noise. Entries that
    cannot move (NaN, infinity, a mask's fill value) get 0, and those where the function is not finite get NaN.
    """
    if not isinstance(inputs, Mapping):
        x = inputs if library_of(inputs) else np.asarray(inputs, np.float64)
        return numeric_gradient(lambda x: forward(x), {"x": x}, dout, step=step)["x"]
    if step is not None and not 0 < step < math.inf:
        raise ValueError(f"step is {step}; expected a positive number")
    with Subject(forward, inputs, None) as subject:
        gradients = {name: np.zeros(subject.arrays[name].shape) for name in subject.names}
        for point in _points(subject, dout):
            for name, total in gradients.items():
                total += _slopes(Differences(point, name), step)
    return gradients


def _points(subject: Subject, dout: Any) -> list[Point]:
    outputs = {part: part.output() for part in subject.each_output()}
    shapes = {part.path: out.shape for part, out in outputs.items()}
    if dout is None:
        if sum(out.size for out in outputs.values()) != 1:
            raise ValueError(f"forward's shapes are {shapes}; return one number, or pass dout")
        douts = {path: np.ones(shape) for path, shape in shapes.items()}
    else:
        douts = {path: fetch(x, "dout") for path, x in leaves(dout, RESULT, shapes).items() if x is not None}
    if (given := {path: x.shape for path, x in douts.items()}) != shapes:
        raise ValueError(f"dout has shapes {given}; expected those of forward's result, {shapes}")
    if any(np.isnan(out).any() for out in outputs.values()):
        raise ValueError("forward's result holds NaN, so it has no gradient at these inputs")
    return [Point(part, out, [douts[part.path]]) for part, out in outputs.items()]


def _slopes(along: Differences, step: float | None) -> NDArray:
    if step is None:
        slopes, noise = along.entries(along.best_step(signed(np.random.default_rng(0), along.x.shape))[0])
    else:
        along.sizes = along.movable * 1.0
        slopes, noise = along.entries(step, adapt=False)
    return np.where(np.isfinite(noise), slopes[:, 0], np.nan).reshape(along.x.shape)
