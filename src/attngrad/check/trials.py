"""One input's gradient against finite differences: entry by entry, or along random directions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attngrad.check.comparison import bounding_region, entry_errors
from attngrad.check.diagnosis import Evidence
from attngrad.check.differences import Differences, Probe, signed
from attngrad.check.numerics import epsilon, norm, rms
from attngrad.check.report import Finding, Region, Status
from attngrad.check.search import narrow

RESOLUTION = 0.02  # "ok" promises that an error of this share of the gradient would have been seen
DIRECTIONS = 5
FEW_OUTPUTS = 8
SWALLOWED = 1000  # the size of the terms that a function may add and take away again
CONFIRMED_ENTRIES = 4  # once so many stay wrong under other steps, the rest are believed


class Outcome(NamedTuple):
    finding: Finding
    evidence: Evidence
    doubtful: bool = False  # a kink may have decided the verdict


class Trial:
    """`gradients` are the user's, one for each of the point's douts. `unit` is the size of a telling gradient entry."""

    def __init__(self, along: Differences, gradients: Sequence[NDArray], unit: float, rng: np.random.Generator):
        self.along, self.rng, self.unit = along, rng, unit
        self.shape = along.x.shape
        self.given = np.stack([np.where(along.movable, x.astype(np.float64), 0).ravel() for x in gradients], axis=1)
        coarsest = max(along.epsilon, epsilon(gradients[0].dtype))
        self.slack = max(1e-6, 2 * coarsest, 1e-4 * (coarsest > 1e-10))  # for the backward pass's own rounding
        # Some gradients are 0 but for rounding, as that of a bias on the keys. No step can resolve those.
        self.vanishes = rms(self.given) <= 0.1 * math.sqrt(coarsest) * unit
        direction = signed(rng, self.shape)
        if self.vanishes:
            self.size = min(4 * along.first_step, 0.1)
            probe = along.probe(along.step(self.size * direction))
        if not self.vanishes or probe.signal > 10 * probe.noise or math.isinf(probe.noise):
            self.size, probe = along.best_step(direction)
        self.probes = [(along.step(self.size * direction), probe)]
        # If no step shows a clean slope, or clean flatness, the error estimates mean nothing.
        self.legible = probe.kinked or probe.noise <= max(0.2 * probe.signal, 30 * along.point.rounding)
        # An output that stays put proves nothing if rounding inside the function could have swallowed its change.
        if not probe.signal and rms(self.given) * along.typical < SWALLOWED * along.epsilon:
            self.legible = False

    def every_entry(self) -> Outcome:
        along = self.along
        slopes, noise = along.entries(self.size)
        slopes[np.isinf(noise)] = self.given[np.isinf(noise)]
        usual = float(np.median(noise))  # one entry's own estimate may be low by chance
        allowed = self.slack * (np.abs(slopes).max(axis=1) + rms(slopes))
        tolerance = 5 * np.maximum(noise, usual) + allowed
        errors = np.hypot.reduce(self.given - slopes, axis=1) / math.sqrt(slopes.shape[1])
        confirmed = 0
        for index in np.argsort(tolerance - errors):
            if errors[index] <= tolerance[index] or confirmed == CONFIRMED_ENTRIES:
                break
            for factor in 0.6, 1.7:
                slope, error = along.entry(int(index), factor * self.size)
                tolerance[index] = max(tolerance[index], 5 * error + allowed[index], 2 * rms(slope - slopes[index]))
            confirmed += errors[index] > tolerance[index]

        faulty = (errors > tolerance).reshape(self.shape)
        size = max(rms(slopes), rms(self.given) * (not faulty.any()))
        finding = self._finding("every entry", bool(faulty.any()), rms(errors), rms(tolerance), size)
        entries = entry_errors(*(x.reshape(self.shape) for x in (self.given[:, 0], slopes[:, 0], 5 * noise)))
        finding = replace(finding, region=bounding_region(faulty), **entries)
        # Among near-ties an entry moves the output a little and then no further, which looks like a slope of 0.
        floor = 30 * along.point.rounding / (self.size * along.sizes.ravel())
        jagged = noise > np.maximum(0.2 * np.abs(slopes).min(axis=1), floor)
        blurred = along.epsilon < 1e-4 and rms(tolerance) > 5 * RESOLUTION * size
        doubtful = faulty.any() and (blurred or jagged[faulty.ravel()].all())
        return Outcome(finding, Evidence(self.shape, slopes[:, 0]), bool(doubtful))

    def random_directions(self) -> Outcome:
        for count in DIRECTIONS, 2 * DIRECTIONS, 3 * DIRECTIONS:
            while len(self.probes) < count:
                step = self.along.step(self.size * signed(self.rng, self.shape))
                self.probes.append((step, self.along.probe(step)))
            error, tolerance, size = self._compare(self.probes)
            close_call = 0.7 * tolerance < error < 2 * tolerance
            nearly_resolved = error <= tolerance and RESOLUTION * size < tolerance < 2 * RESOLUTION * size
            if not (close_call or nearly_resolved):
                break
        few_outputs = self.along.point.out.size <= FEW_OUTPUTS
        # Heavy noise is known less well, and least of all from few outputs.
        wrong = error > tolerance * (1 if tolerance <= 5 * RESOLUTION * size else 10 if few_outputs else 2.5)
        length = rms([norm(step) for step, _ in self.probes]) or 1.0
        finding = self._finding(f"{count} directions", wrong, error / length, tolerance / length, size / length)
        steps = np.stack([step.ravel() for step, _ in self.probes])
        evidence = Evidence(
            self.shape,
            np.array([probe.change[0] for _, probe in self.probes]),
            lambda x: steps @ np.where(self.along.movable, x, 0).ravel(),
        )
        kinks = sum(probe.kinked for _, probe in self.probes)
        narrowly_wrong = RESOLUTION / 10 * size < tolerance < error < 10 * tolerance
        return Outcome(finding, evidence, kinks > count / 2 or (narrowly_wrong and (kinks > 0 or few_outputs)))

    def locate(self, calls: int) -> Region | None:
        """Where the fault that `random_directions` found lies, in at most so many forward calls."""
        step, probe = max(self.probes, key=lambda pair: self._compare([pair])[0])
        error, tolerance, _ = self._compare([(step, probe)])
        if error < 4 * tolerance or calls < 4:  # its parts would each be lost in the noise
            return None

        def is_faulty(box: Region) -> bool:
            part, inside = np.zeros(self.shape), tuple(slice(*span) for span in box)
            part[inside] = step[inside]
            error, tolerance, _ = self._compare([(part, self.along.probe(part))])
            return error > tolerance or math.isinf(tolerance)

        return narrow(self.shape, is_faulty, calls // 4)

    def _compare(self, probes: Sequence[tuple[NDArray, Probe]]) -> tuple[float, float, float]:
        """The typical error, tolerance and size of the derivatives along some steps."""
        predicted = np.stack([step.ravel() @ self.given for step, _ in probes])
        measured = np.stack([probe.change for _, probe in probes])
        size = rms([probe.signal for _, probe in probes])
        if self.along.point.out.size <= FEW_OUTPUTS:  # then the signal varies too much between directions
            size = max(size, norm(probes[0][0].reshape(-1, 1) * self.given) / math.sqrt(self.given.shape[1]))
        error, noise = rms(predicted - measured), rms([probe.noise for _, probe in probes])
        # More probes let a small error clear a tighter bound. An alarm always needs 3, as a kink can reach 2.1.
        margin = min(3, 1 + 10 / len(probes))
        return error, (margin if error <= margin * noise else 3) * noise + self.slack * size, size

    def _finding(self, method: str, wrong: bool, error: float, tolerance: float, size: float) -> Finding:
        """The figures are those of a typical entry."""
        note = ""
        if self.vanishes and not wrong and tolerance >= RESOLUTION * size:
            size, note = self.unit, "the gradient is 0, or next to it"
        status: Status = "undecided"
        if wrong and self.legible:
            status = "wrong"
        elif not wrong and tolerance <= RESOLUTION * size:
            status = "ok"
        if status == "wrong" and not size:
            note = "the output does not depend on it; does forward use the array that it is passed?"
        elif math.isinf(tolerance):
            note = "the function is not finite on both sides of this point, so it has no derivative to compare with"
        elif status == "undecided":
            note = "the noise is too large to tell: try float64, or inputs and outputs of a more ordinary size"
        size = size or rms(self.given) or 1.0
        return Finding(self.along.name, status, method, self.shape, error / size, tolerance / size, note=note)
