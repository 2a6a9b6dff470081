"""Runs an attention function over the planned cases, and reduces each new failure to its smallest input."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from attngrad.check.attempts import Attempt, attempt, is_causal
from attngrad.check.cases import (
    BIAS_GRADIENT,
    FEATURES,
    ODD_LENGTHS,
    OPTIONS_AND_OFFSET,
    STRIDES,
    Case,
    plan,
    reductions,
    rounded_up,
)
from attngrad.check.diagnosis import merged
from attngrad.check.kernel import Kernel, KernelError
from attngrad.check.report import Diagnosis, Failure, Finding

HEAD_SIZES = (16, 64, 128, 40, 5)
SMALL_HEAD_SIZES = (1, 2, 4, 8)
MAX_FAILURES = 4
AS_FLOAT32 = 2.0**29  # the leeway at which float64 results need only be as good as float32's


class Limits(NamedTuple):
    """What the user stated about the function."""

    dtypes: tuple[np.dtype, ...]
    dtypes_stated: bool
    head_sizes: tuple[int, ...] | None
    multiple: int
    skip: frozenset[str]


class Sweep:
    def __init__(self, kernel: Kernel, limits: Limits, seed: int) -> None:
        self.kernel, self.limits, self.seed = kernel, limits, seed
        self.options = [name for name in OPTIONS_AND_OFFSET if name in kernel.names and name not in limits.skip]
        self.failures: list[Failure] = []
        self._causes: list[tuple[frozenset[str], tuple[str, ...]]] = []  # the features that each needs, and its victims
        self._diagnoses: list[Diagnosis] = []
        self._worst: dict[str, Finding] = {}
        self._tried: Counter[str] = Counter()
        self._failed: Counter[str] = Counter()
        self._dtypes: list[np.dtype] = []  # those that it has run in
        self._refused: list[frozenset[str]] = []
        self._gaps: dict[str, str] = {}  # what was not tried, and why
        self._crash = ""

    def bases(self) -> Iterator[Case]:
        """For each dtype that the function takes, a plain case that it runs on."""
        limits, first_errors = self.limits, []
        length = rounded_up(128, limits.multiple)
        for dtype in limits.dtypes:
            errors = []
            for size in limits.head_sizes[:1] if limits.head_sizes else HEAD_SIZES:
                base = Case(dtype, self.kernel.layout, size, size, length, length)
                arguments = base.build(self.seed)
                try:
                    out = self.kernel.run(arguments)["out"]
                except KernelError as error:
                    errors.append((base, error))
                else:
                    if not self._dtypes and "causal" not in self.kernel.names:
                        self.kernel.always_causal = is_causal(arguments, out)
                    self._dtypes.append(dtype)
                    yield base
                    break
            else:
                base, cause = errors[0]
                first_errors.append((base, cause))
                self._gaps[dtype.name] = str(cause)
                if limits.dtypes_stated:
                    self._crash = self._crash or f"on {base}, {cause}"
        if not self._dtypes:
            base, cause = first_errors[0]
            raise ValueError(
                f"the function ran on no input. On {base}, {cause}. It was passed {type(self.kernel.library).__name__} "
                "arrays (NumPy code needs its backward too); state its library, device, dtypes, layout or head sizes"
            ) from cause.__cause__

    def run(self, base: Case) -> None:
        limits, names = self.limits, self.kernel.names
        one_table = names.get("mask", "mask") == names.get("bias", "bias")  # one parameter cannot take both at once
        for case in plan(base, self.options, limits.head_sizes or HEAD_SIZES, limits.multiple):
            if one_table and "bias" in case.traits:
                case = replace(case, traits=case.traits - {"mask"})
            features = case.features | ({f"head size {case.size}"} if case.size != base.size else set())
            if self._is_excluded(case) or any(refused <= features for refused in self._refused):
                continue
            try:
                tried = self._attempt(case)
            except KernelError as error:
                self._note_refusal(case, features, error)
                continue
            self._tally(tried, plain=case == base)
            if tried.wrong:
                self._pursue(tried)

    def findings(self) -> dict[str, Finding]:
        """For each result, its first failure or else its narrowest pass."""
        findings = {}
        for name, finding in self._worst.items():
            failed = f"failed {self._failed[name]} of " if self._failed[name] else ""
            findings[name] = replace(finding, method=f"{failed}{self._tried[name]} cases")
        if self._crash:
            note = f"{self._crash}. If it is not meant to take that, state its length multiple or skip the option"
            findings["calls"] = Finding("calls", "undecided", "an exception", note=note)
        return findings

    def diagnoses(self) -> list[Diagnosis]:
        return merged(self._diagnoses)

    def not_tried(self) -> list[str]:
        kernel, limits = self.kernel, self.limits
        lines = [f"parameter {name}: not recognised, so left at its default" for name in kernel.unrecognised]
        if kernel.open_ended:
            lines.append("keywords that the signature does not name: list them in names")
        if absent := [name for name in OPTIONS_AND_OFFSET if name not in kernel.names]:
            lines.append(f"{', '.join(absent)}: not in the signature")
        if kernel.always_causal:
            lines.append("attention without a causal mask: the function always applies one")
        if "return_lse" in self.options:
            lines.append("the gradient through lse: check_gradients covers it")
        if limits.skip:
            lines.append(f"{', '.join(sorted(limits.skip))}: skipped on request")
        if limits.multiple > 1:
            lines.append(f"lengths that are not multiples of {limits.multiple}")
        if np.float64 in self._dtypes and not limits.dtypes_stated:
            lines.append("float64 to more than float32's accuracy: state it in dtypes")
        return lines + [f"{what}: {why}" for what, why in self._gaps.items()]

    def _is_excluded(self, case: Case) -> bool:
        may_see_no_key = self.kernel.always_causal and case.queries > case.keys
        return may_see_no_key or not case.features.isdisjoint(self.limits.skip)

    def _attempt(self, case: Case) -> Attempt:
        lenient = case.dtype == np.float64 and not self.limits.dtypes_stated
        return attempt(self.kernel, case, self.seed, AS_FLOAT32 if lenient else 1.0)

    def _note_refusal(self, case: Case, features: frozenset[str], error: KernelError) -> None:
        """An exception is a gap in the check. It is also a crash, if the function should have taken the case."""
        causes = features - {ODD_LENGTHS} or features
        if error.in_backward:  # the forward pass took it
            optional = not causes.isdisjoint({*STRIDES, BIAS_GRADIENT})
        else:
            unstated_size = not self.limits.head_sizes and f"head size {case.size}" in causes
            optional = len(causes) > 1 or not causes.isdisjoint(FEATURES) or unstated_size
        first_dtype = case.dtype == self._dtypes[0]
        if not (optional or error.declined) and (first_dtype or self.limits.dtypes_stated):
            self._crash = self._crash or f"on {case}, {error}"
        if first_dtype and causes - {ODD_LENGTHS}:
            self._refused.append(causes)
        if first_dtype or str(error) not in self._gaps.values():
            what = " with ".join(sorted(causes)) + ("" if first_dtype else f" in {case.dtype}")
            self._gaps.setdefault(what, str(error))

    def _tally(self, tried: Attempt, plain: bool) -> None:
        for name in tried.results.keys() - tried.findings.keys():
            self._gaps[f"the gradient of {name}"] = "none comes back"
        for name, finding in tried.findings.items():
            worst = self._worst.setdefault(name, finding)
            self._tried[name] += 1
            self._failed[name] += finding.status == "wrong"
            if finding.status == "wrong" and self._failed[name] == 1:
                hint = "is the layout stated, and is every option off by default?" if plain and name == "out" else ""
                self._worst[name] = finding.noting(f"first seen on {tried.case}", hint)
            elif not self._failed[name] and finding.error * worst.tolerance > worst.error * finding.tolerance:
                self._worst[name] = finding

    def _pursue(self, failed: Attempt) -> None:
        features = failed.case.features
        explained = {name for needs, wrong in self._causes if needs <= features for name in wrong}
        if explained.issuperset(failed.wrong) or len(self.failures) == MAX_FAILURES:
            return
        smallest = self._smallest(failed, set(failed.wrong) - explained)
        needs = smallest.case.features & features
        self._causes.append((needs, failed.wrong))
        self.failures.append(Failure(str(smallest.case), smallest.wrong, smallest.arguments))
        self._diagnoses += failed.diagnoses(needs)

    def _smallest(self, failed: Attempt, victims: set[str]) -> Attempt:
        sizes = self.limits.head_sizes or SMALL_HEAD_SIZES + HEAD_SIZES
        seen = {failed.case}
        while True:
            for case in reductions(failed.case, sizes, self.limits.multiple):
                if case in seen or self._is_excluded(case):
                    continue
                seen.add(case)
                try:
                    smaller = self._attempt(case)
                except KernelError:
                    continue
                # A smaller input that breaks the output too has met another fault.
                if victims.intersection(smaller.wrong) and ("out" in failed.wrong or "out" not in smaller.wrong):
                    failed = smaller
                    break
            else:
                return failed
