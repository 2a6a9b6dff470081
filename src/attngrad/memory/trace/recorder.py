"""The mode that records when the memory of phantoms would be allocated and freed."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from attngrad.memory.trace.phantom import MAX_KNOWN_ELEMENTS, Block, Phantom, Timeline, Value, phantom, stand_in
from attngrad.memory.trace.shapes import Layout, Outcome, Output, ValuesNeeded, infer

aten = torch.ops.aten
_next_node_number = torch._C._autograd._get_sequence_nr


class Recorder(TorchDispatchMode):
    """Within it every operator returns phantoms, and nothing is computed."""

    def __init__(self, outcomes: dict[Any, Outcome], workspace: Callable[[OpOverload, Any], int]) -> None:
        super().__init__()
        self.outcomes = outcomes  # shared among the traces of one model
        self.workspace = workspace  # what a kernel allocates beside its results
        self.timeline = Timeline()
        self.origins: dict[int, tuple[int, Layout]] = {}  # by block: the autograd node being built, and the layout
        self.flops: list[tuple[int, bool, int]] = []  # by position on the timeline, and whether it is recomputation
        self.in_backward = False
        self.guessed_values = False
        self._pending: deque[tuple[Any, ...]] = deque()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the guard is slow, and nothing is compiled during a trace

    def __torch_dispatch__(self, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is aten.lift_fresh.default:  # torch.tensor(...)
            return stand_in(args[0], self.timeline)
        kwargs = kwargs or {}
        tensors: list[Any] = []
        key = (operator, _signature(args, tensors), _signature(kwargs.items(), tensors))
        outcome = self.outcomes.get(key)
        if outcome is None:
            try:
                outcome = self.outcomes[key] = infer(operator, args, kwargs, tensors)
            except ValuesNeeded:
                return self._run_on_values(operator, args, kwargs, tensors)
        if not self.in_backward:
            for tensor in tensors:
                self.timeline.last_reads[tensor.block.index] = len(self.timeline.changes)
        if outcome.flops:
            self.flops.append((len(self.timeline.changes), self.in_backward and _is_recomputing(), outcome.flops))
        known = outcome.largest <= MAX_KNOWN_ELEMENTS and all(tensor.block.known for tensor in tensors)
        result = self._build(outcome.outputs, tensors, known)
        if operator in _INVENTED and outcome.largest <= MAX_KNOWN_ELEMENTS:
            self._invent(operator, args, kwargs, result)
        elif known:
            self._pending.append((operator, _values((args, kwargs), tensors), _values(result)))
        if nbytes := self.workspace(operator, args):
            self.timeline.free(self.timeline.allocate(nbytes))
        return result

    def _build(self, output: Any, tensors: list[Phantom], known: bool) -> Any:
        if type(output) is not Output:
            is_sequence = isinstance(output, (tuple, list))
            return type(output)([self._build(one, tensors, known) for one in output]) if is_sequence else output
        layout = output.layout
        if output.source is None:
            block = Block(self.timeline, layout.storage_bytes, known)
            self.origins[block.index] = _next_node_number() - 1, layout
            return phantom(layout, block)
        source = tensors[output.source]
        source.block.known = known
        if not output.is_source:
            return phantom(layout, source.block)
        if layout != source.sketch:  # squeeze_, resize_ and the like
            self._reshape(source, layout)
        return source

    def _reshape(self, tensor: Phantom, layout: Layout) -> None:
        if layout.storage_bytes != tensor.sketch.storage_bytes:
            tensor.block = Block(self.timeline, layout.storage_bytes, tensor.block.known)
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            tensor.set_(phantom(layout, tensor.block).untyped_storage(), layout.offset, layout.shape, layout.strides)
        tensor.sketch = layout

    def _invent(self, operator: OpOverload, args: Any, kwargs: Any, result: Any) -> None:
        tensor: Any = result if isinstance(result, Tensor) else result[1]
        tensor.block.known, tensor.value = True, Value()
        axis_and_count = _INVENTED[operator](*args, **kwargs)
        self._pending.append((_plausible, ((tensor.sketch, *axis_and_count), {}), tensor.value))

    def _run_on_values(self, operator: OpOverload, args: Any, kwargs: Any, tensors: list[Phantom]) -> Any:
        """For `item`, `nonzero`, indexing by a mask and the like."""
        while self._pending:
            function, arguments, results = self._pending.popleft()
            real_args, real_kwargs = tree_map_only(Value, lambda value: value.tensor, arguments)
            for value, real in zip(tree_leaves(results), tree_leaves(function(*real_args, **real_kwargs)), strict=True):
                if isinstance(value, Value):
                    value.tensor = real
        # A single unknown number is taken as 0 or False, and an unknown mask as selecting everything.
        guess = 0 if operator is aten._local_scalar_dense.default else 1
        indexed = tensors[0] if operator in (aten.index.Tensor, aten.masked_select.default) else None
        known = all(tensor.block.known for tensor in tensors)
        self.guessed_values |= not all(tensor.block.known for tensor in tensors if tensor is not indexed)
        reals = iter([t.value.tensor if t.block.known else _constant(t.sketch, guess) for t in tensors])
        args, kwargs = tree_map_only(Tensor, lambda _: next(reals), (args, kwargs))
        if operator is aten.index.Tensor and not known:  # find the rows, but gather nothing
            masks = (None if index is None else _as_indices(index) for index in args[1])
            indices = [index for found in masks for index in ([None] if found is None else found)]
            return self.__torch_dispatch__(operator, (), (tensors[0], indices))
        return tree_map_only(Tensor, lambda real: stand_in(real, self.timeline, known), operator(*args, **kwargs))


def _is_recomputing() -> bool:
    """Within a custom Function gradients are off, and only the checkpoint's hooks tell."""
    return torch.is_grad_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def _signature(items: Any, tensors: list[Phantom]) -> tuple[Any, ...]:
    """A key for the arguments, whose tensors are added to `tensors`."""
    key: list[Any] = []
    for item in items:
        kind = type(item)
        if kind is Phantom:
            tensors.append(item)
            key.append(item.sketch)
        elif kind is int:
            key.append(item)
        elif isinstance(item, (list, tuple)):
            key.append(_signature(item, tensors))
        elif isinstance(item, Tensor):  # made before the trace began
            tensors.append(stand_in(item))
            key.append(tensors[-1].sketch)
        else:
            key.append((kind, item))
    return tuple(key)


