"""The memory that does not depend on the batch: weights, gradients and optimizer state."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from attngrad.memory.plan import OPTIMIZERS, Plan

# How bitsandbytes stores things: values in blocks, each block with a scale of its own.
_MOMENT_BLOCK, _SMALLEST_8_BIT_MOMENT = 256, 4096
_WEIGHT_BLOCK, _SCALE_BLOCK = 64, 256


class Weight(NamedTuple):
    """A parameter tensor, or `copies` like it in as many layers."""

    layer: str
    size: int
    itemsize: int
    trainable: bool = True
    quantized_bytes: int | None = None
    copies: int = 1

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize if self.quantized_bytes is None else self.quantized_bytes


class State(NamedTuple):
    """Counts for the whole model, and bytes for one device."""

    parameters: int
    trainable: int
    weights: int
    gradients: int
    optimizer: int
    gathered: int  # ZeRO stage 3 holds two layers whole: the running one and the next

    @property
    def total(self) -> int:
        """The least that a step can need, whatever its batch."""
        return self.weights + self.gradients + self.optimizer


def training_state(weights: Sequence[Weight], plan: Plan) -> State:
    trained = [weight for weight in weights if weight.trainable]

    def share(total: int, sharded_from_stage: int) -> int:
        return split(total, plan.tensor_parallel * (plan.devices if plan.zero >= sharded_from_stage else 1))

    layers: Counter[str] = Counter()
    for weight in weights:
        layers[weight.layer] += weight.nbytes
    del layers[""]  # weights whose layers are not known
    gathered = sum(nbytes for _, nbytes in layers.most_common(2)) if plan.zero == 3 and plan.devices > 1 else 0
    return State(
        sum(weight.size * weight.copies for weight in weights),
        sum(weight.size * weight.copies for weight in trained),
        share(sum(weight.nbytes * weight.copies for weight in weights), 3),
        share(sum(weight.nbytes * weight.copies for weight in trained), 2),
        share(sum(_optimizer_bytes(weight, plan) * weight.copies for weight in trained), 1),
        split(gathered, plan.tensor_parallel),
    )


def update_temporaries(weights: Sequence[Weight], plan: Plan) -> int:
    """What PyTorch's Adam allocates for its denominator. Trainers with a master copy or shards use a fused update."""
    if plan.optimizer not in ("adam", "adamw") or plan.precision == "mixed" or (plan.zero and plan.devices > 1):
        return 0
    sizes = [weight.nbytes for weight in weights if weight.trainable]
    if plan.target == "cuda":  # all tensors at once
        return sum(sizes)
    # One tensor at a time: a root and a quotient, while the last tensor's quotient is still alive.
    return max((last + 2 * size for last, size in zip([0, *sizes], sizes, strict=False)), default=0)


def quantized_bytes(outputs: int, inputs: int, bits: int) -> int:
    """A frozen matrix: int8 with a float32 scale a row, or 4 bits with scales that are themselves quantized."""
    size = outputs * inputs
    if bits == 8:
        return size + 4 * outputs
    scales = split(size, _WEIGHT_BLOCK)
    return split(size, 2) + scales + 4 * split(scales, _SCALE_BLOCK)


def split(total: int, parts: int) -> int:
    """The largest of `parts` nearly equal shares."""
    return -(-total // parts)


def _optimizer_bytes(weight: Weight, plan: Plan) -> int:
    has_master = plan.precision == "mixed" and weight.itemsize < 4
    if plan.optimizer != "adam8bit":
        moment = weight.size * (4 if has_master else weight.itemsize)
    elif weight.size < _SMALLEST_8_BIT_MOMENT:
        moment = 4 * weight.size
    else:
        moment = weight.size + 4 * split(weight.size, _MOMENT_BLOCK)
    return OPTIMIZERS[plan.optimizer].moments * moment + 4 * weight.size * has_master
