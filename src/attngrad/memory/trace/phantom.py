"""Tensors that hold no data, and the timeline of their memory.

PyTorch's fake tensors would serve but for two things. They are several times slower, and a search for the largest batch
takes many traces. And they have no values, so a model cannot look at its positions or masks, and then builds masks
that a real step skips. Here small tensors that do not depend on the weights get their values when code asks for them.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from attngrad.memory.trace.shapes import Layout

MAX_KNOWN_ELEMENTS = 2**24
_CPU = torch.device("cpu")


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