def _values(tree: Any, tensors: list[Phantom] | None = None) -> Any:
    """The same with each tensor's Value, which does not keep the tensor's block alive."""
    remaining = iter(tensors or ())
    return tree_map_only(Tensor, lambda tensor: next(remaining, tensor).value, tree)


def _constant(layout: Layout, fill: int) -> Tensor:
    return torch.full((), fill, dtype=layout.dtype).expand(layout.shape)


def _as_indices(index: Tensor) -> tuple[Tensor, ...]:
    return index.nonzero(as_tuple=True) if index.dtype in (torch.bool, torch.uint8) else (index,)


def _plausible(layout: Layout, axis: int = -1, choices: int | None = None) -> Tensor:
    """Indices that send tokens to each expert in turn, or random numbers so high that no layer is dropped."""
    tensor = layout.empty("cpu")
    if choices is None:
        return tensor.fill_(1 - torch.finfo(layout.dtype).eps)
    moved = tensor.movedim(axis, -1) if axis < tensor.ndim else tensor
    moved.copy_(torch.arange(math.prod(layout.shape)).view(moved.shape) % choices)
    return tensor


# Operators whose results steer a model. Each gives `_plausible` its axis and its number of choices.
_INVENTED: dict[OpOverload, Callable[..., tuple[int, ...]]] = {
    aten.rand.default: lambda *_, **__: (),
    aten.topk.default: lambda scores, k, dim=-1, *_: (dim, scores.shape[dim]),
    aten.max.dim: lambda scores, dim, *_: (dim, scores.shape[dim]),
    aten.argmax.default: lambda scores, dim=None, *_: (-1, scores.numel() if dim is None else scores.shape[dim]),
}
