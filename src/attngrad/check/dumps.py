"""`check_results`: the results of one attention call, from a kernel in any language, against the reference."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from attngrad.arguments import NUMPY, Options, check_like, prepare
from attngrad.check.blocks import expectations_in_blocks
from attngrad.check.comparison import judge
from attngrad.check.diagnosis import Evidence, diagnose
from attngrad.check.numerics import epsilon, norm
from attngrad.check.oracle import OUTPUTS, exact_steps, expectations, explain
from attngrad.check.report import Finding, Report
from attngrad.reference.accuracy import Expected

SCORES_AT_ONCE = 2**21  # the reference holds some twenty float64 tables of them
_TOO_WIDE = "the error is large, but here the rule allows as much for rounding; try shorter inputs or a wider dtype"
_OTHER_CALL = "are the options, the layout and the dtype those that it ran with?"


@np.errstate(all="ignore")
def check_results(
    q: NDArray, k: NDArray, v: NDArray, dout: NDArray, results: Mapping[str, NDArray], **options: Unpack[Options]
) -> Report:
    """Judge any of "out", "dq", "dk", "dv", "dbias" and "dsinks" by the accuracy rule for q's dtype."""
    problem = prepare(NUMPY, q, k, v, **options)
    check_like("dout", dout, (*q.shape[:-1], v.shape[-1]), "the output")
    if problem.settings.dropout and options.get("seed") is None:
        raise ValueError("dropout needs the seed that the results were computed with")
    possible = ["out", "dq", "dk", "dv", *(f"d{name}" for name in ("bias", "sinks") if options.get(name) is not None)]
    if not results or not results.keys() <= set(possible):
        raise ValueError(f"the results are {', '.join(results) or 'missing'}; expected some of {', '.join(possible)}")
    for name, result in results.items():
        check_like(name, result, np.shape(result), name)

    given = {name.removeprefix("d"): results[name] for name in possible if name in results}
    arguments: dict[str, Any] = {"q": q, "k": k, "v": v, "dout": dout, **options}
    small = math.prod(q.shape[:-1]) * k.shape[-2] <= SCORES_AT_ONCE
    expected = expectations(arguments) if small else expectations_in_blocks(arguments, problem, SCORES_AT_ONCE)
    epsilons = {name: epsilon(q.dtype, result.dtype) for name, result in given.items()}
    for name, coarsest in epsilons.items():  # a result may have been saved in a narrower dtype than the inputs
        expected[name] = expected[name]._replace(allowance=expected[name].allowance * coarsest / epsilon(q.dtype))
    findings = {name: _reviewed(x, expected[name], epsilons[name]) for name, x in judge(given, expected).items()}
    not_tried = [f"{', '.join(absent)}: not given"] if (absent := [x for x in possible if x not in results]) else []
    if "out" in findings and findings["out"].status == "wrong":
        findings["out"] = findings["out"].noting(_OTHER_CALL)
        return Report(findings, not_tried=not_tried)

    suspects = {
        name: given[name]
        for name, found in findings.items()
        if name != "out" and (found.status == "wrong" or found.note == _TOO_WIDE)
    }
    if small:
        diagnoses = explain(suspects, dout.astype(np.float64), exact_steps(arguments))
    else:
        truth = {name: Evidence.of(x.value) for name, x in expected.items() if name not in OUTPUTS}
        diagnoses = diagnose(suspects, truth)
        not_tried += [f"most diagnoses: they need a call of at most {SCORES_AT_ONCE:,} scores"] if suspects else []
    for name in (name for found in diagnoses for name in found.inputs if findings[name].note == _TOO_WIDE):
        findings[name] = replace(findings[name], status="wrong", note="the rule allows it, but a mistake explains it")
    if not diagnoses and all(finding.status == "wrong" for finding in findings.values()):
        findings = {name: finding.noting(_OTHER_CALL) for name, finding in findings.items()}
    return Report(findings, diagnoses, not_tried=not_tried)


def _reviewed(finding: Finding, expected: Expected, coarsest: float) -> Finding:
    """The rule allows for the worst case. On long half-precision inputs that can exceed the gradient itself."""
    if not (np.isfinite(expected.value).all() and math.isfinite(expected.allowance)):
        note = "the reference is not finite, so the inputs hold NaN, infinity or huge values"
        return Finding(finding.name, "undecided", finding.method, finding.shape, note=note)
    cancels = norm(expected.value) < 0.01 * expected.allowance
    if finding.status == "ok" and finding.error > max(4 * coarsest, 0.01) and not cancels:
        return replace(finding, status="undecided", note=_TOO_WIDE)
    return finding
