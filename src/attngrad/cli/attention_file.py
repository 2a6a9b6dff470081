"""An attention call kept in a file: its arrays by name, and its plain options as command-line flags."""

import argparse
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from attngrad.files import read_arrays

INPUTS = ("q", "k", "v", "dout")
ARRAY_OPTIONS = ("mask", "bias", "key_mask", "segments", "alibi", "sinks")
RESULTS = ("out", "dq", "dk", "dv", "dbias", "dsinks")
_FLAGS = ("scale", "causal", "window", "q_offset", "softcap", "dropout", "seed")
_MAX_EMPTY_EXTENT = 2**24


class AttentionFile(NamedTuple):
    q: NDArray
    k: NDArray
    v: NDArray
    dout: NDArray
    options: dict[str, Any]  # for attngrad.attention, from the file and the flags
    results: dict[str, NDArray]  # those of RESULTS that the file holds


def add_option_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("attention options", "as in attngrad.attention")
    group.add_argument("--scale", type=float, help="the factor on q·k (default: 1/sqrt(head size))")
    group.add_argument("--causal", action="store_const", const=True, help="hide the keys after each query")
    group.add_argument(
        "--window", nargs=2, type=_bound, metavar=("LEFT", "RIGHT"), help="keys seen on each side; 'none' is no bound"
    )
    group.add_argument("--q-offset", type=int, metavar="N", help="the first query's position among the keys")
    group.add_argument("--softcap", type=float, metavar="CAP", help="squash the scores into ±CAP")
    group.add_argument("--dropout", type=float, metavar="RATE", help="the share of weights to drop; needs --seed")
    group.add_argument("--seed", type=int, help="fixes the dropout pattern")


def flag_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options that were given as flags."""
    options = {name: value for name in _FLAGS if (value := getattr(arguments, name)) is not None}
    if options.get("dropout") and "seed" not in options:
        raise ValueError("--dropout needs --seed, or no other run could draw the same pattern")
    return options


def read_attention_file(path: Path, arguments: argparse.Namespace) -> AttentionFile:
    """Names may be in any letter case (Q, dOut). An unknown one is refused, as it may be a misspelt option."""
    stored = read_arrays(path)
    arrays = {name.lower(): array for name, array in stored.items()}
    if len(arrays) < len(stored):
        raise ValueError(f"{path} has names that differ only in letter case: {_listed(stored)}")
    if missing := [name for name in INPUTS if name not in arrays]:
        raise ValueError(f"{path} lacks {_listed(missing)}; it holds {_listed(stored)} and needs {_listed(INPUTS)}")
    known = INPUTS + ARRAY_OPTIONS + RESULTS
    if unknown := [name for name in stored if name.lower() not in known]:
        remedy = "pass plain options as flags, such as --causal" if set(unknown) & set(_FLAGS) else "rename or remove"
        raise ValueError(f"{path} holds {_listed(unknown)}, but the known names are {_listed(known)}; {remedy}")
    _check_extent(path, arrays["q"], arrays["k"])
    options = flag_options(arguments) | {name: arrays[name] for name in ARRAY_OPTIONS if name in arrays}
    results = {name: arrays[name] for name in RESULTS if name in arrays}
    return AttentionFile(arrays["q"], arrays["k"], arrays["v"], arrays["dout"], options, results)


def _check_extent(path: Path, q: NDArray, k: NDArray) -> None:
    """Empty arrays take no room in a file, however long their other axes, but the reference walks along those."""
    if not q.size and math.prod(filter(None, q.shape)) * max((1, *k.shape)) > _MAX_EMPTY_EXTENT:
        raise ValueError(f"{path} has an empty q with very long axes (q: {q.shape}, k: {k.shape}); are those right?")


def _listed(names: Collection[str]) -> str:
    return ", ".join(name if name.isidentifier() else repr(name) for name in names) or "no arrays"


def _bound(text: str) -> int | None:
    try:
        return None if text.lower() == "none" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor 'none'") from None
