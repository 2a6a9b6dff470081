"""Ledgers from formulas: for a parameter count alone, and for a GPT of pre-norm blocks. No framework is needed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from attngrad.memory import gpt_tensors
from attngrad.memory.gpt_sizes import GPTSizes
from attngrad.memory.ledger import Entry, Ledger, totals, with_state
from attngrad.memory.plan import LIMITS, PRECISIONS, Plan, whole_number
from attngrad.memory.state import State, Weight, quantized_bytes, split, training_state

MAX_PARAMETERS = 10**15
_ITEMSIZES = {"bool": 1, "bfloat16": 2, "float32": 4, "int64": 8}


@dataclass(frozen=True)
class ParameterCount:
    """A model of which only the size is known."""

    parameters: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "parameters", whole_number("parameters", self.parameters, MAX_PARAMETERS))

    @property
    def description(self) -> str:
        return "a model of unknown shape"

    def state(self, plan: Plan) -> State:
        if plan.lora_rank:
            raise ValueError("the size of LoRA adapters depends on the model's shape; give that or its config")
        return training_state([Weight("", self.parameters, _weight_itemsize(plan))], plan)

    def limit(self, plan: Plan, option: str) -> None:
        return None

    def ledger(self, plan: Plan) -> Ledger:
        state = self.state(plan)
        note = (
            "Activations are not counted, so batch, length, attention, recomputation and a chunked loss "
            "change nothing: give the model's shape or its config for those."
        )
        return Ledger(self, plan, state, (), with_state(state, {}), notes=(note,))


@dataclass(frozen=True)
class GPTShape(GPTSizes):
    """A GPT as `attngrad.nn` builds it or, with `textbook=True`, as Korthikanti et al. count it."""

    @property
    def description(self) -> str:
        sizes = f"{self.layers} layers, {self.heads} heads, width {self.width}, vocabulary {self.vocab}"
        return f"{'textbook ' * self.textbook}GPT ({sizes}{', dropout' * bool(self.dropout)})"

    def state(self, plan: Plan) -> State:
        for count, name in (self.heads, "heads"), (self.key_heads, "key-value heads"):
            if count % plan.tensor_parallel:
                raise ValueError(f"{plan.tensor_parallel} tensor-parallel devices do not divide {count} {name}")
        if plan.length > self.limit(plan, "length"):
            raise ValueError(f"length is {plan.length:,}, but the model has {self.positions:,} positions")
        return training_state(list(self._weights(plan)), plan)

    def limit(self, plan: Plan, option: str) -> int:
        return self.positions if option == "length" and self.positions else LIMITS[option]

    def ledger(self, plan: Plan) -> Ledger:
        state = self.state(plan)

        def entries(layer: str, tensors: Iterator[gpt_tensors.Kept], copies: int = 1) -> list[Entry]:
            return [_entry(layer, tensor, plan, copies) for tensor in tensors]

        layer = gpt_tensors.recomputed_block if plan.recompute else gpt_tensors.block
        kept = [
            *entries("embedding", gpt_tensors.embedding(self, plan)),
            *entries("blocks", layer(self, plan), self.layers),
            *entries("output", gpt_tensors.output(self, plan)),
        ]
        live_layer = entries("blocks", gpt_tensors.block(self, plan))
        working = {
            "recomputed layer": sum(entry.nbytes for entry in live_layer) if plan.recompute else 0,
            "temporaries": self._temporaries(plan),
        }
        at_peak = with_state(state, totals(kept, "kind") | working)
        return Ledger(self, plan, state, tuple(kept), at_peak, extra_arithmetic=self._extra_arithmetic(plan))

    def _weights(self, plan: Plan) -> Iterator[Weight]:
        itemsize, width, trainable = _weight_itemsize(plan), self.width, not plan.lora_rank
        norm = Weight("output", width, itemsize, trainable, copies=1 + self.bias)
        yield Weight("embedding", self.vocab * width, itemsize, trainable)
        yield Weight("embedding", (self.positions or plan.length) * width, itemsize, trainable)
        yield norm
        if not self.tied:
            yield Weight("output", self.vocab * width, itemsize, trainable)
        # The first block stands apart from the rest, so that there are two for ZeRO to gather.
        for layer, copies in [("block", 1), ("later blocks", self.layers - 1)][: self.layers]:
            yield norm._replace(layer=layer, copies=2 * copies * norm.copies)
            for name, (inputs, outputs) in self.matrices.items():
                if self.bias:
                    yield Weight(layer, outputs, itemsize, trainable, copies=copies)
                packed = quantized_bytes(outputs, inputs, plan.quantize) if plan.quantize else None
                yield Weight(layer, inputs * outputs, itemsize, trainable, packed, copies)
                if plan.lora_rank and name in gpt_tensors.adapted(plan):
                    yield Weight(layer, plan.lora_rank * (inputs + outputs), 4, copies=copies)

    def _temporaries(self, plan: Plan) -> int:
        """The largest gradients that are alive together: of the logits, the hidden layer or the attention weights."""
        tokens, itemsize = plan.batch * plan.length, _ITEMSIZES[PRECISIONS[plan.precision].activations]
        logits = min(plan.loss_chunk or tokens, tokens) * self.vocab * (2 if plan.loss_chunk else 1)
        tables = 2 * tokens * self.heads * plan.length if plan.attention == "plain" else 0
        return split(itemsize * max(logits, 2 * tokens * self.hidden_width, tables), plan.tensor_parallel)

    def _extra_arithmetic(self, plan: Plan) -> float:
        """The backward pass costs two forward passes, or one where weights are frozen."""
        products = self.layers * sum(map(math.prod, self.matrices.values())) / self.width
        attention = self.layers * 2 * plan.length
        again = (products + attention) * plan.recompute + self.vocab * bool(plan.loss_chunk)
        return again / ((2 if plan.lora_rank else 3) * (products + self.vocab) + 3 * attention)


def _weight_itemsize(plan: Plan) -> int:
    return _ITEMSIZES[PRECISIONS[plan.precision].weights]


def _entry(layer: str, tensor: gpt_tensors.Kept, plan: Plan, copies: int) -> Entry:
    dtype = tensor.dtype or PRECISIONS[plan.precision].activations
    is_split = tensor.split_by == "tensor" or (tensor.split_by == "sequence" and plan.sequence_parallel)
    nbytes = split(math.prod(tensor.shape) * _ITEMSIZES[dtype], plan.tensor_parallel if is_split else 1)
    return Entry(layer, tensor.name, tensor.kind, tensor.shape, dtype, nbytes, tensor.rule, copies)
