"""Names the mistake behind a wrong gradient, by finding a faulty backward pass that gives the same numbers."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attngrad.check.mistakes import MISTAKES, Mistake
from attngrad.check.numerics import norm
from attngrad.check.report import Diagnosis
from attngrad.reference import ForwardSteps, MultiHeadForwardSteps

UNEXPLAINED = 0.1  # the share of an error that a mistake may leave unaccounted for
Candidates = Iterable[tuple[Mistake, dict[str, NDArray]]]


class Evidence(NamedTuple):
    """What is known of a true gradient: its entries, or its products with some directions."""

    shape: tuple[int, ...]
    values: NDArray  # flat
    measure: Callable[[NDArray], NDArray] = np.ravel  # what those values would be for a given gradient

    @staticmethod
    def of(gradient: NDArray) -> "Evidence":
        return Evidence(gradient.shape, gradient.ravel())

    def misfit(self, gradient: NDArray) -> float:
        return norm(self.measure(gradient) - self.values) if gradient.shape == self.shape else np.inf


def faulty_gradients(dout: NDArray, steps: ForwardSteps | MultiHeadForwardSteps) -> Candidates:
    for mistake in MISTAKES.values():
        if mistake.name != "half-precision-sum":  # no two orders of summing round alike: see _is_half_rounding
            yield from ((mistake, gradients) for gradients in mistake.forms(dout, steps))


@np.errstate(all="ignore")
def diagnose(
    wrong: Mapping[str, NDArray], truth: Mapping[str, Evidence], candidates: Candidates = ()
) -> list[Diagnosis]:
    """Diagnoses for the wrong gradients, each of which keeps the dtype that it came in."""
    given = {name: gradient.astype(np.float64) for name, gradient in wrong.items()}
    matches = _matches(given, truth, candidates)
    found, reach = [], Counter(mistake for fits in matches.values() for mistake in fits)
    for name, gradient in given.items():
        if matches[name]:  # of mistakes that fit about as well, the first that explains the most gradients
            closest = min(matches[name].values())
            fitting = [mistake for mistake, left in matches[name].items() if left <= 2 * closest + 1e-9]
            found.append(MISTAKES[max(fitting, key=reach.__getitem__)].found_in(name))
        elif general := next(_general(name, gradient, wrong[name].dtype, truth), None):
            found.append(general)
    return merged(found)


def merged(diagnoses: Iterable[Diagnosis]) -> list[Diagnosis]:
    """One diagnosis for each mistake, with all of its inputs."""
    inputs: dict[Diagnosis, dict[str, None]] = {}
    for diagnosis in diagnoses:
        inputs.setdefault(replace(diagnosis, inputs=()), {}).update(dict.fromkeys(diagnosis.inputs))
    return [replace(diagnosis, inputs=tuple(names)) for diagnosis, names in inputs.items()]


def _matches(
    given: Mapping[str, NDArray], truth: Mapping[str, Evidence], candidates: Candidates
) -> dict[str, dict[str, float]]:
    """By gradient and by each mistake that explains it, the share of its error that is left over."""
    matches: dict[str, dict[str, float]] = {name: {} for name in given}
    misfits = {name: truth[name].misfit(gradient) for name, gradient in given.items()}
    errors = {name: misfit if np.isfinite(misfit) else norm(given[name]) for name, misfit in misfits.items()}
    for mistake, gradients in candidates:
        for name in given.keys() & gradients.keys():
            if errors[name] and gradients[name].shape == given[name].shape:
                left = norm(given[name] - gradients[name]) / errors[name]
                if left < matches[name].get(mistake.name, UNEXPLAINED):
                    matches[name][mistake.name] = left
    return matches


def _general(name: str, gradient: NDArray, dtype: np.dtype, truth: Mapping[str, Evidence]) -> Iterator[Diagnosis]:
    """Mistakes that show without knowing what the function computes, the likeliest first."""
    evidence = truth[name]

    def fits(candidate: NDArray, other: Evidence = evidence) -> bool:
        return other.misfit(candidate) < UNEXPLAINED * min(norm(other.values), evidence.misfit(gradient))

    extra_axes = tuple(range(gradient.ndim - len(evidence.shape)))
    if extra_axes and fits(gradient.sum(axis=extra_axes)):
        yield MISTAKES["batch-not-summed"].found_in(name)
    if gradient.size > 2 and any(fits(gradient, other) for key, other in truth.items() if key != name):
        yield MISTAKES["gradients-swapped"].found_in(name)
    if gradient.ndim > 1 and fits(gradient.mT):
        explanation = "Its last two axes are the wrong way round."
        yield Diagnosis(
            "transposed", "the gradient is transposed", explanation, "for Y = X W: dX = dY Wᵀ,  dW = Xᵀ dY", (name,)
        )
    if gradient.shape != evidence.shape or not evidence.values.any():
        return
    if not gradient.any():
        explanation = "It is never written, or the input is cut off from the graph (detach, stop_gradient, no_grad)."
        yield Diagnosis(
            "zero", "the gradient is zero", explanation, "every use of an input adds to its gradient", (name,)
        )
    factor = evidence.measure(gradient) @ evidence.values / (evidence.values @ evidence.values)
    if evidence.values.size > 2 and fits(gradient / factor):
        title = (
            "the sign is reversed" if abs(factor + 1) < 1e-3 else f"the gradient is {factor:.4g} times the right one"
        )
        explanation = "Look for a constant that is missing or applied twice, or a mean in place of a sum."
        yield Diagnosis("constant-factor", title, explanation, f"this gradient / {factor:.4g}", (name,))
    if dtype.itemsize > 2 and _is_half_rounding(gradient, evidence):
        yield MISTAKES["half-precision-sum"].found_in(name)


def _is_half_rounding(gradient: NDArray, evidence: Evidence) -> bool:
    size = evidence.misfit(gradient) / norm(evidence.values)
    halves = (gradient.astype(half).astype(np.float64) for half in (np.float16, ml_dtypes.bfloat16))
    if any(np.array_equal(half, gradient) for half in halves):
        return size < 0.2 and np.unique(gradient).size > 4
    has_entries = evidence.measure is np.ravel
    return 1e-4 < size < 0.02 and has_entries and _is_noise(gradient.ravel() - evidence.values, evidence.shape)


def _is_noise(errors: NDArray, shape: tuple[int, ...]) -> bool:
    """Whether errors look like rounding: they touch most entries, and follow no few patterns along the rows."""
    table = errors.reshape(-1, shape[-1]) if shape else errors[None]
    if min(table.shape) < 3 or not np.isfinite(table).all():
        return False
    is_widespread = np.median(np.abs(table)) > 0.1 * norm(table) / table.size**0.5
    return bool(is_widespread and np.linalg.norm(table, 2) < 0.9 * norm(table))
