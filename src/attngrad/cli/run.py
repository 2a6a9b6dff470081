"""attngrad run: one call forward and backward, checked against the reference, timed and weighed."""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import attngrad
from attngrad.arguments import NUMPY, check_like, prepare
from attngrad.bench import Case, interleaved
from attngrad.bench.timing import seconds_a_call
from attngrad.cli.attention_file import (
    ARRAY_OPTIONS,
    RESULTS,
    AttentionFile,
    add_option_flags,
    flag_options,
    read_attention_file,
)
from attngrad.cli.display import console, print_json, table
from attngrad.cli.status import FINE, NEGATIVE_VERDICT
from attngrad.files import check_destination, write_arrays
from attngrad.problem import Problem
from attngrad.reference.accuracy import expected_results
from attngrad.reference.tables import write_out
from attngrad.units import format_bytes

EXAMPLE = Case(batch=1, heads=4, length=1024, head_size=64)
MAX_CHECKED_SCORES = 2**24  # the reference needs some 2 GB for so many


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help=f".npz or .safetensors with q, k, v, dout and any of {', '.join(ARRAY_OPTIONS)} (default: an example)",
    )
    parser.add_argument("--output", type=Path, metavar="FILE", help=f"write {', '.join(RESULTS)} (those that exist)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    add_option_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    call = read_attention_file(arguments.file, arguments) if arguments.file else _example(arguments)
    problem = prepare(NUMPY, call.q, call.k, call.v, **call.options)
    check_like("dout", call.dout, (*call.q.shape[:-1], call.v.shape[-1]), "the output")
    if arguments.output:
        check_destination(arguments.output, [problem.q, problem.bias, problem.sinks])
        if arguments.file and arguments.output.exists() and arguments.output.samefile(arguments.file):
            raise ValueError(f"--output would replace the inputs in {arguments.file}; choose another file")

    results, figures = _measured(call, problem)
    if arguments.output:
        write_arrays(arguments.output, results)
    if arguments.json:
        print_json(figures)
    else:
        _print_figures(arguments, call, figures)
    return NEGATIVE_VERDICT if figures["agrees"] is False else FINE


def _example(arguments: argparse.Namespace) -> AttentionFile:
    inputs, dout = EXAMPLE.draw()
    return AttentionFile(**inputs, dout=dout, options=flag_options(arguments), results={})


def _measured(call: AttentionFile, problem: Problem) -> tuple[dict[str, NDArray], dict[str, Any]]:
    scores = math.prod(call.q.shape[:-1]) * call.k.shape[-2]
    small = scores <= MAX_CHECKED_SCORES
    results, kept, seconds = _timed(call, with_plain=small)

    # Plain attention keeps the weights, and a byte for each under dropout, where we keep the output and statistics.
    inputs = sum(array.nbytes for array in (call.q, call.k, call.v))
    plain_kept = inputs + scores * (call.q.itemsize + bool(problem.settings.dropout))
    operations = _visible_scores(problem) * (8 * call.q.shape[-1] + 6 * call.v.shape[-1])
    costs = {
        name: {
            "seconds": seconds.get(name),
            "gflops": operations / seconds[name] / 1e9 if name in seconds else None,
            "bytes_kept": nbytes,
        }
        for name, nbytes in (("fused", kept), ("plain", plain_kept))
    }
    verdict = _checked(call, results) if small else _unchecked("the reference would need too much memory")
    return results, costs | verdict


def _timed(call: AttentionFile, with_plain: bool) -> tuple[dict[str, NDArray], int, dict[str, float]]:
    """Our results, the bytes that we keep for the backward pass, and the seconds that each way takes."""
    latest: dict[str, Any] = {}

    def fused() -> None:
        out, saved = attngrad.attention_forward(call.q, call.k, call.v, **call.options)
        grads = attngrad.attention_backward(call.dout, saved)
        latest.update(zip(RESULTS, (out, *grads), strict=True), kept=saved.nbytes)

    @np.errstate(all="ignore")
    def plain() -> None:
        steps = attngrad.reference.attention_forward(call.q, call.k, call.v, **call.options)
        attngrad.reference.attention_backward(call.dout, steps)

    if with_plain:
        timings = interleaved({"fused": fused, "plain": plain}, seconds=0.2)
        seconds = {name: timings.median(name) for name in timings.samples}
    else:
        _compile(call.q.dtype)
        seconds = {"fused": seconds_a_call(fused)}
    return {name: latest[name] for name in RESULTS if latest[name] is not None}, latest["kept"], seconds


def _compile(dtype: np.dtype) -> None:
    x = np.zeros((32, 8), dtype)
    attngrad.attention_backward(*attngrad.attention_forward(x, x, x))


def _visible_scores(problem: Problem) -> int:
    """Counted on a sample of the queries where the whole table would be large."""
    *leading, queries, _ = problem.q.shape
    step = math.ceil(math.prod(leading) * queries * problem.k.shape[-2] / MAX_CHECKED_SCORES) or 1
    rows = np.arange(min(step, queries) // 2, queries, step)
    sample = problem._replace(
        settings=problem.settings._replace(dropout=0.0),
        q=problem.q[..., rows, :1],
        bias=None,
        alibi=None,
        sinks=None,
        mask=None if problem.mask is None else problem.mask.take(rows, axis=-2, mode="clip"),
        query_ids=None if problem.query_ids is None else problem.query_ids[..., rows],
        offsets=rows - np.arange(len(rows)),
    )
    return round(np.count_nonzero(write_out(sample, np.float32).visible) * queries / max(len(rows), 1))


@np.errstate(over="ignore")
def _checked(call: AttentionFile, results: dict[str, NDArray]) -> dict[str, Any]:
    expected = expected_results(call.q, call.k, call.v, call.dout, **call.options)
    errors = {}
    for name, result in results.items():
        if not (np.isfinite(expected[name].value.astype(result.dtype)).all() and np.isfinite(expected[name].allowance)):
            return _unchecked("the reference is not finite, so the inputs hold NaN, infinity or huge values")
        error = expected[name].error(result)
        errors[name] = {"error": error if math.isfinite(error) else None, "allowed": expected[name].allowance}
    return {"agrees": all(expected[name].accepts(result) for name, result in results.items()), "errors": errors}


def _unchecked(reason: str) -> dict[str, Any]:
    return {"agrees": None, "not_checked": reason}


def _print_figures(arguments: argparse.Namespace, call: AttentionFile, figures: dict[str, Any]) -> None:
    terminal = console()
    details = [f"q {call.q.shape}, k {call.k.shape}, v {call.v.shape}, {call.q.dtype}"]
    details += [name if name in (*ARRAY_OPTIONS, "causal") else f"{name} {x}" for name, x in call.options.items()]
    terminal.print(f"{arguments.file or 'Example'}: {', '.join(details)}\n")

    costs = table("forward + backward", "ms", "GFLOP/s", "kept for backward")
    for name, title in ("fused", "attngrad"), ("plain", "plain attention in NumPy"):
        seconds, gflops, kept = figures[name].values()
        speed = ("-", "-") if seconds is None else (f"{seconds * 1e3:,.2f}", f"{gflops:,.1f}")
        costs.add_row(title, *speed, format_bytes(kept))
    terminal.print(costs, "", sep="\n")

    if figures["agrees"] is None:
        terminal.print(f"Not checked: {figures['not_checked']}.")
    else:
        errors = table("against float64", "error (L2)", "allowed")
        for name, found in figures["errors"].items():
            errors.add_row(name, *("NaN" if figure is None else f"{figure:.1e}" for figure in found.values()))
        verdict = "Agrees with the reference." if figures["agrees"] else "DIFFERS from the reference."
        terminal.print(errors, "", verdict, sep="\n")
    if call.results:
        terminal.print(f"The file's own {', '.join(call.results)} went unused; `attngrad check` judges them.")
    if arguments.output:
        terminal.print(f"Wrote {arguments.output}.")
