"""AdamW with clipping, and the learning rate's schedule."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from attngrad.layout import wide_dtype
from attngrad.nn import ops
from attngrad.nn.checks import as_floats, check_dtype, check_range
from attngrad.nn.layer import named


class AdamW:
    """Updates `params` in place. Weight decay reaches matrices only, not gains or bias terms.

    Half-precision parameters get a float32 master copy, as most updates are too small to move them. With float32
    moments and half-precision gradients that makes 2 + 2 + 4 + 4 + 4 = 16 bytes a parameter.

    Args:
        clip: scale the gradients down when their joint norm exceeds this; None never does.
    """

    def __init__(
        self,
        params: Mapping[str, NDArray],
        learning_rate: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.99),
        epsilon: float = 1e-8,
        weight_decay: float = 0.1,
        clip: float | None = 1.0,
    ) -> None:
        for name, value in ("learning_rate", learning_rate), ("epsilon", epsilon), ("weight_decay", weight_decay):
            check_range(name, value)
        for index, beta in enumerate(betas):
            check_range(f"betas[{index}]", beta, below=1)
        if clip is not None and not clip > 0:
            raise ValueError(f"clip is {clip}; expected a positive number, or None for no clipping")
        for name, weights in params.items():
            check_dtype(weights.dtype)
            if not (weights.flags.c_contiguous and weights.flags.writeable):
                raise ValueError(f"{name} must be a writable, C-contiguous array, to be updated in place")
        if len({wide_dtype(weights.dtype) for weights in params.values()}) != 1:
            raise ValueError("params must hold at least one array, and float64 for all of them or for none")
        self.params, self.learning_rate, self.betas = dict(params), learning_rate, betas
        self.epsilon, self.weight_decay, self.clip = epsilon, weight_decay, clip
        self.steps = 0
        self.master = {name: it.astype(np.float32) for name, it in params.items() if it.itemsize == 2}
        self.mean = {name: np.zeros(it.shape, wide_dtype(it.dtype)) for name, it in params.items()}
        self.square = {name: np.zeros_like(it) for name, it in self.mean.items()}

    @property
    def state(self) -> dict[str, NDArray]:
        """The arrays that it holds. With `steps`, they are all that a checkpoint needs of it."""
        return named({"master": self.master, "mean": self.mean, "square": self.square})

    def step(self, grads: Mapping[str, NDArray], learning_rate: float | None = None) -> float:
        """Returns the gradients' norm before clipping. If that is not finite it raises, with nothing changed."""
        rate = self.learning_rate if learning_rate is None else learning_rate
        check_range("learning_rate", rate)
        grads = {name: _gradient(name, weights, grads) for name, weights in self.params.items()}
        norm = math.sqrt(ops.sum_of_squares(list(grads.values())))
        if not math.isfinite(norm):
            raise FloatingPointError(f"the gradients' norm is {norm} at step {self.steps + 1}; nothing was updated")
        self.steps += 1
        (beta1, beta2), steps = self.betas, self.steps
        rule = ops.AdamRule(
            gradient_scale=1.0 if self.clip is None or norm <= self.clip else self.clip / norm,
            beta1=float(beta1),
            beta2=float(beta2),
            # The moments start at 0, which the early steps correct for.
            step_size=rate / (1 - beta1**steps),
            square_scale=1 / (1 - beta2**steps),
            epsilon=float(self.epsilon),
        )
        groups = [
            (weights, self.master.get(name, weights), grads[name], self.mean[name], self.square[name])
            for name, weights in self.params.items()
        ]
        ops.adamw(rule._replace(shrink=1 - rate * self.weight_decay), [it for it in groups if it[0].ndim > 1])
        ops.adamw(rule, [it for it in groups if it[0].ndim <= 1])
        return norm


def _gradient(name: str, weights: NDArray, grads: Mapping[str, NDArray]) -> NDArray:
    if name not in grads:
        raise ValueError(f"grads has no entry for the parameter {name}")
    gradient = np.asarray(grads[name])
    if gradient.shape != weights.shape:
        raise ValueError(f"the gradient of {name} has shape {gradient.shape}; expected {weights.shape}")
    return as_floats(name, gradient if gradient.ndim else gradient[None])


def warmup_cosine(step: int, steps: int, peak: float = 1e-3, floor: float = 1e-4, warmup: int = 100) -> float:
    """The rate for step 1, 2, ...: a straight climb to `peak` at step `warmup`, then half a cosine down to `floor`."""
    if step <= warmup:
        return peak * step / max(warmup, 1)
    progress = min((step - warmup) / max(steps - warmup, 1), 1)
    return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2
