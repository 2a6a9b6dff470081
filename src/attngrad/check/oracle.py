"""What the float64 reference says of a call: its results, their allowances, and the mistake in wrong ones."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attngrad.arguments import Options
from attngrad.check.diagnosis import Evidence, diagnose, faulty_gradients
from attngrad.check.mistakes import right_gradients
from attngrad.check.report import Diagnosis
from attngrad.reference import ForwardSteps, MultiHeadForwardSteps
from attngrad.reference.accuracy import Expected, expected_results
from attngrad.reference.attention import attention_forward, forward

OUTPUTS = ("out", "lse")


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


def explain(
    wrong: Mapping[str, NDArray], dout: NDArray, steps: ForwardSteps | MultiHeadForwardSteps
) -> list[Diagnosis]:
    """Diagnoses for wrong gradients of a call whose float64 steps are known."""
    if not wrong:
        return []
    truth = {name: Evidence.of(right) for name, right in right_gradients(dout, steps).items()}
    return diagnose(wrong, truth, faulty_gradients(dout, steps))
