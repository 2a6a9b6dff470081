"""`check_layer`: the gradients of a multi-head layer against the reference's."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from attngrad.check.comparison import compare
from attngrad.check.mistakes import right_gradients
from attngrad.check.numerics import norm
from attngrad.check.oracle import explain
from attngrad.check.report import Report
from attngrad.reference import MultiHeadForwardSteps
from attngrad.reference.accuracy import Expected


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
