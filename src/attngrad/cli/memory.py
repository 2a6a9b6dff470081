"""`attngrad memory`: the ledger of a training step, and whether it fits."""

import argparse
import os
from dataclasses import fields
from typing import Any

from attngrad import memory
from attngrad.cli import memory_report
from attngrad.cli.display import print_json
from attngrad.cli.status import FINE, NEGATIVE_VERDICT
from attngrad.memory.plan import CHOICES, OPTIMIZERS, PRECISIONS, Plan

_SHAPE = "layers", "heads", "width", "vocab", "kv_heads", "hidden", "dropout", "textbook"
_CHART_POINTS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def group(title: str) -> Any:
        """An option that is not given is left out, so that the model's own default applies and is reported."""
        return parser.add_argument_group(title, argument_default=argparse.SUPPRESS).add_argument

    def meanings(choices: dict[str, Any]) -> str:
        return "; ".join(f"{name}: {choice.summary}" for name, choice in choices.items())

    def choice(name: str) -> dict[str, Any]:
        return {"choices": CHOICES[name], "type": str.lower}

    count: dict[str, Any] = {"type": number, "metavar": "N"}
    switch: dict[str, Any] = {"action": "store_true"}

    parser.add_argument("model", nargs="?", help="a config.json, a folder or a hub name, to be traced")
    add = group("or a model for the formulas")
    add("--parameters", **count, help="a parameter count alone, such as 7e9; activations are then not counted")
    add("--layers", **count, help="pre-norm blocks of a GPT")
    add("--heads", **count)
    add("--width", **count)
    add("--vocab", **count, help=f"default: {memory.GPTShape.vocab}")
    add("--kv-heads", **count, help="default: --heads")
    add("--hidden", **count, help="the feed-forward network's width; default: 4 times --width")
    add("--textbook", **switch, help="count as Korthikanti et al. do, and not as attngrad.nn keeps things")
    add("--dropout", **switch, help="the GPT has dropout, whose masks --textbook counts")

    add = group("the step, on one device")
    add("--batch", **count, help=f"default: {Plan.batch}")
    add("--length", **count, help=f"default: {Plan.length}, or less if the model takes less")
    add("--precision", **choice("precision"), help=f"{meanings(PRECISIONS)} (the default)")
    add("--optimizer", **choice("optimizer"), help=f"default: {Plan.optimizer}. {meanings(OPTIMIZERS)}")
    add(
        "--attention", **choice("attention"), help="plain keeps the L×L weights; sdpa is PyTorch's; fused is attngrad's"
    )
    add("--recompute", **switch, help="each layer keeps only its input, and runs again in the backward pass")
    add("--accumulate", **switch, help="gradients are summed over several batches")
    add("--loss-chunk", **count, help="make logits for N tokens at a time")
    add("--lora-rank", **count, help="freeze the weights and train LoRA adapters of this rank")
    add("--lora-targets", metavar="NAMES", help="such as q_proj,v_proj; default: all linear layers but the output's")
    add("--quantize", type=int, choices=(4, 8), help="bits of a frozen weight (QLoRA)")
    add("--target", **choice("target"), help="whose operators to model (default: cuda; no GPU is needed)")

    add = group("several devices")
    add("--devices", **count, help="data-parallel copies")
    add("--zero", type=int, choices=CHOICES["zero"], help="shard optimizer state (1), gradients too (2), or all (3)")
    add("--tensor-parallel", **count, help="devices that share each layer (formulas only)")
    add("--sequence-parallel", **switch, help="they also share norms and dropout, by position")

    add = parser.add_argument_group("output").add_argument
    add("--capacity", metavar="SIZE", help="a device's memory, such as 80GB or 24GiB; exit 1 unless the step fits")
    add("--tensors", **switch, help="list each tensor that is kept (always done for the formulas)")
    add("--no-chart", **switch, help="leave out the chart of memory against length, which takes more traces")
    add("--json", **switch, help="print the figures as JSON")


def run(arguments: argparse.Namespace) -> int:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    given = vars(arguments)
    capacity = None if arguments.capacity is None else memory.parse_capacity(arguments.capacity)
    options = {field.name: given[field.name] for field in fields(Plan) if field.name in given}
    Plan(**options)  # refuse bad options before a framework is loaded
    ledger = memory.account(_model(given), **options)
    advice = None if capacity is None else memory_report.Advice.of(ledger, capacity)
    with_tensors = arguments.tensors or arguments.model is None
    if arguments.json:
        tensors = {"tensors": [entry._asdict() for entry in ledger.entries]} if with_tensors else {}
        print_json(ledger.as_dict() | ({"fits": None} if advice is None else advice.as_dict()) | tensors)
    else:
        memory_report.show(ledger, advice, options.keys(), with_tensors, [] if arguments.no_chart else _chart(ledger))
    return FINE if advice is None or advice.fit.fits else NEGATIVE_VERDICT


def number(text: str) -> float:
    """1024, 7e9 or 7B."""
    mantissa, exponent = text[:-1], {"m": "e6", "b": "e9", "t": "e12"}.get(text[-1:].lower())
    value = float(mantissa + exponent if exponent else text)
    return int(value) if abs(value) < 2**53 and value.is_integer() else value


def _model(given: dict[str, Any]) -> Any:
    shape = {name: given[name] for name in _SHAPE if name in given}
    if (given["model"] is not None) + ("parameters" in given) + bool(shape) != 1:
        raise ValueError(
            "name the model in exactly one way: a config.json, folder or hub name; --parameters; "
            "or --layers, --heads and --width"
        )
    if not shape:
        return given.get("parameters", given["model"])
    if missing := [f"--{name}" for name in _SHAPE[:3] if name not in shape]:
        raise ValueError(f"a model's shape needs {' and '.join(missing)} too")
    return memory.GPTShape(**shape)


def _chart(ledger: memory.Ledger) -> list[memory.Ledger]:
    """Ledgers at doubling lengths around the plan's, as far as the model allows."""
    length, limit = ledger.plan.length, ledger.model.limit(ledger.plan, "length") or 0
    around = (int(length * 2.0**doublings) for doublings in range(-4, 3))
    lengths = [candidate for candidate in around if min(length, 16) <= candidate <= limit]
    points = []
    for candidate in lengths[-_CHART_POINTS:]:
        try:
            points.append(ledger.changed(length=candidate))
        except ValueError:  # some models take only certain lengths
            continue
    return points
