"""A user's attention function, called with attngrad's option names and (B, H, L, D) NumPy arrays."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attngrad.check.cases import OPTIONS_AND_OFFSET
from attngrad.check.libraries import NumPy, duplicate, fetch, named_gradients
from attngrad.check.signatures import ALIASES, parameters, with_keywords

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")
PARAMETERS = (*OPTIONS_AND_OFFSET, "seed", "enable_gqa")
_SAVED = ("out", "lse")  # a backward function may ask for these
_SEED = 1234


class KernelError(Exception):
    """The user's function raised an exception, or cannot be judged on this input."""

    def __init__(self, message: str, *, in_backward: bool = False, declined: bool = False) -> None:
        super().__init__(message)
        self.in_backward, self.declined = in_backward, declined

    @staticmethod
    def of(error: Exception, in_backward: bool) -> "KernelError":
        message = f"{'backward' if in_backward else 'forward'} raised {type(error).__name__}"
        if reason := " ".join(str(error).split())[:200]:
            message += f": {reason}"
        return KernelError(message, in_backward=in_backward, declined=isinstance(error, NotImplementedError))


class Kernel:
    def __init__(
        self,
        forward: Callable[..., Any],
        backward: Callable[..., Any] | None,
        library: NumPy,
        layout: str,
        names: Mapping[str, str],
    ) -> None:
        self.forward, self.backward, self.library, self.layout = with_keywords(forward), backward, library, layout
        self.calls = 0
        self.always_causal = False  # it has no such option, but its first output showed a causal mask
        self.defaults, self.open_ended = parameters("forward", self.forward, 3)
        self.names = self._match(names)  # from our name for an option to theirs
        self.unrecognised = [name for name in self.defaults if name not in self.names.values()]
        self.backward_defaults, open_ended = parameters("backward", backward, 4) if backward else ({}, False)
        if open_ended:
            self.backward_defaults = dict.fromkeys(self.names.values()) | self.backward_defaults
        unmet = [name for name in self.backward_defaults if name not in (*self.names.values(), *_SAVED)]
        _check_optional("forward", self.unrecognised, self.defaults)
        _check_optional("backward", unmet, self.backward_defaults)
        self.unrecognised += [name for name in unmet if name not in self.unrecognised]

    def run(
        self, arguments: Mapping[str, Any], wanted: Sequence[str] = DIFFERENTIABLE, backward: bool = True
    ) -> dict[str, NDArray | None]:
        """The output as "out", and "lse" if it is asked for, and the gradients under their inputs' names."""
        wanted = [name for name in wanted if name in arguments]
        returned: list[Any] = []

        def call(sent: Mapping[str, Any]) -> Any:
            self.calls += 1
            result = self.forward(sent["q"], sent["k"], sent["v"], **self._keywords(sent))
            returned[:] = result if isinstance(result, tuple | list) else [result]
            return returned[0]

        in_backward = False
        try:
            with self.library.seeded(_SEED):  # so that a dropout pattern repeats from one forward call to the next
                sent = self._send(arguments)
                pullback = None if self.backward else self.library.run(call, sent, wanted)[1]
                if pullback is None:
                    call(sent)
                out = self._receive("out", returned[0])
                results: dict[str, NDArray | None] = {"out": out}
                if arguments.get("return_lse"):
                    results["lse"] = self._receive("lse", returned[1]) if len(returned) > 1 else None
                if not backward or out.shape != arguments["dout"].shape:
                    return results
                in_backward = True
                found = pullback(sent["dout"]) if pullback else self._call_backward(self._send(arguments), returned)
                return results | {
                    name: None if found.get(name) is None else self._receive(name, found[name]) for name in wanted
                }
        except Exception as error:
            raise KernelError.of(error, in_backward) from error

    def wrapped(self, wrapper: Callable[..., Any]) -> "Kernel":
        """The same kernel, called as `wrapper(forward, q, k, v, ...)`."""
        other = copy.copy(self)
        other.forward = functools.partial(wrapper, self.forward)
        return other

    def dropout_pattern(self, arguments: Mapping[str, Any]) -> NDArray[np.bool_]:
        """With V as the identity, the output is the table of weights. No shape changes, so it comes in strips."""
        v = arguments["v"]
        keys, width = v.shape[-2:]
        level = {**arguments, "q": duplicate(arguments["q"], np.zeros(1))}  # equal weights, so that none underflows

        def strip(start: int) -> NDArray:
            out = self.run(level | {"v": duplicate(v, np.eye(keys, width, -start))}, backward=False)["out"]
            if out is None or out.shape != arguments["dout"].shape:
                raise KernelError("the output has the wrong shape, so its dropout pattern cannot be read")
            return out[..., : keys - start] != 0

        strips = [strip(start) for start in range(0, keys, width)]
        if not np.array_equal(strip(0), strips[0]):
            raise KernelError(
                "its dropout pattern does not repeat; take a seed, or use the global generator", declined=True
            )
        return np.concatenate(strips, axis=-1)

    def _match(self, stated: Mapping[str, str]) -> dict[str, str]:
        names = {ours: theirs for theirs in self.defaults for ours in ALIASES.get(theirs, ())}
        names |= {name: name for name in PARAMETERS if name in self.defaults}
        pairs = [(a, b) if a in PARAMETERS else (b, a) for a, b in stated.items()]  # either way round
        for ours, theirs in pairs:
            if ours not in PARAMETERS:
                raise ValueError(f"names pairs {theirs!r} with {ours!r}; one must be among {', '.join(PARAMETERS)}")
            if theirs not in self.defaults and not self.open_ended:
                raise ValueError(
                    f"names has {theirs!r}, but forward's options are {', '.join(self.defaults) or 'none'}"
                )
        return {ours: theirs for ours, theirs in names.items() if theirs not in dict(pairs).values()} | dict(pairs)

    def _keywords(self, sent: Mapping[str, Any]) -> dict[str, Any]:
        """An option that is not in use is passed as its neutral value, where the function's default may not be that."""
        keywords = {
            theirs: None for theirs in self.names.values() if self.defaults.get(theirs) is inspect.Parameter.empty
        }
        neutral: dict[str, Any] = {"causal": False, "dropout": 0.0, "return_lse": False, "q_offset": 0, "seed": _SEED}
        if self.defaults.get(self.names.get("scale", "")) is not None:
            neutral["scale"] = max(sent["q"].shape[self.layout.index("d")], 1) ** -0.5
        neutral["enable_gqa"] = (
            "h" in self.layout and len({sent[name].shape[self.layout.index("h")] for name in "qk"}) > 1
        )
        return keywords | {self.names[name]: x for name, x in (neutral | dict(sent)).items() if name in self.names}

    def _call_backward(self, sent: Mapping[str, Any], returned: Sequence[Any]) -> dict[str, Any]:
        assert self.backward is not None
        keywords = self._keywords(sent) | dict(zip(_SAVED, returned, strict=False))
        keywords = {name: value for name, value in keywords.items() if name in self.backward_defaults}
        result = self.backward(sent["dout"], sent["q"], sent["k"], sent["v"], **keywords)
        extras = [name for name in DIFFERENTIABLE[3:] if name in self.names]
        if type(result) in (tuple, list):  # dq, dk, dv, then those of all extras or only of those in use
            extras = extras if len(result) >= 3 + len(extras) else [name for name in extras if name in sent]
            extras = extras[: max(len(result) - 3, 0)]
        found = named_gradients(result, [*"qkv", *extras])
        theirs = {name: found.get(self.names[name], found.get(f"d{self.names[name]}")) for name in extras}
        return theirs | found

    def _axes(self, name: str) -> tuple[str, str]:
        """An array's axes for us, and for the function."""
        if name in ("q", "k", "v", "dout", "out"):
            return "bhld", self.layout
        ours = {"mask": "bhlk", "bias": "bhlk", "lse": "bhl", "key_mask": "bl", "segments": "bl"}.get(name, "n")
        return ours, "".join(axis for axis in ours if axis not in "bh" or axis in self.layout)

    def _send(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        def send(name: str, value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(send(name, part) for part in value)
            if not isinstance(value, np.ndarray):
                return value
            ours, theirs = self._axes(name)
            present = value[tuple(slice(None) if axis in theirs else 0 for axis in ours)]
            kept = [axis for axis in ours if axis in theirs]
            return self.library.send(duplicate(present.transpose([kept.index(axis) for axis in theirs]), guarded=True))

        return {name: send(name, value) for name, value in arguments.items()}

    def _receive(self, name: str, value: Any) -> NDArray:
        array = fetch(value, name).copy()
        ours, theirs = self._axes(name)
        if array.ndim != len(theirs):
            return array
        ordered = array.transpose([theirs.index(axis) for axis in ours if axis in theirs])
        return ordered[tuple(slice(None) if axis in theirs else None for axis in ours)]


def _check_optional(role: str, unrecognised: Sequence[str], defaults: Mapping[str, Any]) -> None:
    if needed := [name for name in unrecognised if defaults[name] is inspect.Parameter.empty]:
        raise TypeError(
            f"{role} needs {', '.join(needed)}, which the checker does not recognise; give it a default, or "
            f"say which option it is, as in names={{'scale': {needed[0]!r}}}. The options are {', '.join(PARAMETERS)}"
        )
