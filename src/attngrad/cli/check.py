"""attngrad check: judge a function, or the results that a kernel left in a file."""

import argparse
import contextlib
import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attngrad.arguments import FLOAT_DTYPES, check_like, type_name
from attngrad.check import Report, check_attention, check_gradients, check_results
from attngrad.check.attention import checked_layout
from attngrad.cli.attention_file import ARRAY_OPTIONS, RESULTS, add_option_flags, flag_options, read_attention_file
from attngrad.cli.display import flag_name, print_json
from attngrad.cli.status import FINE, NEGATIVE_VERDICT
from attngrad.files import ARRAY_SUFFIXES

_FOR_FUNCTIONS = ("backward", "library", "device", "head_sizes", "length_multiple", "names", "skip", "strict")
_FOR_BOTH = ("dtypes", "layout")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        metavar="MODULE:FUNCTION|FILE",
        help="an attention function; or one of no arguments that returns (forward, inputs[, backward]); or an .npz or "
        f".safetensors file with q, k, v, dout, any of {', '.join(ARRAY_OPTIONS)}, and some of {', '.join(RESULTS)}",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--heat-map", action="store_true", help="also show where the errors lie")
    parser.add_argument("--dtypes", "--dtype", nargs="+", choices=FLOAT_DTYPES, help="those that the kernel works in")
    parser.add_argument("--layout", help="the order of the batch, head, length and size axes (default: bhld)")
    group = parser.add_argument_group("for an attention function", "as in attngrad.check_attention")
    group.add_argument("--backward", metavar="MODULE:FUNCTION", help="its backward pass; NumPy code needs one")
    group.add_argument("--library", choices=("numpy", "torch", "jax"), help="default: numpy with --backward, or torch")
    group.add_argument("--device", help="where PyTorch tensors are put")
    group.add_argument("--head-sizes", nargs="+", type=int, metavar="N", help="those that it supports")
    group.add_argument("--length-multiple", type=int, metavar="N", help="try only lengths that are multiples of N")
    group.add_argument("--names", nargs="+", type=_pair, metavar="OPTION=NAME", help="its own names for options")
    group.add_argument("--skip", nargs="+", metavar="WHAT", help="options and features to leave out")
    group.add_argument("--strict", action="store_const", const=True, help="count the hard cases in the verdict")
    add_option_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    if _names_a_function(arguments.target):
        with contextlib.redirect_stdout(sys.stderr):  # what the user's code prints must not spoil the JSON
            report = _check_function(arguments)
    else:
        report = _check_file(arguments)
    if arguments.json:
        print_json(report.to_dict() | ({"heat_map": report.heat_map()} if arguments.heat_map else {}))
    else:
        print(f"{report}\n\n{report.heat_map()}" if arguments.heat_map else report)
    return FINE if report.ok else NEGATIVE_VERDICT


def _names_a_function(target: str) -> bool:
    """A file's path may have a colon too, as after a drive's letter."""
    _, colon, name = target.rpartition(":")
    return bool(colon) and all(map(str.isidentifier, name.split("."))) and not name.lower().endswith(ARRAY_SUFFIXES)


def _check_file(arguments: argparse.Namespace) -> Report:
    _refuse(_given(arguments, _FOR_FUNCTIONS), "a file")
    path = Path(arguments.target)
    if path.suffix.lower() not in ARRAY_SUFFIXES:
        raise ValueError(f"{path} is neither MODULE:FUNCTION nor a file that ends in .npz or .safetensors")
    call = read_attention_file(path, arguments)
    if not call.results:
        raise ValueError(f"{path} holds no result to check; add some of {', '.join(RESULTS)}")
    arrays = {"q": call.q, "k": call.k, "v": call.v, "dout": call.dout}
    if arguments.dtypes:
        dtype, *others = arguments.dtypes
        if others:
            raise ValueError("a file's kernel worked in one dtype, but --dtypes has several")
        arrays = {name: _rounded(name, array, dtype) for name, array in arrays.items()}
    arrays |= call.results
    options: dict[str, Any] = dict(call.options)
    if arguments.layout:
        layout = checked_layout(arguments.layout)
        for name in arrays.keys() - {"dbias", "dsinks"}:
            arrays[name] = _in_our_layout(name, arrays[name], layout)
        if "b" in layout and "h" not in layout:  # without an axis for its one head, the batch would be taken for heads
            arrays, options = _with_head_axis(arrays), _with_head_axis(options)
    q, k, v, dout = (arrays.pop(name) for name in ("q", "k", "v", "dout"))
    return check_results(q, k, v, dout, arrays, **options)


