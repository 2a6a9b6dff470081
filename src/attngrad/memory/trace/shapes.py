"""What an operator would return, worked out once for each combination of shapes."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
_SAME_ON_ANY_DEVICE = aten.select_backward.default, aten.slice_backward.default


class Layout(NamedTuple):
    """All of a tensor but its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    storage_bytes: int

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        nbytes = tensor.untyped_storage().nbytes()
        return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype, nbytes)

    def empty(self, device: str) -> Tensor:
        storage = torch.empty(self.storage_bytes // self.dtype.itemsize, dtype=self.dtype, device=device)
        return storage.as_strided(self.shape, self.strides, self.offset)


class Output(NamedTuple):
    layout: Layout
    source: int | None = None  # the input whose memory it shares
    is_source: bool = False  # it is that very input


class Outcome(NamedTuple):
    outputs: Any  # the operator's result, with an Output for each tensor
    largest: int = 0  # elements in the largest output
    flops: int = 0


class ValuesNeeded(Exception):
    """The result's shape, or the result itself, depends on the inputs' values."""


def infer(operator: OpOverload, args: Any, kwargs: Any, tensors: list[Any]) -> Outcome:
    """Run PyTorch's own shape rule. `tensors` are those among the arguments, in order, each with a `.sketch`."""
    fakes = [tensor.sketch.empty("meta") for tensor in tensors]
    mode: Any = nullcontext()
    if not (operator.is_view or operator in _SAME_ON_ANY_DEVICE):  # fake tensors know the device, but are far slower
        mode = FakeTensorMode(allow_fallback_kernels=False)
        mode.cache_enabled = False
        fakes = [FakeTensor(mode, fake, torch.device("cpu")) for fake in fakes]
    remaining = iter(fakes)
    args, kwargs = tree_map_only(Tensor, lambda _: next(remaining), (args, kwargs))
    if kwargs.get("device") is not None:
        kwargs["device"] = torch.device("cpu")
    try:
        with mode:
            result = _RULES.get(operator, operator)(*args, **kwargs)
    except (DataDependentOutputException, DynamicOutputShapeException):
        raise ValuesNeeded from None

    def describe(output: Any) -> Any:
        if not isinstance(output, Tensor):
            return output
        for index, fake in enumerate(fakes):
            if output.untyped_storage() is fake.untyped_storage():
                return Output(Layout.of(output), index, output is fake and operator._schema.is_mutable)
        return Output(Layout.of(output))

    largest = max((leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, Tensor)), default=0)
    return Outcome(tree_map(describe, result), largest, _flops(operator, args, kwargs, fakes, result))


def _grouped_product(left: Tensor, right: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    """The product of a mixture of experts. PyTorch's rule for it knows only bfloat16, though its kernels take more."""
    groups = () if left.ndim != right.ndim else left.shape[:1] if offs is None else offs.shape
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]), dtype=out_dtype or left.dtype)


_RULES: dict[OpOverload, Callable[..., Any]] = {aten._grouped_mm.default: _grouped_product}


def _flops(operator: OpOverload, args: Any, kwargs: Any, tensors: list[Tensor], result: Any) -> int:
    """The arithmetic of matrix products, convolutions and attention. The rest is small beside it."""
    name = operator.name()
    if operator is aten._grouped_mm.default:
        return 2 * math.prod(tensors[0].shape[-2:]) * tensors[1].shape[-1]
    if name.startswith(("attngrad::", "aten::_scaled_dot_product")):
        is_backward = "backward" in name
        q, k, v = tensors[is_backward and name.startswith("aten") :][:3]
        return (5 if is_backward else 2) * math.prod(q.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])
    count = flop_registry.get(operator.overloadpacket)
    return 0 if count is None else count(*args, **kwargs, out_val=result)
