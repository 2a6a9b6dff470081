"""`check_gradients`: any backward pass against finite differences of its forward pass."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attngrad.arguments import flag, type_name
from attngrad.check.comparison import bounding_region, entry_errors, misshapen, not_finite
from attngrad.check.diagnosis import Evidence, diagnose, merged
from attngrad.check.differences import Differences, Point, signed
from attngrad.check.nested import leaves, replaced
from attngrad.check.numerics import rms
from attngrad.check.recognise import recognise
from attngrad.check.report import Diagnosis, Finding, Report
from attngrad.check.subject import Subject
from attngrad.check.trials import Outcome, Trial

UPSTREAM_GRADIENTS = 3  # each makes every probe a further test, for one more backward call
CALLS_PER_INPUT = 100  # the search for a fault's place gets what the verdicts leave of these, and of at least 300
SMALL_INPUT, SMALL_JACOBIAN = 1024, 2**21
NUDGES = 2


@np.errstate(all="ignore")
def check_gradients(
    forward: Callable[..., Any],
    inputs: Mapping[str, Any],
    backward: Callable[..., Any] | None = None,
    *,
    every_entry: bool | None = None,
    seed: int = 0,
) -> Report:
    """Check a backward pass against finite differences, and say where and how it is wrong.

    Args:
        forward: called as `forward(**inputs)`; returns an array, a number, or tuples, lists and dicts of them.
        inputs: NumPy, PyTorch or JAX arrays by name, alone or in dicts, lists and tuples. Floating-point arrays are
            checked, and the rest are passed on. If some tensors require a gradient, only those are checked.
        backward: called as `backward(dout, **inputs)`; maps names to gradients. PyTorch and JAX need none.
        every_entry: True differences every entry, and False uses random directions. By default, the first for small
            inputs and the second for large ones.
        seed: of the upstream gradients and the directions.
    """
    if every_entry is not None:
        flag("every_entry", every_entry)
    rng = np.random.default_rng(seed)
    with Subject(forward, inputs, backward) as subject:
        reports = {part.path: _Check(part, rng).run(every_entry) for part in subject.each_output()}
    findings = {name: _worst({path: r.findings[name] for path, r in reports.items()}) for name in subject.names}
    diagnoses = merged(diagnosis for report in reports.values() for diagnosis in report.diagnoses)
    return Report(findings, diagnoses, not_tried=_not_tried(subject), forward_calls=subject.calls["forward"])


def _worst(by_output: dict[str, Finding]) -> Finding:
    """One input's verdict over all outputs. Of those that pass, one with nothing to remark on says the most."""
    path, finding = max(
        by_output.items(), key=lambda pair: (pair[1].status == "wrong", pair[1].status != "ok", not pair[1].note)
    )
    return finding if finding.status == "ok" or len(by_output) == 1 else finding.noting(f"seen through {path}")


