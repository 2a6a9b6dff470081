"""Training a GPT on one long sequence of tokens."""

import random
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attngrad.nn.checks import check_count, check_range
from attngrad.nn.gpt import GPT
from attngrad.nn.heap import keep_freed_memory
from attngrad.nn.optimizer import AdamW, warmup_cosine

HELD_OUT_SHARE = 10  # one part in this many, from the end
SAMPLED_BATCHES = 10


@dataclass(frozen=True, kw_only=True)
class Recipe:
    steps: int = 2000
    batch: int = 12
    learning_rate: float = 1e-3
    final_learning_rate: float | None = None  # a tenth of learning_rate by default
    warmup: int = 100
    beta1: float = 0.9
    beta2: float = 0.99
    weight_decay: float = 0.1
    clip: float = 1.0  # 0 is no clipping
    seed: int = 0  # for the batches and the dropout patterns

    def __post_init__(self) -> None:
        for name, lowest in ("steps", 1), ("batch", 1), ("warmup", 0), ("seed", 0):
            check_count(name, getattr(self, name), lowest)
        for name in "learning_rate", "final_learning_rate", "weight_decay", "clip":
            check_range(name, getattr(self, name) or 0)

    @property
    def floor(self) -> float:
        """The learning rate of the last step."""
        return self.learning_rate / 10 if self.final_learning_rate is None else self.final_learning_rate

    def rate(self, step: int) -> float:
        return warmup_cosine(step, self.steps, self.learning_rate, self.floor, self.warmup)


class Trainer:
    """Learns from the first nine tenths of the tokens and is scored on the rest.

    A step's batch and dropout depend only on the seed and the step's number, so a run can be taken up at any step.
    """

    def __init__(self, model: GPT, tokens: ArrayLike, recipe: Recipe) -> None:
        tokens = np.asarray(tokens)
        if tokens.ndim != 1:
            raise ValueError(f"tokens has shape {tokens.shape}; expected one sequence")
        check_text_size(len(tokens), model.config.length)
        keep_freed_memory()
        self.model, self.recipe = model, recipe
        self.training_tokens, self.held_out = np.split(tokens, [len(tokens) - len(tokens) // HELD_OUT_SHARE])
        betas = recipe.beta1, recipe.beta2
        self.optimizer = AdamW(model.params, betas=betas, weight_decay=recipe.weight_decay, clip=recipe.clip or None)
        self.losses: list[float] = []  # on the batch of each step so far
        self.held_out_losses: dict[int, float] = {}  # sampled, by step

    @property
    def steps_done(self) -> int:
        return self.optimizer.steps

    def step(self) -> float:
        """One update. Returns the loss on its batch."""
        number = self.steps_done + 1
        rng = self._generator(number)
        windows = self._windows(self.training_tokens, self.recipe.batch, rng)
        loss = self.model.forward(windows[:, :-1], windows[:, 1:], seed=int(rng.random() * 2**53))
        _, grads = self.model.backward()
        self.model.release()
        self.optimizer.step(grads, self.recipe.rate(number))
        self.losses.append(loss)
        return loss

    def sample_held_out(self) -> float:
        """A quick estimate, from the same random windows each time. It joins `held_out_losses`."""
        loss = self._mean_loss(self._windows(self.held_out, SAMPLED_BATCHES * self.recipe.batch, self._generator(0)))
        self.held_out_losses[self.steps_done] = loss
        return loss

    def score_held_out(self) -> float:
        """The loss on every held-out token after the first, in nats, with the text cut into windows of full length."""
        tokens, length = self.held_out, min(self.model.config.length, len(self.held_out) - 1)
        windows = np.lib.stride_tricks.sliding_window_view(tokens, length + 1)[::length]
        whole, left_over = len(windows) * length, (len(tokens) - 1) % length
        total = whole * self._mean_loss(windows)
        if left_over:
            total += left_over * self._mean_loss(tokens[None, whole:])
        return total / (whole + left_over)

    def _generator(self, step: int) -> random.Random:
        """Python promises that `random()` stays the same in later releases, so an upgrade does not change a run."""
        return random.Random((int(self.recipe.seed) << 64) + step)

    def _windows(self, tokens: NDArray, count: int, rng: random.Random) -> NDArray:
        size = min(self.model.config.length + 1, len(tokens))  # one more, as the targets are shifted by one
        starts = [int(rng.random() * (len(tokens) - size + 1)) for _ in range(count)]
        return np.array([tokens[start : start + size] for start in starts])

    def _mean_loss(self, windows: NDArray) -> float:
        batches = (windows[start : start + self.recipe.batch] for start in range(0, len(windows), self.recipe.batch))
        with self.model.evaluating():
            return sum(len(it) * self.model.forward(it[:, :-1], it[:, 1:]) for it in batches) / len(windows)


def check_text_size(size: int, length: int) -> None:
    """Training needs one whole window, and scoring two tokens."""
    needed = max(length + 1 + length // (HELD_OUT_SHARE - 1), 2 * HELD_OUT_SHARE)
    if size < needed:
        raise ValueError(
            f"the text is too short: it has {size:,} tokens, and length {length:,} needs {needed:,} "
            "as the last tenth is held out"
        )
