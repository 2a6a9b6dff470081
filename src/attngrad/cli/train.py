"""`attngrad train`."""

import argparse
import math
import os
import statistics
import sys
import time
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from attngrad import memory
from attngrad.cli.display import console, print_json
from attngrad.cli.status import FINE, INTERRUPTED
from attngrad.cli.train_loop import PLOT_NAME, train
from attngrad.nn import GPT, Alphabet, Checkpoint, GPTConfig, Recipe, Trainer
from attngrad.nn.checkpoint import FILE_NAME
from attngrad.nn.checks import check_count
from attngrad.nn.plot import loss_lines
from attngrad.nn.text import read_text
from attngrad.nn.trainer import check_text_size
from attngrad.units import format_bytes

PRECISIONS = {"fp32": "float32", "mixed": "bfloat16"}
DEFAULTS = (
    asdict(GPTConfig(vocab=1, length=64, layers=4, heads=4, width=128)) | asdict(Recipe()) | {"precision": "fp32"}
)
FREE_ON_RESUME = {"steps", "recompute"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def setting(group: Any, *flags: str, help: str, **details: Any) -> None:
        """One that checkpoints hold. It is absent unless given, so that --resume can tell."""
        default = DEFAULTS[flags[0][2:].replace("-", "_")]
        if isinstance(default, bool):
            details["action"] = argparse.BooleanOptionalAction
        else:
            details.setdefault("type", type(default))
        text = help if default is None else f"{help} (default: {default})"
        group.add_argument(*flags, default=argparse.SUPPRESS, help=text, **details)

    parser.add_argument("text", type=Path, metavar="TEXT", help="a text file; its last tenth is held out")
    parser.add_argument("--encoding", default="utf-8", help="of the text (default: %(default)s)")
    parser.add_argument("--out", type=Path, default="run", metavar="DIR", help="the run's folder (default: run)")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="go on with the run in DIR, under its own settings")
    existing.add_argument("--overwrite", action="store_true", help="replace the run in DIR")
    parser.add_argument(
        "--eval-every", type=int, default=250, metavar="N", help="steps between scores and checkpoints (default: 250)"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")

    model = parser.add_argument_group("the model")
    setting(model, "--layers", help="blocks")
    setting(model, "--heads", help="attention heads in a block")
    setting(model, "--kv-heads", type=int, help="key and value heads (default: as many as --heads)")
    setting(model, "--width", help="numbers for each character")
    setting(model, "--length", help="characters read at once")
    setting(model, "--dropout", help="share of the weights and activations to drop")
    setting(model, "--activation", choices=("gelu", "relu"), help="of the feed-forward network")
    setting(model, "--bias", help="bias terms in projections and norms")
    setting(model, "--tied", help="one table for the embeddings and the scores")
    setting(model, "--attention", choices=("fused", "plain"), help="plain keeps the weights")
    setting(model, "--recompute", help="keep only each block's input")
    setting(model, "--precision", choices=PRECISIONS, help="mixed is bfloat16 with a float32 master copy")
    training = parser.add_argument_group("the training")
    setting(training, "--steps", help="updates in all")
    setting(training, "--batch", help="windows of text in a step")
    setting(training, "--learning-rate", "--lr", help="after the warm-up")
    setting(training, "--final-learning-rate", type=float, help="at the last step (default: a tenth of the above)")
    setting(training, "--warmup", help="steps")
    setting(training, "--beta1", help="AdamW's decay of the mean gradient")
    setting(training, "--beta2", help="and of the mean square")
    setting(training, "--weight-decay", help="on matrices")
    setting(training, "--clip", help="largest norm of the gradients; 0 is no clipping")
    setting(training, "--seed", help="for the weights, batches and dropout")


def run(arguments: argparse.Namespace) -> int:
    folder, start = arguments.out, time.perf_counter()
    check_count("--eval-every", arguments.eval_every)
    given = {name: value for name, value in vars(arguments).items() if name in DEFAULTS}
    text = read_text(arguments.text, arguments.encoding)
    if (folder / FILE_NAME).exists() and not (arguments.resume or arguments.overwrite):
        raise FileExistsError(f"{folder} holds a run already; pass --resume, --overwrite or another --out")
    alphabet = Alphabet.of(text)
    trainer = _resume(folder, text, alphabet, given) if arguments.resume else _begin(text, alphabet, DEFAULTS | given)

    step_seconds = train(trainer, alphabet, folder, arguments.eval_every)
    if trainer.steps_done < trainer.recipe.steps:
        print(f"Stopped and saved at step {trainer.steps_done:,}; add --resume to go on.", file=sys.stderr)
        return INTERRUPTED
    figures = {
        "val_loss": trainer.score_held_out(),
        "train_loss": statistics.fmean(trainer.losses[-max(trainer.steps_done // 20, 1) :]),
        "steps": trainer.steps_done,
        "parameters": sum(array.size for array in trainer.model.params.values()),
        "vocab": len(alphabet.characters),
        "step_ms": 1e3 * statistics.median(step_seconds) if step_seconds else None,
        "seconds": time.perf_counter() - start,
        "checkpoint": str(folder / FILE_NAME),
        "plot": str(folder / PLOT_NAME),
    }
    if arguments.json:
        print_json(figures)
        return FINE
    pace = f", {figures['step_ms']:.1f} ms a step" if step_seconds else ""
    console().print(
        *loss_lines(trainer.losses, trainer.held_out_losses),
        f"Validation loss {figures['val_loss']:.4f} nats a character after {figures['steps']:,} steps "
        f"({figures['parameters']:,} parameters{pace}).",
        f"Wrote {figures['checkpoint']} and {figures['plot']}.",
        sep="\n",
    )
    return FINE


def _begin(text: str, alphabet: Alphabet, settings: dict[str, Any]) -> Trainer:
    config = GPTConfig(**_fields_of(GPTConfig, settings | {"vocab": len(alphabet.characters)}))
    recipe = Recipe(**_fields_of(Recipe, settings))
    check_text_size(len(text), config.length)
    _check_memory(config, recipe.batch, settings["precision"])
    model = GPT(config, dtype=PRECISIONS[settings["precision"]], seed=recipe.seed)
    return Trainer(model, alphabet.encode(text), recipe)


def _check_memory(config: GPTConfig, batch: int, precision: str) -> None:
    """The system would grant the memory a piece at a time, and kill the process on the way."""
    shape = memory.GPTShape(config.layers, config.heads, config.width, config.vocab)
    plan: dict[str, Any] = {name: getattr(config, name) for name in ("length", "attention", "recompute")}
    needed = memory.account(shape, batch=batch, precision=precision, **plan).peak
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    if needed > present:
        raise MemoryError(
            f"a step needs about {format_bytes(needed)} and this machine has {format_bytes(present)}; "
            "try a smaller model, --batch or --length, or --recompute"
        )


def _resume(folder: Path, text: str, alphabet: Alphabet, given: dict[str, Any]) -> Trainer:
    saved = Checkpoint.load(folder)
    precision = {dtype: name for name, dtype in PRECISIONS.items()}.get(saved.dtype.name)
    settings = asdict(saved.config) | asdict(saved.recipe) | {"precision": precision}
    settings |= {"kv_heads": saved.config.kv_heads or saved.config.heads, "final_learning_rate": saved.recipe.floor}
    for name, value in given.items():
        if name not in FREE_ON_RESUME and value != settings[name]:
            flag = name.replace("_", "-")
            raise ValueError(f"--{flag} is {value}, but the run in {folder} has {settings[name]}; leave it out")
    if alphabet != saved.alphabet:
        raise ValueError("this is not the text that the run was trained on")
    config = replace(saved.config, **_fields_of(GPTConfig, given))
    recipe = replace(saved.recipe, **_fields_of(Recipe, given))
    trainer = replace(saved, config=config, recipe=recipe).trainer(alphabet.encode(text))
    if recipe.steps < trainer.steps_done:
        raise ValueError(f"--steps is {recipe.steps:,}, but the run in {folder} is at step {trainer.steps_done:,}")
    return trainer


def _fields_of(kind: Any, settings: dict[str, Any]) -> dict[str, Any]:
    return {field.name: settings[field.name] for field in fields(kind) if field.name in settings}
