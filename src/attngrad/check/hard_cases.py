"""Inputs that real attention kernels have got wrong. Each is judged on the values that it was made to test."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attngrad.check.cases import DROPOUT, POSITIONAL, Case, laid_out, rounded_up
from attngrad.check.kernel import Kernel, KernelError
from attngrad.check.libraries import Torch
from attngrad.check.mistakes import right_gradients
from attngrad.check.oracle import exact_steps
from attngrad.check.report import HardCase

UNTRIED = "hard case 'offsets past 2³¹': it needs tensors of several GB"


class Hard(NamedTuple):
    """q, k and v are the first column of one head; the other columns are 0. dout is 1 there."""

    name: str
    q: Any
    k: Any
    v: Any
    judged: str  # the results that count
    options: dict[str, Any] = {}  # noqa: RUF012
    size: int = 1
    batch: int = 1


def _catalogue(dtype: np.dtype) -> Iterator[Hard]:
    lowest = float(ml_dtypes.finfo(dtype).min)
    for label, fill in {"the lowest finite number": lowest, "-1e9": -1e9}.items():
        if fill >= lowest:
            yield Hard(f"a bias of {label} on every key", [0], [0, 0], [1, 3], "out v", {"bias": [fill, fill]})
    yield Hard("scores of 1e8", [1e4], [1e4, 1e4], [1, 3], "out k")
    for scale in 0.0, -1.0:
        yield Hard(f"causal with scale {scale:g}", [1, 1], [1, 1], [1, 3], "out v", {"causal": True, "scale": scale})
    if dtype == ml_dtypes.bfloat16:
        yield Hard("a rounded output in the row term", [0], [64, 64], [1, 1 + 2**-7], "q")
    yield Hard("a NaN in a query", [np.nan], [1, 1], [1, 3], "out", size=8)
    yield Hard("NaN in a padded key", [1], [1, np.nan], [1, np.nan], "out q k v", {"key_mask": [True, False]})
    yield Hard("a row that sees no key", [1], [1, 2], [1, 3], "out q k v", {"mask": [False, False]})
    wave = np.sin(np.arange(1800.0) ** 2).reshape(3, 600)
    yield Hard("whole tiles hidden by a window", wave[0], wave[1], wave[2], "out q k v", {"window": (10, 0)})
    yield Hard("only the bias needs a gradient", [1], [1, 2], [1, 3], "bias", {"bias": [0.5, -0.5]})
    yield Hard("an empty batch", [1, 1], [1, 1], [1, 3], "out q k v", batch=0)
    yield Hard("no queries", [], [1, 1], [1, 3], "out q k v")
    yield Hard("no keys", [1, 1], [], [], "out q k v")


class HardCases:
    """Runs them as written where the function allows it, and otherwise padded to sizes that it takes."""

    def __init__(self, kernel: Kernel, options: list[str], multiple: int, any_size: bool) -> None:
        self.kernel, self.options, self.multiple, self.any_size = kernel, options, multiple, any_size
        self.details: dict[str, dict[str, str]] = {}  # by case and dtype; "" is a pass
        self.reasons: dict[str, str] = {}  # why a case could not run

    def run(self, base: Case) -> None:
        for hard in _catalogue(base.dtype):
            self._record(hard.name, base, self._values, hard)
        self._record("more values than keys", base, self._mismatch)
        if isinstance(self.kernel.library, Torch) and self.kernel.backward is None:
            self._record("dropout under checkpointing", base, self._checkpoint)

    def results(self) -> list[HardCase]:
        cases = []
        for name, details in self.details.items():
            failed = [dtype for dtype, detail in details.items() if detail]
            cases.append(HardCase(name, not failed, f"{details[failed[0]]} ({', '.join(failed)})" if failed else ""))
        return cases

    def not_tried(self) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for name, reason in self.reasons.items():
            if name not in self.details:
                by_reason.setdefault(reason, []).append(repr(name))
        return [*(f"hard case {', '.join(names)}: {reason}" for reason, names in by_reason.items()), UNTRIED]

    def _record(self, name: str, base: Case, test: Any, *arguments: Any) -> None:
        try:
            detail = test(base, *arguments)
        except KernelError as error:
            self.reasons.setdefault(name, str(error))
        else:
            self.details.setdefault(name, {})[base.dtype.name] = detail

    def _need(self, *options: str) -> None:
        if missing := [name for name in options if name not in self.options]:
            raise KernelError(f"it needs {' and '.join(missing)}")

    def _values(self, base: Case, hard: Hard) -> str:
        if not hard.batch and "b" not in base.layout:
            raise KernelError("it needs a batch axis")
        try:
            arguments = self._build(hard, base, hard.size if self.any_size else base.size, square=False)
            results = self._call(hard, arguments)
        except KernelError:
            arguments = self._build(hard, base, base.size, square=True)
            results = self._call(hard, arguments)
        steps = exact_steps(arguments | ({"causal": True, "q_offset": 0} if self.kernel.always_causal else {}))
        right = right_gradients(arguments["dout"].astype(np.float64), steps) | {"out": steps.O}
        for name in hard.judged.split():
            result, label = results.get(name), name if name == "out" else f"d{name}"
            if result is None and name == "bias":
                raise KernelError("no gradient comes back for the bias")
            if result is None or result.shape != right[name].shape:
                return f"{label} is missing or has the wrong shape"
            # Loose enough for any rounding, since these faults are gross.
            tolerance = 0.05 * np.abs(np.nan_to_num(right[name])).max(initial=0) + 0.02
            off = ~np.isclose(result.astype(np.float64), right[name], rtol=0, atol=tolerance, equal_nan=True)
            if off.any():
                return f"{label} has {float(result[off][0]):.4g} where {right[name][off][0]:.4g} is right"
        return ""

    def _call(self, hard: Hard, arguments: dict[str, Any]) -> dict[str, NDArray | None]:
        """An option that the function lacks is put in the form of one that it has, where that says the same."""
        arguments = dict(arguments)
        if "key_mask" in arguments and "key_mask" not in self.options:
            scores = (*arguments["q"].shape[:-1], arguments["k"].shape[-2])
            arguments["mask"] = np.broadcast_to(arguments.pop("key_mask"), scores).copy()
        if "window" in arguments and "window" not in self.options:
            length = arguments["q"].shape[-2]
            band = np.tri(length, dtype=bool) & ~np.tri(length, k=-arguments.pop("window")[0] - 1, dtype=bool)
            arguments["mask"] = band[None, None]
        if "mask" in hard.options and "mask" not in self.options and "key_mask" in self.options:
            arguments["key_mask"] = arguments.pop("mask")[:, 0, 0]
        if self.kernel.always_causal:
            arguments.pop("causal", None)
        self._need(*(name for name in arguments if name not in ("q", "k", "v", "dout")))
        return self.kernel.run(arguments, ["bias"] if hard.judged == "bias" else ["q", "k", "v"])

    def _build(self, hard: Hard, base: Case, size: int, square: bool) -> dict[str, Any]:
        queries, keys = (rounded_up(len(x), self.multiple) for x in (hard.q, hard.k))
        positional = self.kernel.always_causal or not hard.options.keys().isdisjoint(POSITIONAL)
        if queries and keys and (square or positional):
            queries = keys = max(queries, keys)

        def table(column: Any, length: int) -> NDArray:
            x = np.zeros((hard.batch, 1, length, size), base.dtype)
            x[..., 0] = np.resize(column, length)
            return laid_out(x, base.layout)

        arguments: dict[str, Any] = {"q": table(hard.q, queries), "k": table(hard.k, keys), "v": table(hard.v, keys)}
        arguments |= {"dout": table([1], queries)} | hard.options
        for name, dtype in ("mask", np.dtype(bool)), ("bias", base.dtype):
            if name in arguments:
                arguments[name] = np.tile(np.resize(arguments[name], keys), (1, 1, queries, 1)).astype(dtype)
        if "key_mask" in arguments:
            arguments["key_mask"] = np.resize(arguments["key_mask"], (1, keys))
        return arguments

    def _mismatch(self, base: Case) -> str:
        keys = rounded_up(5, self.multiple)
        arguments = base.of_length(keys).build(0) | {"v": base.of_length(keys + self.multiple).build(0)["v"]}
        try:
            self.kernel.run(arguments, backward=False)
        except KernelError:
            return ""
        return f"{keys} keys and {keys + self.multiple} values gave a result, not an error"

    def _checkpoint(self, base: Case) -> str:
        from torch.utils.checkpoint import checkpoint

        self._need("dropout")
        arguments = base.of_length(rounded_up(64, self.multiple)).build(0) | {"dropout": DROPOUT}
        plain = self.kernel.run(arguments).get("v")
        checkpointed = self.kernel.wrapped(partial(checkpoint, use_reentrant=False))
        again = checkpointed.run(arguments).get("v")
        if plain is None or again is None or plain.shape != again.shape:
            return "dv is missing or has the wrong shape"
        same = np.allclose(plain.astype(np.float64), again.astype(np.float64), rtol=0.05, atol=0.02, equal_nan=True)
        return "" if same else "the recomputed pattern is not the first one"
