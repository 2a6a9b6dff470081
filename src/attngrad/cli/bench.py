"""attngrad bench: time attention beside the installed peers and the machine's limit."""

import argparse
import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import asdict, fields
from importlib.metadata import version
from pathlib import Path

from attngrad import bench
from attngrad.arguments import FLOAT_DTYPES
from attngrad.bench.chart import check_chart, draw_chart
from attngrad.bench.groups import Entry, Group
from attngrad.bench.measurement import PEERS
from attngrad.cli.display import console, print_json, table
from attngrad.cli.status import FINE
from attngrad.extras import require

_TITLES = {"torch": "PyTorch", "jax": "JAX", "numpy": "NumPy"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "groups",
        nargs="*",
        metavar="GROUP",
        help=f"{', '.join(bench.GROUPS)} or all (default: a few cases of each, in about a minute)",
    )
    parser.add_argument("--peers", nargs="+", choices=PEERS, help="default: torch and jax if installed, else numpy")
    parser.add_argument("--seconds", type=float, default=0.7, help="the least time to spend on a case (default: 0.7)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw them in a .png, .svg or .pdf file")

    own = parser.add_argument_group("a case of your own", argument_default=argparse.SUPPRESS)
    own.add_argument("--shape", nargs=4, type=int, metavar=("BATCH", "HEADS", "LENGTH", "HEAD_SIZE"))
    own.add_argument("--keys", type=int, metavar="N", help="if there are more keys than queries, or fewer")
    own.add_argument("--key-heads", type=int, metavar="N", help="for grouped heads")
    own.add_argument("--dtype", choices=FLOAT_DTYPES)
    own.add_argument("--causal", action="store_true")
    own.add_argument("--window", type=int, metavar="LEFT", help="how many earlier keys a query sees")
    own.add_argument("--documents", type=int, metavar="LENGTH", help="pack documents of this mean length")
    own.add_argument("--dropout", type=float, metavar="RATE")
    own.add_argument("--softcap", type=float, metavar="CAP")
    own.add_argument("--bias", action="store_true", help="a learned bias, with its gradient")
    own.add_argument("--sinks", action="store_true")
    own.add_argument("--forward-only", action="store_true")


def run(arguments: argparse.Namespace) -> int:
    groups, peers = _chosen_groups(arguments), list(dict.fromkeys(arguments.peers or bench.installed_peers()))
    if not 0 <= arguments.seconds < math.inf:
        raise ValueError(f"--seconds is {arguments.seconds}; expected a finite time, 0 or more")
    if arguments.chart:
        check_chart(arguments.chart)
    for peer in peers:
        require(peer, f"--peers {peer}")
    versions = {name: version(name) for name in ("attngrad", *peers)}
    cpu, limit = bench.cpu_name(), bench.matrix_product_gflops(arguments.seconds)

    terminal = console()
    terminal.quiet = arguments.json
    terminal.print(f"{cpu}; " + ", ".join(f"{name} {number}" for name, number in versions.items()))
    terminal.print(f"The limit, NumPy's float32 matrix product: {limit:,.0f} GFLOP/s")
    if "OPENBLAS_CORETYPE" in os.environ:
        terminal.print("OPENBLAS_CORETYPE is set, which may hold that product below the machine's best.")
    terminal.print("Cases are batch×heads×length×head size, forward plus backward. Ratios are a peer's time over ours.")
    results = {}
    for name, group in groups.items():
        results[name] = [bench.measure(entry, peers, arguments.seconds) for entry in group.entries]
        if not arguments.json:
            _print_group(group, results[name], peers, limit)

    if arguments.json:
        figures = {
            name: {"cases": list(map(asdict, measured)), "mean_speedup": _mean_speedups(measured)}
            for name, measured in results.items()
        }
        print_json({"cpu": cpu, "versions": versions, "limit_gflops": limit, "groups": figures})
    if arguments.chart:
        draw_chart(arguments.chart, [each for measured in results.values() for each in measured], limit, cpu)
    return FINE


def _chosen_groups(arguments: argparse.Namespace) -> dict[str, Group]:
    details = {field.name: getattr(arguments, field.name) for field in fields(bench.Case) if field.name in arguments}
    if "shape" not in arguments:
        if details:
            raise ValueError(f"--{next(iter(details)).replace('_', '-')} describes a case of your own; add --shape")
        return bench.select(arguments.groups)
    own = Group("your case", [Entry(bench.Case(*arguments.shape, **details))])
    return {"own": own} | (bench.select(arguments.groups) if arguments.groups else {})


def _print_group(group: Group, measurements: Sequence[bench.Measurement], peers: Sequence[str], limit: float) -> None:
    rows = table(group.title, "ms", "GFLOP/s", "of limit", *(_TITLES[peer] for peer in peers), "target")
    notes = []
    for measured in measurements:
        ratios = [f"{time.route} {time.speedup:5.2f}×" if (time := measured.peers.get(peer)) else "-" for peer in peers]
        share = measured.limit_share or measured.gflops / limit
        target = f"{measured.target:.2g}×" if measured.target else ""
        rows.add_row(
            measured.case, f"{measured.seconds * 1e3:,.3f}", f"{measured.gflops:,.0f}", f"{share:.0%}", *ratios, target
        )
        if measured.twin:
            notes.append(f"{measured.case}: {measured.twin_cost:.2f}× the time an operation of {measured.twin}")
        if measured.missed:
            notes.append(f"{measured.case} misses its target of {' and '.join(measured.missed)}")
    if len(measurements) > 1 and group.mean_speedup:
        means = _mean_speedups(measurements)
        target = f"{group.mean_speedup}×" if "torch" in means else ""
        rows.add_row("geometric mean", "", "", "", *(f"{means[p]:.2f}×" if p in means else "-" for p in peers), target)
    console().print("", rows, *notes, sep="\n")


def _mean_speedups(measurements: Sequence[bench.Measurement]) -> dict[str, float]:
    """The geometric mean for each peer, over the cases that it ran."""
    ratios = {peer: [each.peers[peer].speedup for each in measurements if peer in each.peers] for peer in PEERS}
    return {peer: statistics.geometric_mean(values) for peer, values in ratios.items() if values}
