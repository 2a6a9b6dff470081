"""One training step on phantoms, and the ledger that follows from its record."""

import gc
import linecache
import logging
import sys
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from attngrad.memory.ledger import Ledger
from attngrad.memory.plan import Plan
from attngrad.memory.state import State, Weight, training_state, update_temporaries
from attngrad.memory.trace.kept import Whereabouts, kept_entries, layer_of
from attngrad.memory.trace.lora import add_adapters
from attngrad.memory.trace.operators import cuda_workspace, operators_for
from attngrad.memory.trace.phantom import Phantom, Timeline
from attngrad.memory.trace.record import GRADIENT, TEMPORARY, Record
from attngrad.memory.trace.recorder import Recorder
from attngrad.memory.trace.repeats import Repeats
from attngrad.memory.trace.shapes import Outcome

MAX_TOKENS = 2**22  # on one device in one step
_ONE_AT_A_TIME = threading.RLock()  # a trace registers operators for the whole process


class TracedModel(ABC):
    """A source of ledgers that runs a model's own code."""

    description: str

    def __init__(self) -> None:
        self._outcomes: dict[Any, Outcome] = {}
        self._records: dict[Plan, Record] = {}
        self._weights: dict[Any, list[Weight]] = {}

    @abstractmethod
    def plan(self, **options: Any) -> Plan:
        """The options, with this model's defaults for those that are left out."""

    @abstractmethod
    def limit(self, plan: Plan, option: str) -> int | None: ...

    @abstractmethod
    def build(self, plan: Plan) -> nn.Module:
        """A new copy whose parameters and buffers are phantoms, set to the plan's attention and recomputation."""

    @abstractmethod
    def inputs(self, model: nn.Module, plan: Plan) -> Any: ...

    @abstractmethod
    def loss(self, model: nn.Module, inputs: Any, plan: Plan) -> Tensor: ...

    def output_layer(self, model: nn.Module) -> nn.Module | None:
        return None

    def notes(self, plan: Plan) -> list[str]:
        return []

    def state(self, plan: Plan) -> State:
        if plan.tensor_parallel > 1:
            raise ValueError("tensor parallelism is counted from formulas only; give layers, heads and width instead")
        if _weights_key(plan) not in self._weights:
            with self._recording(plan):
                self._prepared(plan)
        return training_state(self._weights[_weights_key(plan)], plan)

    def ledger(self, plan: Plan) -> Ledger:
        if plan.batch * plan.length > MAX_TOKENS and self.limit(plan, "length") is not None:
            raise ValueError(
                f"batch × length is {plan.batch * plan.length:,}; a trace takes up to {MAX_TOKENS:,} tokens"
            )
        passes = replace(plan, optimizer="sgd", zero=0, devices=1, accumulate=False)  # these change neither pass
        if passes not in self._records:
            self._records[passes] = self._quick_record(plan) or self._record(plan, skip_repeats=False)
        record, state = self._records[passes], self.state(plan)
        weights = self._weights[_weights_key(plan)]
        phase, at_peak = record.peak(state, plan.holds_gradients, update_temporaries(weights, plan))
        notes = self.notes(plan)
        if plan.quantize and 2 * sum(weight.size for weight in weights if weight.quantized_bytes) < state.parameters:
            notes.append("Only linear layers are quantized, and most of these weights are embeddings or fused experts.")
        if record.guessed_values:
            notes.append("The model's code branches on values that a trace does not have; one branch was assumed.")
        if plan.target == "cuda":
            notes.append("GPU figures are unverified: the operators are modelled, and no GPU has confirmed them.")
        return Ledger(self, plan, state, record.entries, at_peak, phase, record.extra_arithmetic, tuple(notes))

    @contextmanager
    def _recording(self, plan: Plan) -> Iterator[Recorder]:
        recorder = Recorder(self._outcomes, cuda_workspace if plan.target == "cuda" else lambda *_: 0)
        with _isolated(), operators_for(plan):
            try:
                yield recorder
            except (ValueError, ModuleNotFoundError):
                raise
            except Exception as error:  # the model's own code can raise anything
                failure = f"{self.description} could not be traced: {_described(error)}"
                raise ValueError("\n".join([failure, *self.notes(plan)])) from error

    def _prepared(self, plan: Plan) -> nn.Module:
        model = self.build(plan).train()
        packed = add_adapters(model, plan, self.output_layer(model)) if plan.lora_rank else {}
        self._weights[_weights_key(plan)] = [
            Weight(layer_of(name), tensor.numel(), tensor.itemsize, tensor.requires_grad, packed.get(id(tensor)))
            for name, tensor in model.named_parameters()
        ]
        return model

    def _quick_record(self, plan: Plan) -> Record | None:
        try:
            return self._record(plan, skip_repeats=True)
        except ValueError:  # perhaps the model counted on a layer that was skipped
            return None

    def _record(self, plan: Plan, skip_repeats: bool) -> Any:
        with self._recording(plan) as recorder:
            model, timeline = self._prepared(plan), recorder.timeline
            repeats = Repeats(model, timeline) if skip_repeats else None
            whereabouts, gradients = Whereabouts(model), dict[int, int]()
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            if not trained:
                raise ValueError(f"{self.description} has no parameter that requires a gradient")
            for parameter in trained:
                parameter.register_post_accumulate_grad_hook(partial(_hand_over, timeline, gradients))
            with recorder:
                inputs = self.inputs(model, plan)
                input_blocks = timeline.alive()
                with torch.autocast("cpu", torch.bfloat16, enabled=plan.precision == "autocast"):
                    loss = self.loss(model, inputs, plan)
                del inputs  # so that only those which the backward pass needs count as saved
                entries = kept_entries(loss, recorder, whereabouts)
                forward_changes, recorder.in_backward = len(timeline.changes), True
                loss.backward()
            changes, blocks = np.array(timeline.changes, np.float64), timeline.blocks[:]
        changes[np.isin(blocks, list(input_blocks)) & (changes < 0)] = 0  # the training loop holds its batch
        kinds = {block: entry.kind for block, entry in entries.items()} | dict.fromkeys(gradients.values(), GRADIENT)
        flops = np.zeros((len(changes), 2))
        for position, is_recomputed, count in recorder.flops:
            flops[position, int(is_recomputed)] += count
        record = Record(
            tuple(entries[block] for block in sorted(entries)),
            changes,
            np.array([kinds.get(block, TEMPORARY) for block in blocks]),
            flops,
            forward_changes,
            sum(buffer.nbytes for buffer in model.buffers()),
            recorder.guessed_values,
        )
        return record if repeats is None else repeats.completed(record)


