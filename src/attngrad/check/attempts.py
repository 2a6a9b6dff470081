"""One case run on an attention function and judged, and what a failure means."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attngrad.check.cases import BIAS_GRADIENT, POSITIONAL, STRIDES, Case
from attngrad.check.comparison import judge
from attngrad.check.kernel import DIFFERENTIABLE, Kernel
from attngrad.check.mistakes import MISTAKES
from attngrad.check.numerics import norm
from attngrad.check.oracle import OUTPUTS, exact_steps, expectations, explain
from attngrad.check.report import Diagnosis, Finding

CLOSE_CALL = 3  # a failure by less than this factor must repeat on other inputs


class Attempt(NamedTuple):
    case: Case
    arguments: dict[str, Any]
    keep: NDArray | None  # the function's own dropout table
    results: dict[str, NDArray | None]
    findings: dict[str, Finding]

    @property
    def wrong(self) -> tuple[str, ...]:
        return tuple(name for name, finding in self.findings.items() if finding.status == "wrong")

    def diagnoses(self, needs: frozenset[str]) -> list[Diagnosis]:
        """From the numbers if a known mistake gives them, or else from the features that the failure needs."""
        if not needs.isdisjoint(STRIDES):
            return [MISTAKES["strides-ignored"].found_in(*self.wrong)]
        if "out" not in self.wrong:
            results = {name: self.results[name] for name in self.wrong if name not in OUTPUTS}
            gradients = {name: result for name, result in results.items() if result is not None}
            dout = self.arguments["dout"].astype(np.float64)
            if found := explain(gradients, dout, exact_steps(self.arguments, self.keep)):
                return found
            if "dropout" in needs and "v" in gradients:
                return [MISTAKES["dropout-pattern"].found_in(*gradients)]
        if "long sums" in self.case.traits and self.case.dtype.itemsize == 2:
            return [MISTAKES["half-precision-sum"].found_in(*self.wrong)]
        return []


def is_causal(arguments: dict[str, Any], out: NDArray | None) -> bool:
    """Whether an output is that of causal attention, to within any dtype's rounding."""
    right = exact_steps(arguments | {"causal": True}).O
    return out is not None and out.shape == right.shape and norm(out - right) < 0.05 * norm(right)


def attempt(kernel: Kernel, case: Case, seed: int, leeway: float) -> Attempt:
    """Rounding is random, so a correct function may miss the allowance narrowly on one input."""
    first = _once(kernel, case, seed, leeway)
    failures = [first.findings[name] for name in first.wrong]
    if failures and all(failure.error < CLOSE_CALL * failure.tolerance for failure in failures):
        for other_seed in range(seed + 1, seed + 4):
            if not (again := _once(kernel, case, other_seed, leeway)).wrong:
                return again
    return first


def _once(kernel: Kernel, case: Case, seed: int, leeway: float) -> Attempt:
    case = case.having("causal") if kernel.always_causal else case
    arguments = case.build(seed)
    unaligned = case.queries != case.keys and not case.traits.isdisjoint(POSITIONAL) and "q_offset" not in arguments
    if unaligned:
        arguments["q_offset"] = case.keys - case.queries
    results = kernel.run(arguments, [name for name in DIFFERENTIABLE if name != "bias" or BIAS_GRADIENT in case.traits])
    keep = kernel.dropout_pattern(arguments) / (1 - arguments["dropout"]) if "dropout" in arguments else None
    out = results["out"]
    if unaligned and "q_offset" not in kernel.names and out is not None and out.shape == arguments["dout"].shape:
        # The forward pass may choose either alignment. The backward pass is then held to it.
        arguments = min(arguments, arguments | {"q_offset": 0}, key=lambda call: norm(exact_steps(call, keep).O - out))
    owed = {name: x for name, x in results.items() if x is not None or name not in ("bias", "sinks")}
    findings = judge(owed, expectations(arguments, keep, leeway))
    if keep is not None and (flaw := _dropout_flaw(arguments, keep)):
        findings["out"] = replace(findings["out"], status="wrong", note=flaw)
    return Attempt(case, arguments, keep, results, findings)


def _dropout_flaw(arguments: dict[str, Any], keep: NDArray) -> str:
    """Any pattern is accepted, so long as it drops about the right share."""
    visible = exact_steps(arguments | {"q": np.zeros_like(arguments["q"])}).A > 1e-4
    rate, count = arguments["dropout"], np.count_nonzero(visible)
    dropped = np.count_nonzero(visible & (keep == 0))
    if abs(dropped - rate * count) > 6 * (rate * (1 - rate) * count) ** 0.5 + 0.01 * count:
        return f"dropout={rate} dropped {dropped / count:.0%} of the weights"
    return ""
