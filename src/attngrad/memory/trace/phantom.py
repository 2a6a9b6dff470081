"""Tensors that hold no data, and the mode that records when their memory would be allocated and freed.

PyTorch's fake tensors would serve but for two things. They are several times slower, and a search for the largest batch
takes many traces. And they have no values, so a model cannot look at its positions or masks, and then builds masks
that a real step skips. Here small tensors that do not depend on the weights get their values when code asks for them.
"""

import math
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from attngrad.memory.trace.shapes import Layout, Outcome, Output, ValuesNeeded, infer

aten = torch.ops.aten
MAX_KNOWN_ELEMENTS = 2**24
_CPU = torch.device("cpu")
_next_node_number = torch._C._autograd._get_sequence_nr


class Timeline:
    """Each change in the bytes that are alive, with the block that it belongs to, named by its own first change."""

    def __init__(self) -> None:
        self.changes: list[int] = []
        self.blocks: list[int] = []
        self.last_reads: dict[int, int] = {}  # by block: the position at which the forward pass last used it

    def allocate(self, nbytes: int) -> int:
        self.blocks.append(len(self.changes))
        self.changes.append(nbytes)
        return self.blocks[-1]

    def alive(self) -> set[int]:
        return {block for block, changes in Counter(self.blocks).items() if changes == 1}

    def free(self, block: int) -> None:
        self.blocks.append(block)
        self.changes.append(-self.changes[block])


class Block:
    """One allocation, shared by a tensor and its views. Weights and buffers are on no timeline."""

    __slots__ = ("index", "known", "timeline")

    def __init__(self, timeline: Timeline | None, nbytes: int, known: bool) -> None:
        self.timeline, self.known = timeline, known
        self.index = -1 if timeline is None else timeline.allocate(nbytes)

    def __del__(self) -> None:
        if self.timeline is not None:
            self.timeline.free(self.index)


class Value:
    """Where a real tensor will be put if it is ever computed."""

    __slots__ = ("tensor",)
    tensor: Tensor


class Phantom(Tensor):
    sketch: Layout
    block: Block
    value: Value
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operator: OpOverload, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{operator} was called on a traced tensor outside its trace")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Phantom({self.sketch.shape}, {self.sketch.dtype})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else repr(self)

    def tolist(self) -> Any:
        return self.item() if self.ndim == 0 else [row.tolist() for row in self]


def phantom(layout: Layout, block: Block) -> Phantom:
    shape, strides, offset, dtype, _ = layout
    tensor: Any = Tensor._make_wrapper_subclass(Phantom, shape, strides, offset, dtype=dtype, device=_CPU)
    tensor.sketch, tensor.block = layout, block
    if block.known:
        tensor.value = Value()
    return tensor


def stand_in(tensor: Tensor, timeline: Timeline | None = None, known: bool = True) -> Phantom:
    """A phantom like a real or meta tensor. It has a copy of the values if they are few and `known`."""
    known = known and not tensor.is_meta and tensor.numel() <= MAX_KNOWN_ELEMENTS
    layout = Layout.of(tensor)
    if not tensor.is_meta:  # it may be a view of a much larger tensor
        with _disable_current_modes():
            tensor = tensor.detach().to(_CPU if known else "meta", copy=True)
            layout = Layout.of(tensor)
    result = phantom(layout, Block(timeline, layout.storage_bytes, known))
    if known:
        result.value.tensor = tensor
    return result


def phantom_parameter(tensor: Tensor, requires_grad: bool = True) -> Any:
    parameter: Any = stand_in(tensor, known=False).requires_grad_(requires_grad)
    parameter._is_param = True  # how a subclass passes for an nn.Parameter
    return parameter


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


_INVENTED: dict[OpOverload, Callable[..., tuple[int, ...]]] = {
    aten.rand.default: lambda *_, **__: (),
    aten.topk.default: lambda scores, k, dim=-1, *_: (dim, scores.shape[dim]),
    aten.max.dim: lambda scores, dim, *_: (dim, scores.shape[dim]),
    aten.argmax.default: lambda scores, dim=None, *_: (-1, scores.numel() if dim is None else scores.shape[dim]),
}
