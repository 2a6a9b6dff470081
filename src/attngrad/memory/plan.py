"""How a model is trained: every choice that changes a step's memory, checked in one place."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Precision(NamedTuple):
    weights: str
    activations: str
    summary: str


class Optimizer(NamedTuple):
    moments: int  # tensors kept for each parameter
    summary: str


PRECISIONS = {
    "fp32": Precision("float32", "float32", "everything in float32"),
    "bf16": Precision("bfloat16", "bfloat16", "everything in bfloat16, optimizer state too"),
    "autocast": Precision("float32", "bfloat16", "float32 weights and state, bfloat16 matrix products"),
    "mixed": Precision("bfloat16", "bfloat16", "bfloat16, with a float32 master copy and optimizer state"),
}
OPTIMIZERS = {
    "adamw": Optimizer(2, "two moments"),
    "adam": Optimizer(2, "two moments"),
    "adamw-fused": Optimizer(2, "two moments, updated with no temporaries"),
    "adam8bit": Optimizer(2, "two moments of one byte each"),
    "momentum": Optimizer(1, "SGD with one moment"),
    "sgd": Optimizer(0, "no state"),
}
CHOICES: dict[str, Collection[Any]] = {
    "precision": PRECISIONS,
    "optimizer": OPTIMIZERS,
    "attention": ("plain", "sdpa", "fused"),
    "target": ("cuda", "cpu"),
    "quantize": (None, 4, 8),
    "zero": (0, 1, 2, 3),
}
LIMITS = {
    "batch": 2**24,
    "length": 2**27,
    "loss_chunk": 2**40,
    "lora_rank": 2**16,
    "devices": 2**24,
    "tensor_parallel": 2**12,
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The options of `attngrad.memory.account`. All figures are for one device."""

    batch: int = 1
    length: int = 1024
    precision: str = "mixed"
    optimizer: str = "adamw"
    attention: str = "fused"
    recompute: bool = False  # each layer keeps only its input
    accumulate: bool = False  # gradients are summed over several batches, so they are held through the forward pass
    loss_chunk: int | None = None  # tokens whose logits exist at one time
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] = ()  # by default, every linear layer but the output's
    quantize: int | None = None  # bits of a frozen weight
    zero: int = 0
    devices: int = 1  # data-parallel copies
    tensor_parallel: int = 1
    sequence_parallel: bool = False
    target: str = "cuda"

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            if getattr(self, name) is not None or getattr(Plan, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), limit))
        for name, choices in CHOICES.items():
            if getattr(self, name) not in list(choices):
                raise ValueError(f"{name} is {getattr(self, name)!r}; expected one of {', '.join(map(str, choices))}")
        for name in "recompute", "accumulate", "sequence_parallel":
            if getattr(self, name) not in (False, True):
                raise TypeError(f"{name} is {getattr(self, name)!r}; expected True or False")
        targets = self.lora_targets.split(",") if isinstance(self.lora_targets, str) else self.lora_targets
        targets = tuple(name.strip() for name in targets if name.strip())
        if targets and not self.lora_rank:
            raise ValueError("LoRA targets are named, but no LoRA rank")
        object.__setattr__(self, "lora_targets", () if targets == ("all-linear",) else targets)  # peft's word for it
        if self.quantize and not self.lora_rank:
            raise ValueError(f"{self.quantize}-bit weights are frozen, so nothing would train; give a LoRA rank too")
        if self.sequence_parallel and self.tensor_parallel == 1:
            raise ValueError("sequence parallelism splits among tensor-parallel devices; give their number too")

    @property
    def holds_gradients(self) -> bool:
        """Whether gradients take memory throughout a step. Data-parallel training keeps them in fixed buffers."""
        return self.accumulate or self.devices > 1


def whole_number(name: str, value: Any, limit: int) -> int:
    """A count from 1 to `limit`, which may be written as 7e9."""
    if isinstance(value, bool) or not isinstance(value, (int, float, np.integer, np.floating)):
        raise TypeError(f"{name} is {value!r}; expected a whole number")
    if not 1 <= value <= limit or value != int(value):
        raise ValueError(f"{name} is {value}; expected a whole number from 1 to {limit:,}")
    return int(value)
