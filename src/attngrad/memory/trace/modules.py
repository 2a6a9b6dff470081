"""Tracing any `nn.Module`."""

import copy
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from attngrad.memory.plan import PRECISIONS, Plan
from attngrad.memory.trace.phantom import Phantom, phantom_parameter, stand_in
from attngrad.memory.trace.step import MAX_TOKENS, TracedModel


class GivenModule(TracedModel):
    """A module with example inputs, or with a function that makes them for a batch and a length."""

    def __init__(self, module: nn.Module, inputs: Any, loss: Callable[[Any], Tensor] | None) -> None:
        super().__init__()
        self.description = type(module).__name__
        self._module, self._inputs, self._loss = module, inputs, loss

    def plan(self, **options: Any) -> Plan:
        if not callable(self._inputs) and options.keys() & {"batch", "length"}:
            raise ValueError(
                "example inputs fix the batch and length; to vary them, pass inputs=lambda batch, length: …"
            )
        return replace(Plan(precision=own_precision(self._module), attention="sdpa"), **options)

    def limit(self, plan: Plan, option: str) -> int | None:
        return MAX_TOKENS // (plan.length if option == "batch" else plan.batch) if callable(self._inputs) else None

    def notes(self, plan: Plan) -> list[str]:
        notes = []
        if plan.attention != "sdpa":
            notes.append(f"Only calls to PyTorch's scaled_dot_product_attention are taken as {plan.attention}.")
        if any(isinstance(part, nn.LSTM) for part in self._module.modules()):
            notes.append("An LSTM is counted cell by cell. oneDNN's fused kernel keeps about twice as much.")
        return notes

    def build(self, plan: Plan) -> nn.Module:
        if plan.loss_chunk:
            raise ValueError("a chunked loss needs a transformers language model; chunk it in the model's own code")
        model = phantom_copy(self._module, plan)
        if plan.recompute:
            recompute_layers(model)
        return model

    def inputs(self, model: nn.Module, plan: Plan) -> Any:
        dtype = _new_dtype(self._module, plan)

        def traced(tensor: Tensor) -> Tensor:
            like = (tensor if isinstance(tensor, Phantom) else stand_in(tensor)).detach()
            cast = like.to(dtype if tensor.is_floating_point() else None, copy=True)
            return cast.requires_grad_(tensor.requires_grad)

        given = self._inputs(plan.batch, plan.length) if callable(self._inputs) else self._inputs
        return tree_map_only(Tensor, traced, dict(given) if isinstance(given, Mapping) else given)

    def loss(self, model: nn.Module, inputs: Any, plan: Plan) -> Tensor:
        if isinstance(inputs, Mapping):
            output = model(**inputs)
        else:
            output = model(*inputs) if isinstance(inputs, (tuple, list)) else model(inputs)
        return loss_of(output if self._loss is None else self._loss(output))


def loss_of(output: Any) -> Tensor:
    """The output's `loss`, or else the sum of its first tensor that has a gradient, which keeps nothing."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    for tensor in tree_leaves(output if own is None else own):
        if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
            return tensor.sum() if tensor.ndim else tensor
    raise ValueError("the model's output holds no tensor that depends on its parameters; say how with loss=")


def own_precision(module: nn.Module) -> str:
    return "fp32" if _main_dtype(module).itemsize >= 4 else "bf16"


def phantom_copy(module: nn.Module, plan: Plan) -> nn.Module:
    """A copy that shares nothing with the module. No weight is read."""
    dtype = _new_dtype(module, plan)

    def cast(tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, dtype=dtype, device="meta") if dtype and tensor.is_floating_point() else tensor

    if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
        raise ValueError("the module has lazy parameters with no shape yet; run it once first")
    copies: dict[int, Any] = {
        id(tensor): phantom_parameter(cast(tensor), tensor.requires_grad) for tensor in module.parameters()
    }
    copies |= {id(tensor): stand_in(cast(tensor)) for tensor in module.buffers()}
    for part in module.modules():  # tables and caches that are plain attributes
        copies |= {id(x): stand_in(x) for x in vars(part).values() if isinstance(x, Tensor) and id(x) not in copies}
    return copy.deepcopy(module, copies)


def recompute_layers(model: nn.Module) -> None:
    layers = list(_layers(model))
    if not layers:
        raise ValueError(f"{type(model).__name__} has no ModuleList or Sequential whose layers could be recomputed")
    for layer in layers:
        if not getattr(layer, "inplace", False):  # which would overwrite the input that its checkpoint keeps
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        if isinstance(module, (nn.ModuleList, nn.Sequential)) and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from _layers(child)


def _main_dtype(module: nn.Module) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for parameter in module.parameters():
        if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter):
            sizes[parameter.dtype] += parameter.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def _new_dtype(module: nn.Module, plan: Plan) -> torch.dtype | None:
    """None if the module's weights are already of the plan's width, so that its own mix of dtypes is kept."""
    dtype = getattr(torch, PRECISIONS[plan.precision].weights)
    return None if min(_main_dtype(module).itemsize, 4) == dtype.itemsize else dtype
