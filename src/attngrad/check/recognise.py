"""Finds out whether a user's function is attention, a multi-head layer or a softmax, so that a mistake can be named."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attngrad import reference
from attngrad.arguments import Options
from attngrad.check.diagnosis import Candidates, faulty_gradients, norm
from attngrad.check.faulty import SOFTMAX_RULES
from attngrad.check.mistakes import MISTAKES, right_gradients
from attngrad.check.subject import epsilon

MAX_SCORES = 2**20  # diagnosis builds full tables, dozens of times


class Recognised(NamedTuple):
    right: dict[str, NDArray]  # the gradients, by the user's names
    candidates: Candidates


def recognise(inputs: Mapping[str, Any], floats: list[str], out: NDArray, dout: NDArray) -> Recognised | None:
    """`inputs` holds NumPy arrays and plain values; `floats` names those that are floating-point arrays."""
    tolerance = max(1e-5, 20 * epsilon(out.dtype, *(inputs[name].dtype for name in floats)))
    inputs = dict(inputs) | {name: inputs[name].astype(np.float64) for name in floats}
    out, dout = out.astype(np.float64), dout.astype(np.float64)

    def gives_out(candidate: NDArray) -> bool:
        return candidate.shape == out.shape and norm(candidate - out) < tolerance * norm(out)

    for name, axis in itertools.product(floats, range(out.ndim)):
        if inputs[name].shape == out.shape and gives_out(
            reference.softmax(inputs[name].swapaxes(axis, -1)).swapaxes(axis, -1)
        ):
            p, dp = out.swapaxes(axis, -1), dout.swapaxes(axis, -1)
            faults = [(MISTAKES[rule], {name: dz(p, dp).swapaxes(axis, -1)}) for rule, dz in SOFTMAX_RULES.items()]
            return Recognised({name: reference.softmax_backward(p, dp).swapaxes(axis, -1)}, faults)

    for names, steps in itertools.chain(_layers(inputs, floats), _attentions(inputs, floats)):
        if gives_out(steps.O if isinstance(steps, reference.ForwardSteps) else steps.out):
            candidates = ((mistake, _renamed(faulty, names)) for mistake, faulty in faulty_gradients(dout, steps))
            return Recognised(_renamed(right_gradients(dout, steps), names), candidates)
    return None


def _renamed(gradients: dict[str, NDArray], names: dict[str, str]) -> dict[str, NDArray]:
    return {names.get(role, role): gradient for role, gradient in gradients.items()}


def _roles(roles: tuple[str, ...], floats: list[str]) -> dict[str, str]:
    """The user's name for each role: by spelling if all are found so, or else by position."""
    spelled = {name.lower().replace("_", ""): name for name in floats}
    if all(role.lower() in spelled for role in roles):
        return {role: spelled[role.lower()] for role in roles}
    return dict(zip(roles, floats, strict=False)) if len(floats) >= len(roles) else {}


def _settings(inputs: Mapping[str, Any], queries: int, keys: int) -> Iterator[dict[str, Any]]:
    """Options that are among the inputs, with the usual values of those that a function keeps to itself."""
    stated = {name: value for name, value in inputs.items() if name in Options.__annotations__}
    for scale in None, 1.0:
        yield {"scale": scale} | stated
        for offset in dict.fromkeys((0, keys - queries)):
            yield {"scale": scale, "causal": True, "q_offset": offset} | stated


def _attentions(inputs: Mapping[str, Any], floats: list[str]) -> Iterator[tuple[dict[str, str], Any]]:
    if names := _roles(("q", "k", "v"), floats):
        q, k, v = (inputs[name] for name in names.values())
        if q.ndim == k.ndim >= 2 and np.prod(q.shape[:-1]) * k.shape[-2] <= MAX_SCORES:
            for options in _settings(inputs, q.shape[-2], k.shape[-2]):
                with suppress(ValueError, TypeError):  # then it is not attention
                    yield names, reference.attention_forward(q, k, v, **options)


def _layers(inputs: Mapping[str, Any], floats: list[str]) -> Iterator[tuple[dict[str, str], Any]]:
    if names := _roles(("X", "Wq", "Wk", "Wv", "Wo"), floats):
        X, Wq, Wk, Wv, Wo = (inputs[name] for name in names.values())
        if X.ndim >= 2 and Wq.ndim == 2:
            most = min(MAX_SCORES // max(int(np.prod(X.shape[:-1])) * X.shape[-2], 1), Wq.shape[1], 64)
            for heads in (count for count in range(1, most + 1) if Wq.shape[1] % count == 0):
                for options in _settings(inputs, X.shape[-2], X.shape[-2]):
                    with suppress(ValueError, TypeError):
                        yield names, reference.multi_head_forward(X, Wq, Wk, Wv, Wo, heads, **options)