@contextmanager
def _isolated() -> Iterator[None]:
    """Keeps the caller's settings out of a trace, and the trace's random draws out of the caller's."""
    with _ONE_AT_A_TIME, ExitStack() as stack:
        if gc.isenabled():  # its timing would decide when a tensor in a cycle is freed
            gc.disable()
            stack.callback(gc.enable)
        shape_errors = logging.getLogger("torch._subclasses.fake_tensor")  # it logs what it also raises
        stack.callback(shape_errors.setLevel, shape_errors.level)
        shape_errors.setLevel(logging.CRITICAL)
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:  # a compiled module would have the recorder compiled with it
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _described(error: Exception) -> str:
    """With the last line that ran of the model's own code, which usually shows the setting at fault."""
    cause = str(error).partition("\nException raised from")[0]  # a C++ stack follows
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        module = frame.f_locals.get("self")
        if isinstance(module, nn.Module) and not frame.f_globals.get("__name__", "").startswith("torch."):
            place = f"\n  in {type(module).__name__}: {linecache.getline(frame.f_code.co_filename, line).strip()}"
    return f"{type(error).__name__}: {cause}{place}"


def _weights_key(plan: Plan) -> tuple[Any, ...]:
    return plan.precision, plan.lora_rank, plan.lora_targets, plan.quantize


def _hand_over(timeline: Timeline, gradients: dict[int, int], parameter: Phantom) -> None:
    """A finished gradient stops being a temporary."""
    parameter.grad = None
    if id(parameter) not in gradients:
        gradients[id(parameter)] = timeline.allocate(parameter.nbytes)
