"""Judges results that were already computed, against the float64 reference and by its accuracy rule."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attngrad.arguments import Options
from attngrad.check.diagnosis import Evidence, diagnose, faulty_gradients, norm
from attngrad.check.mistakes import right_gradients
from attngrad.check.report import Diagnosis, Finding, Region, Report
from attngrad.reference import ForwardSteps, MultiHeadForwardSteps
from attngrad.reference.accuracy import Expected, expected_results
from attngrad.reference.attention import attention_forward, forward

OUTPUTS = ("out", "lse")


def bounding_region(faulty: NDArray[np.bool_]) -> Region | None:
    """The smallest box around the marked entries."""
    if not faulty.any() or not faulty.ndim:
        return None
    return tuple((int(indices.min()), int(indices.max()) + 1) for indices in np.nonzero(faulty))


def entry_errors(given: NDArray, right: NDArray, noise: NDArray | float = 0.0) -> dict[str, Any]:
    """The fields of a Finding that come from comparing every entry. Entries within the noise of 0 have no ratio."""
    errors = np.where(given == right, 0, np.abs(given - right))
    size = np.maximum(np.abs(given), np.abs(right))
    ratios = np.where(size > noise, errors / size, 0)
    return {
        "errors": errors,
        "largest_absolute": float(errors.max(initial=0)),
        "largest_relative": float(ratios.max(initial=0)),
    }


def misshapen(name: str, method: str, given: NDArray, shape: tuple[int, ...]) -> Finding:
    return Finding(name, "wrong", method, shape, note=f"the result has shape {given.shape}; expected {shape}")


def not_finite(finding: Finding, broken: NDArray[np.bool_]) -> Finding:
    note = f"{broken.sum():,} of {broken.size:,} entries are NaN or infinite"
    return replace(finding, status="wrong", region=bounding_region(broken), note=note)


@np.errstate(all="ignore")
def compare(name: str, result: NDArray, expected: Expected, method: str = "float64 reference") -> Finding:
    right = expected.value
    if result.shape != right.shape:
        return misshapen(name, method, result, right.shape)
    size = norm(right[np.isfinite(right)]) or 1.0
    each = expected.allowance / max(right.size, 1) ** 0.5
    entries = entry_errors(result.astype(np.float64), right, each)
    finding = Finding(
        name, "ok", method, right.shape, expected.error(result) / size, expected.allowance / size, **entries
    )
    if expected.accepts(result):
        return finding
    errors = entries["errors"]
    if (broken := ~np.isfinite(errors)).any():
        return not_finite(finding, broken)
    faulty = errors >= min(max(8 * each, errors.max() / 1e3), errors.max() / 4)
    return replace(finding, status="wrong", region=bounding_region(faulty))


def exact_steps(arguments: Mapping[str, Any], keep: NDArray | None = None) -> ForwardSteps:
    """The float64 forward pass of q, k, v and options. `keep` takes the place of attngrad's own dropout pattern."""
    Q, K, V = (arguments[name].astype(np.float64) for name in "qkv")
    steps = attention_forward(Q, K, V, **_options(arguments))
    return steps if keep is None else forward(Q, K, V, replace(steps.tables, keep=keep))


def expectations(arguments: Mapping[str, Any], keep: NDArray | None = None, leeway: float = 1.0) -> dict[str, Expected]:
    """By result: "out", "lse", and each gradient under its input's name. `leeway` widens every allowance."""
    q, k, v, dout = (arguments[name] for name in ("q", "k", "v", "dout"))
    expected = expected_results(q, k, v, dout, keep=keep, **_options(arguments))
    if q.itemsize > 2:
        # Correct kernels miss the rule here: weights rebuilt from a saved lse carry its rounding, and a plain loop's
        # running sum drifts by the root of its length, which the rule's blocked sums do not.
        leeway *= max(3, max(q.shape[-2], k.shape[-2]) ** 0.5 / 8)
    return {name.removeprefix("d"): Expected(x.value, leeway * x.allowance) for name, x in expected.items()}


def _options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With no seed, the reference would draw one from the user's global generator."""
    return {"seed": 0} | {name: value for name, value in arguments.items() if name in Options.__annotations__}


def judge(results: Mapping[str, NDArray | None], expected: Mapping[str, Expected]) -> dict[str, Finding]:
    return {
        name: Finding(name, "wrong", "inspection", note="nothing came back for it")
        if result is None
        else compare(name, result, expected[name])
        for name, result in results.items()
    }


def explain(
    wrong: Mapping[str, NDArray], dout: NDArray, steps: ForwardSteps | MultiHeadForwardSteps
) -> list[Diagnosis]:
    """Diagnoses for wrong gradients of a call whose float64 steps are known."""
    if not wrong:
        return []
    truth = {name: Evidence(right.shape, right.ravel()) for name, right in right_gradients(dout, steps).items()}
    return diagnose(wrong, truth, faulty_gradients(dout, steps))


def check_layer(gradients: Mapping[str, NDArray], dout: NDArray, steps: MultiHeadForwardSteps) -> Report:
    """Judge the gradients X, Wq, Wk, Wv and Wo of a layer, after `reference.multi_head_forward` in float64."""
    if steps.out.dtype != np.float64:
        raise TypeError(f"steps are in {steps.out.dtype}; the reference must run in float64")
    right = right_gradients(dout, steps)
    if gradients.keys() != right.keys():
        raise ValueError(f"gradients has {', '.join(gradients)}; expected {', '.join(right)}")
    rounding = 1e-12 * max(map(norm, right.values()))  # for a gradient that cancels to nothing
    findings = {
        name: compare(name, gradients[name], Expected(value, 1e-6 * norm(value) + rounding))
        for name, value in right.items()
    }
    wrong = {name: gradients[name] for name, finding in findings.items() if finding.status == "wrong"}
    return Report(findings, explain(wrong, dout, steps))
