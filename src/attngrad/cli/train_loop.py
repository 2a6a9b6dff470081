"""The loop of `attngrad train`: its progress bar, its checkpoints, and stopping on request."""

import math
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from attngrad.files import replacing
from attngrad.nn import Alphabet, Checkpoint, Trainer
from attngrad.nn.checkpoint import FILE_NAME
from attngrad.nn.plot import loss_svg

PLOT_NAME = "loss.svg"
SAVE_SECONDS = 60


def train(trainer: Trainer, alphabet: Alphabet, folder: Path, eval_every: int) -> list[float]:
    """Steps until the end or a request to stop, and returns how long each took."""

    def save() -> float:
        Checkpoint.of(trainer, alphabet).save(folder)
        if trainer.losses:
            with replacing(folder / PLOT_NAME) as draft:
                draft.write_text(loss_svg(trainer.losses, trainer.held_out_losses), "utf-8")
        return time.perf_counter()

    for draft in [*folder.glob(f".*.{FILE_NAME}"), *folder.glob(f".*.{PLOT_NAME}")]:  # left by a kill during a save
        draft.unlink()
    steps, step_seconds = trainer.recipe.steps, []
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    errors = Console(stderr=True, highlight=False)
    bar = Progress(*columns, console=errors, transient=True, refresh_per_second=2, disable=not errors.is_terminal)
    with _stop_requests() as stop, bar:
        saved_at = save()  # a folder that cannot be written shows now, and a kill finds a run to resume
        task = bar.add_task("compiling", total=steps, completed=trainer.steps_done)
        while trainer.steps_done < steps and not stop.is_set():
            before = time.perf_counter()
            try:
                loss = trainer.step()
            except FloatingPointError as error:
                raise ValueError(f"training diverged: {error}. Try a lower --learning-rate") from None
            step_seconds.append(time.perf_counter() - before)
            bar.update(task, advance=1, description=f"loss {loss:.3f}")
            due = trainer.steps_done % eval_every == 0 or trainer.steps_done == steps
            if due:
                if not math.isfinite(held_out := trainer.sample_held_out()):
                    raise ValueError(f"training diverged: the loss is {held_out}. Try a lower --learning-rate")
                recent = statistics.fmean(trainer.losses[-eval_every:])
                errors.print(f"step {trainer.steps_done:>6,}: training loss {recent:.4f}, held out {held_out:.4f}")
            if due or before - saved_at > SAVE_SECONDS:
                saved_at = save()
        if trainer.steps_done < steps:
            save()
    return step_seconds


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turns the first Ctrl-C or SIGTERM into a flag, so that no update is cut in half. A second one acts at once."""
    stop = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if on_main_thread}

    def request(number: int, _: object) -> None:
        stop.set()
        signal.signal(number, previous[signal.Signals(number)])

    for number in previous:
        signal.signal(number, request)
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