class _Check:
    """Of the gradients that come from one output."""

    def __init__(self, subject: Subject, rng: np.random.Generator) -> None:
        self.subject, self.rng = subject, rng
        start = subject.calls["forward"]
        self.point = Point.random(subject, rng, UPSTREAM_GRADIENTS)
        self.gradients = [subject.gradients(dout) for dout in self.point.douts]
        self.repeats = np.array_equal(subject.output(), self.point.output, equal_nan=True)
        sizes = [rms(x.astype(np.float64)) for x in self.gradients[0].values() if x is not None]
        self.largest_gradient = max((size for size in sizes if np.isfinite(size)), default=0.0)
        self.calls_on_directions = subject.calls["forward"] - start + 1  # and the call that found the outputs

    def run(self, every_entry: bool | None) -> Report:
        subject = self.subject
        findings, evidence, searches = {}, {}, {}
        for name in subject.names:
            size = subject.arrays[name].size
            small = size <= 4 or (size <= SMALL_INPUT and size * self.point.out.size <= SMALL_JACOBIAN)
            by_entry = small if every_entry is None else every_entry
            trial, outcome = self.judge(name, by_entry)
            findings[name] = outcome.finding
            if trial is not None and trial.along.point is self.point:
                evidence[name] = outcome.evidence
            if trial is not None and not by_entry and outcome.finding.status == "wrong":
                searches[name] = trial
        diagnoses = self.explain(findings, evidence)
        searches = {name: trial for name, trial in searches.items() if findings[name].region is None}
        last_call = subject.calls["forward"] + CALLS_PER_INPUT * max(len(subject.names), 3) - self.calls_on_directions
        for done, (name, trial) in enumerate(searches.items()):
            share = (last_call - subject.calls["forward"]) // (len(searches) - done)
            findings[name] = replace(findings[name], region=trial.locate(share))
        return Report(findings, diagnoses)

    def judge(self, name: str, by_entry: bool) -> tuple[Trial | None, Outcome]:
        x = self.subject.arrays[name]
        nothing = Evidence(x.shape, np.zeros(0))
        if not x.size or not self.point.live.size:
            return None, Outcome(Finding(name, "ok", "empty", x.shape), nothing)
        if np.isnan(self.point.output).any() or not self.point.out.size:
            note = "forward's result is NaN or infinite"
            return None, Outcome(Finding(name, "undecided", "none", x.shape, note=note), nothing)

        start = self.subject.calls["forward"]
        flaw = self._flaw(name)
        trial, outcome = self._try(self.point, self.gradients, name, by_entry)
        for _ in range(NUDGES if flaw is None and self.repeats else 0):
            blurred = outcome.finding.status == "undecided" and trial.along.epsilon < 1e-4
            affordable = by_entry or self.subject.calls["forward"] - start <= CALLS_PER_INPUT // 2
            if not (outcome.doubtful or (blurred and affordable)):
                break
            trial, outcome = self._try_nearby(name, by_entry, trial, outcome)
        if not by_entry:
            self.calls_on_directions += self.subject.calls["forward"] - start

        finding = outcome.finding
        if flaw is not None:
            return trial, outcome._replace(finding=replace(flaw, region=flaw.region or tuple((0, n) for n in x.shape)))
        if finding.status == "undecided" and not self.repeats:
            note = "the noise is too large to tell: two calls with the same inputs differ, so fix the random seed"
            finding = replace(finding, note=note)
        elif finding.status == "wrong" and self.gradients[0][name] is None:
            finding = replace(finding, note="no gradient came back; if it is a constant, leave it out of the inputs")
        return trial, outcome._replace(finding=finding)

    def explain(self, findings: dict[str, Finding], evidence: dict[str, Evidence]) -> list[Diagnosis]:
        """Name the mistakes. A recognised function also gives each entry's error, which goes into `findings`."""
        given = self.gradients[0]
        wrong = {
            name: x
            for name, x in given.items()
            if x is not None and findings[name].status == "wrong" and name in evidence
        }
        subject, point = self.subject, self.point
        inputs = replaced(subject.inputs, subject.arrays) | subject.arrays
        known = recognise(inputs, subject.floats, point.output, point.douts[0]) if wrong else None
        if known is None:
            return diagnose(wrong, evidence)
        for name in known.right.keys() & evidence.keys():
            right, finding = known.right[name], findings[name]
            evidence[name] = Evidence.of(right)
            if name in wrong and finding.errors is None and finding.region is None:
                noise = finding.tolerance * rms(right)
                entries = entry_errors(wrong[name].astype(np.float64), right, noise)
                findings[name] = replace(finding, region=bounding_region(entries["errors"] > noise), **entries)
        return diagnose(wrong, evidence, known.candidates)

    def _flaw(self, name: str) -> Finding | None:
        """What is wrong with a gradient at sight."""
        x, given = self.subject.arrays[name], self.gradients[0][name]
        if given is None:
            return None
        if given.shape != x.shape:
            return misshapen(name, "inspection", given, x.shape)
        broken = ~np.isfinite(given) & ~np.isnan(x)
        finding = Finding(name, "wrong", "inspection", x.shape, errors=1.0 * broken)
        return not_finite(finding, broken) if broken.any() else None

    def _try(
        self, point: Point, gradients: list[dict[str, NDArray | None]], name: str, by_entry: bool
    ) -> tuple[Trial, Outcome]:
        along = Differences(point, name)
        given = [found[name] for found in gradients]
        usable = [np.zeros(along.x.shape) if x is None or x.shape != along.x.shape else x for x in given]
        unit = max(self.largest_gradient, min(1.0, rms(point.out) / along.typical)) or 1.0
        trial = Trial(along, usable, unit, self.rng)
        return trial, trial.every_entry() if by_entry else trial.random_directions()

    def _try_nearby(self, name: str, by_entry: bool, trial: Trial, outcome: Outcome) -> tuple[Trial, Outcome]:
        """A function has no derivative at a kink, but it has one close by."""
        along = Differences(self.point, name)
        nudge = 0.06 * signed(self.rng, along.x.shape) * along.sizes
        subject = self.subject.at(name, np.where(along.movable, along.x + nudge, along.x))
        point = Point(subject, subject.output(), self.point.douts)
        if not np.array_equal(point.live, self.point.live):  # that left the function's domain
            return trial, outcome
        nearby, found = self._try(point, [subject.gradients(dout) for dout in point.douts], name, by_entry)
        if found.finding.status == "undecided" and not outcome.doubtful:
            return trial, outcome
        note = found.finding.note or "checked at a point close by, as this one lies at or beside a kink"
        return nearby, found._replace(finding=replace(found.finding, note=note))


def _not_tried(subject: Subject) -> list[str]:
    skipped = [f"{name}: it does not require a gradient" for name in subject.floats if name not in subject.names]
    return skipped + [
        f"{name}: a {type_name(value)} is passed on unchecked; only arrays are checked"
        for name, value in subject.inputs.items()
        if isinstance(value, float | list | tuple | Mapping) and leaves(value, name).keys().isdisjoint(subject.arrays)
    ]