@np.errstate(over="ignore")  # the report speaks of inputs that are not finite
def _rounded(name: str, array: NDArray, dtype: str) -> NDArray:
    check_like(name, array, array.shape, name)  # integers may be raw bits, which a cast would misread
    return array.astype(dtype)


def _with_head_axis(values: dict[str, Any]) -> dict[str, Any]:
    return {name: x[:, None] if isinstance(x, np.ndarray) and x.ndim == 3 else x for name, x in values.items()}


def _in_our_layout(name: str, array: NDArray, layout: str) -> NDArray:
    if array.ndim != len(layout):
        raise ValueError(f"{name} has shape {array.shape}, but --layout has {len(layout)} axes")
    return array.transpose([layout.index(axis) for axis in "bhld" if axis in layout])


def _check_function(arguments: argparse.Namespace) -> Report:
    options = flag_options(arguments)
    seed = options.pop("seed", 0)
    _refuse(options, "a function, whose signature says which options to try")
    function, stated = _load(arguments.target), _given(arguments, _FOR_FUNCTIONS + _FOR_BOTH)
    if _takes_arguments(function):
        stated |= {"backward": _load(arguments.backward)} if arguments.backward else {}
        stated["names"] = dict(arguments.names or ())
        return check_attention(function, seed=seed, **stated)
    _refuse(stated, "a function of no arguments")
    try:
        parts = function()
        if not isinstance(parts, tuple) or len(parts) not in (2, 3):
            raise TypeError(
                f"it returned a {type_name(parts)}; expected (forward, inputs) or (forward, inputs, backward)"
            )
        return check_gradients(*parts, seed=seed)
    except Exception as error:  # left alone, it would exit with the status of a wrong gradient
        raise ValueError(f"checking {arguments.target} raised {type(error).__name__}: {error}") from error


def _load(target: str) -> Any:
    """MODULE is importable from the current folder, or is the path of a .py file."""
    module, _, name = target.rpartition(":")
    if not module:
        raise ValueError(f"{target!r} is not of the form MODULE:FUNCTION")
    path = Path(module).resolve(strict=True) if module.endswith(".py") else None
    sys.path.insert(0, str(path.parent if path else Path.cwd()))
    try:
        found = importlib.import_module(path.stem if path else module)
        if path and Path(getattr(found, "__file__", None) or "").resolve() != path:
            raise ImportError(f"another module is already called {path.stem}; rename the file")
        for attribute in name.split("."):
            found = getattr(found, attribute)
    except Exception as error:
        raise ValueError(f"cannot load {target}: {type(error).__name__}: {error}") from error
    return found


def _takes_arguments(function: Any) -> bool:
    try:
        return bool(inspect.signature(function).parameters)
    except (ValueError, TypeError):  # built in, or not a function, which check_attention will say
        return True


def _given(arguments: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _refuse(flags: dict[str, Any], target: str) -> None:
    if flags:
        raise ValueError(f"{', '.join(map(flag_name, flags))} cannot be used with {target}")


def _pair(text: str) -> tuple[str, str]:
    option, _, name = text.partition("=")
    if not option or not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form OPTION=NAME, such as scale=temperature")
    return option, name
