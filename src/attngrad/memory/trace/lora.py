"""LoRA adapters as peft adds them, over frozen weights that may be quantized as bitsandbytes does it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from attngrad.memory.plan import Plan
from attngrad.memory.state import quantized_bytes
from attngrad.memory.trace.phantom import phantom_parameter


def add_adapters(model: nn.Module, plan: Plan, output_layer: nn.Module | None) -> dict[int, int]:
    """Freeze the model and adapt its targets. Returns the bytes of each quantized weight, by its id."""
    assert plan.lora_rank
    layers = {name: layer for name, layer in model.named_modules() if _is_linear(layer)}
    inner = {name: layer for name, layer in layers.items() if layer is not output_layer}
    targets = {} if plan.lora_targets else inner
    for target in plan.lora_targets:
        named = {name: layer for name, layer in layers.items() if f".{name}".endswith(f".{target}")}
        if not named:
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers)) or "none"
            raise ValueError(f"the LoRA target {target!r} names no linear layer; this model has {known}")
        targets |= named
    if not targets:
        raise ValueError("LoRA adapts linear layers, and this model has none")
    model.requires_grad_(False)
    for layer in targets.values():
        outputs, inputs = _matrix_shape(layer)
        layer.lora_a = phantom_parameter(torch.empty(plan.lora_rank, inputs, dtype=torch.float32, device="meta"))
        layer.lora_b = phantom_parameter(torch.empty(outputs, plan.lora_rank, dtype=torch.float32, device="meta"))
        layer.register_forward_hook(_add_update)
    if not plan.quantize:
        return {}
    for layer in inner.values():
        layer.forward = partial(_QuantizedProduct.apply, *_matrix_shape(layer))
    return {id(layer.weight): quantized_bytes(*_matrix_shape(layer), plan.quantize) for layer in inner.values()}


def _is_linear(layer: nn.Module) -> bool:
    """GPT-2's linear layer is named Conv1D. The routers of experts are left alone."""
    return type(layer).__name__ == "Conv1D" or (isinstance(layer, nn.Linear) and "Router" not in type(layer).__name__)


def _matrix_shape(layer: Any) -> tuple[int, int]:
    """(outputs, inputs), of which Conv1D stores the transpose."""
    rows, columns = layer.weight.shape
    return (rows, columns) if isinstance(layer, nn.Linear) else (columns, rows)


def _add_update(layer: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
    update = linear(linear(args[0].to(layer.lora_a.dtype), layer.lora_a), layer.lora_b) * 2.0
    return (output + update).to(output.dtype)


class _QuantizedProduct(torch.autograd.Function):
    """Each pass expands the weight for the length of one product, and nothing is kept between them."""

    @staticmethod
    def forward(ctx: Any, outputs: int, inputs: int, x: Tensor) -> Tensor:
        ctx.shape = outputs, inputs
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        return linear(x, x.new_empty(ctx.shape, dtype=dtype))

    @staticmethod
    def backward(ctx: Any, *doutputs: Tensor) -> tuple[None, None, Tensor]:
        return None, None, doutputs[0] @ doutputs[0].new_empty(ctx.shape)
