"""Finds out whether a user's function is attention, a multi-head layer or a softmax, so that a mistake can be named."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attngrad import reference
from attngrad.arguments import Options
from attngrad.check.diagnosis import Candidates, faulty_gradients
from attngrad.check.faulty import SOFTMAX_RULES
from attngrad.check.mistakes import MISTAKES, right_gradients
from attngrad.check.numerics import epsilon, norm
from attngrad.check.signatures import ALIASES

MAX_SCORES = 2**20  # diagnosis builds full tables, dozens of times


class Recognised(NamedTuple):
    right: dict[str, NDArray]  # the gradients, by the user's names
    candidates: Candidates


class _Call(NamedTuple):
    """A guess at what the function computes."""

    names: dict[str, str]  # the user's, by role
    steps: reference.ForwardSteps | reference.MultiHeadForwardSteps
    length_first: bool = False  # the user's arrays are (B, L, H, D)

    def arranged(self, x: NDArray) -> NDArray:
        return x.swapaxes(1, 2) if self.length_first else x

    def theirs(self, gradients: dict[str, NDArray]) -> dict[str, NDArray]:
        return {
            self.names.get(role, role): self.arranged(x) if role in self.names else x for role, x in gradients.items()
        }


def recognise(inputs: Mapping[str, Any], floats: list[str], out: NDArray, dout: NDArray) -> Recognised | None:
    """`inputs` holds NumPy arrays and plain values; `floats` names those that are floating-point arrays."""
    tolerance = max(1e-5, 20 * epsilon(out.dtype, *(inputs[name].dtype for name in floats)))
    inputs = dict(inputs) | {name: inputs[name].astype(np.float64) for name in floats}
    out, dout = out.astype(np.float64), dout.astype(np.float64)

    def gives_out(candidate: NDArray) -> bool:
        return candidate.shape == out.shape and norm(candidate - out) < tolerance * norm(out)

    for name, axis in itertools.product(floats, range(out.ndim)):
        z = inputs[name]
        if z.shape == out.shape and gives_out(reference.softmax(z.swapaxes(axis, -1)).swapaxes(axis, -1)):
            p, dp = out.swapaxes(axis, -1), dout.swapaxes(axis, -1)
            faults = [(MISTAKES[rule], {name: dz(p, dp).swapaxes(axis, -1)}) for rule, dz in SOFTMAX_RULES.items()]
            return Recognised({name: reference.softmax_backward(p, dp).swapaxes(axis, -1)}, faults)

    for call in itertools.chain(_layers(inputs, floats), _attentions(inputs, floats)):
        steps = call.steps
        if gives_out(call.arranged(steps.O if isinstance(steps, reference.ForwardSteps) else steps.out)):
            upstream = call.arranged(dout)
            candidates = ((mistake, call.theirs(faulty)) for mistake, faulty in faulty_gradients(upstream, steps))
            return Recognised(call.theirs(right_gradients(upstream, steps)), candidates)
    return None


def _roles(roles: tuple[str, ...], floats: list[str]) -> dict[str, str]:
    """The user's name for each role: by spelling if all are found so, or else by position."""
    spelled = {name.rpartition(".")[2].lower().replace("_", ""): name for name in floats}
    if all(role.lower() in spelled for role in roles):
        return {role: spelled[role.lower()] for role in roles}
    return dict(zip(roles, floats, strict=False)) if len(floats) >= len(roles) else {}


def _settings(inputs: Mapping[str, Any], queries: int, keys: int) -> Iterator[dict[str, Any]]:
    """Options that are among the inputs, with the usual values of those that a function keeps to itself."""
    stated = {}
    for name, value in inputs.items():
        meanings = ALIASES.get(name, (name,))
        option = meanings[0] if getattr(value, "dtype", None) == np.bool_ else meanings[-1]
        if option in Options.__annotations__:
            stated[option] = value
    for scale in None, 1.0:
        yield {"scale": scale} | stated
        for offset in dict.fromkeys((0, keys - queries)):
            yield {"scale": scale, "causal": True, "q_offset": offset} | stated


def _attentions(inputs: Mapping[str, Any], floats: list[str]) -> Iterator[_Call]:
    if names := _roles(("q", "k", "v"), floats):
        arrays = [inputs[name] for name in names.values()]
        for length_first in (False, True) if all(x.ndim == 4 for x in arrays) else (False,):
            q, k, v = (x.swapaxes(1, 2) if length_first else x for x in arrays)
            if q.ndim == k.ndim >= 2 and np.prod(q.shape[:-1]) * k.shape[-2] <= MAX_SCORES:
                for options in _settings(inputs, q.shape[-2], k.shape[-2]):
                    with suppress(ValueError, TypeError):  # then it is not attention
                        yield _Call(names, reference.attention_forward(q, k, v, **options), length_first)


def _layers(inputs: Mapping[str, Any], floats: list[str]) -> Iterator[_Call]:
    if names := _roles(("X", "Wq", "Wk", "Wv", "Wo"), floats):
        X, Wq, Wk, Wv, Wo = (inputs[name] for name in names.values())
        if X.ndim >= 2 and Wq.ndim == 2:
            most = min(MAX_SCORES // max(int(np.prod(X.shape[:-1])) * X.shape[-2], 1), Wq.shape[1], 64)
            for heads in (count for count in range(1, most + 1) if Wq.shape[1] % count == 0):
                for options in _settings(inputs, X.shape[-2], X.shape[-2]):
                    with suppress(ValueError, TypeError):
                        yield _Call(names, reference.multi_head_forward(X, Wq, Wk, Wv, Wo, heads, **options))
