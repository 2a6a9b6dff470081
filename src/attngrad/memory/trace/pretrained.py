"""Tracing a transformers model, with the inputs and labels that its task takes."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import attngrad
from attngrad.extras import require
from attngrad.memory.configs import model_class
from attngrad.memory.formulas import MAX_PARAMETERS
from attngrad.memory.plan import PRECISIONS, Plan
from attngrad.memory.trace.modules import GivenModule, loss_of, own_precision, phantom_copy, recompute_layers
from attngrad.memory.trace.phantom import phantom_parameter, stand_in
from attngrad.memory.trace.step import MAX_TOKENS, TracedModel

_IMPLEMENTATIONS = {"plain": "eager", "sdpa": "sdpa", "fused": "attngrad"}
_MAX_CHUNKS = 2**12


class Pretrained(TracedModel):
    """A model that is built from its config, or one that is given."""

    def __init__(self, config: Any, given: Any = None) -> None:
        super().__init__()
        self._config, self._given, self._text = config, given, config.get_text_config()
        self._class = model_class(config) if given is None else type(getattr(given, "get_base_model", lambda: given)())
        self.description = self._class.__name__
        self._arguments = inspect.signature(self._class.forward).parameters
        self._input = "input_ids" if "input_ids" in self._arguments else self._class.main_input_name
        self._has_loss = True  # until a trace shows otherwise
        self._has_length = self._input in ("input_ids", "input_values") or config.is_encoder_decoder
        stated = (getattr(self._text, name, None) for name in ("max_target_positions", "max_position_embeddings"))
        self._positions = next((count for count in stated if type(count) is int and count > 0), None)

    def plan(self, **options: Any) -> Plan:
        defaults: dict[str, Any] = {"attention": "sdpa" if self._class._supports_sdpa else "plain"}
        if self._given is not None:
            names = {implementation: name for name, implementation in _IMPLEMENTATIONS.items()}
            attention = names.get(self._config._attn_implementation, defaults["attention"])
            defaults = {"attention": attention, "precision": own_precision(self._given)}
        elif options.get("lora_rank") and self._quantization.get("quant_method") == "bitsandbytes":
            defaults["quantize"] = 4 if self._quantization.get("load_in_4bit") else 8
        holders = [self._config] if self._given is None else self._given.modules()
        defaults["recompute"] = any(getattr(holder, "gradient_checkpointing", False) for holder in holders)
        if self._input == "input_values":
            defaults["length"] = 160_000  # ten seconds of sound
        elif self._positions and self._positions < Plan.length:
            defaults["length"] = 2 ** (self._positions.bit_length() - 1)
        return Plan(**defaults | options)

    def limit(self, plan: Plan, option: str) -> int | None:
        if option == "batch":
            return MAX_TOKENS // plan.length if self._has_length else 2**16
        if not self._has_length:
            return None
        # RoBERTa and its kin have 514 positions, of which the first two are for padding.
        usable = self._positions - 2 * (self._positions % 64 == 2) if self._positions else MAX_TOKENS
        return min(max(usable, plan.length), MAX_TOKENS // plan.batch)

    def notes(self, plan: Plan) -> list[str]:
        notes = [] if self._has_loss else ["The model gave no loss, so the sum of its output stands in for one."]
        if not self._has_length:
            notes.append("The model's config fixes the size of its input, so length changes nothing.")
        elif self._positions and plan.length > self._positions:
            notes.append(f"The config allows {self._positions:,} positions, fewer than this length.")
        if self._input == "input_ids" and self._text is not self._config and not self._config.is_encoder_decoder:
            notes.append("The inputs are text alone: the other encoders' weights are counted, but no activations.")
        if self._quantization and not plan.quantize:
            method = self._quantization.get("quant_method", "of an unnamed method")
            notes.append(
                f"The config's quantization_config ({method}) is not counted: weights are taken as unquantized."
            )
        if plan.quantize and self._quantization.get("llm_int8_skip_modules"):
            notes.append("The config's llm_int8_skip_modules is not counted: those layers are taken as quantized.")
        if plan.quantize == 4 and self._quantization and not self._quantization.get("bnb_4bit_use_double_quant"):
            notes.append(
                "Scales are taken as quantized too. Without bnb_4bit_use_double_quant, 4-bit weights take 9% more."
            )
        if self._given is None and (named := self._config.architectures) and self.description not in list(named):
            notes.append(f"The config names {named}, which transformers lacks for it; {self.description} stands in.")
        return notes

    @property
    def _quantization(self) -> dict[str, Any]:
        settings = getattr(self._config, "quantization_config", None) or getattr(self._text, "quantization_config", {})
        return dict(settings or {})

    def build(self, plan: Plan) -> nn.Module:
        if plan.attention == "sdpa" and not self._class._supports_sdpa:
            raise ValueError(f"{self.description} does not support sdpa attention; choose plain or fused")
        if plan.attention == "fused":
            attngrad.transformers.register()
        model: Any
        if self._given is None:
            model = self._from_config(plan)
        else:
            model = phantom_copy(self._given, plan)
            model.set_attn_implementation(_IMPLEMENTATIONS[plan.attention])
        if plan.recompute and model.supports_gradient_checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        elif plan.recompute:
            recompute_layers(model)
        else:  # whatever the model or its config came with
            for module in model.modules():
                if getattr(module, "gradient_checkpointing", False):
                    module.gradient_checkpointing = False
        return model

    def _from_config(self, plan: Plan) -> nn.Module:
        dtype = getattr(torch, PRECISIONS[plan.precision].weights)
        attention = None if plan.attention == "sdpa" else _IMPLEMENTATIONS[plan.attention]  # None: sdpa where it can
        hub_kernels = require("transformers.integrations.hub_kernels", "Tracing a config")
        no_kernels = mock.patch.object(
            hub_kernels, "get_kernel", side_effect=ImportError("a trace runs no remote code")
        )
        with torch.device("meta"), no_kernels:
            model = self._class._from_config(copy.deepcopy(self._config), dtype=dtype, attn_implementation=attention)
        if (count := sum(parameter.numel() for parameter in model.parameters())) > MAX_PARAMETERS:
            raise ValueError(f"the config makes {count:,} parameters; the limit is {MAX_PARAMETERS:,}")
        phantoms = {id(tensor): phantom_parameter(tensor, tensor.requires_grad) for tensor in model.parameters()}
        phantoms |= {id(tensor): stand_in(tensor) for tensor in model.buffers()}
        for module in model.modules():
            for tensors in module._parameters, module._buffers:
                tensors.update({name: phantoms[id(tensor)] for name, tensor in tensors.items() if tensor is not None})
        return model

    def output_layer(self, model: Any) -> nn.Module | None:
        return model.get_output_embeddings() or getattr(model, "classifier", None) or getattr(model, "score", None)

    def inputs(self, model: Any, plan: Plan) -> dict[str, Any]:
        name, config = self.description, self._config
        inputs = {self._input: self._main_input(plan, model.dtype)}
        if "use_cache" in self._arguments:
            inputs["use_cache"] = False
        if "labels" in self._arguments and model.get_output_embeddings() is not None:
            inputs["labels"] = inputs["input_ids"] if "input_ids" in inputs else self._tokens(plan)
        elif name.endswith("ForTokenClassification"):
            inputs["labels"] = torch.zeros(plan.batch, plan.length, dtype=torch.int64)
        elif name.endswith("ForQuestionAnswering"):
            inputs["start_positions"] = inputs["end_positions"] = torch.zeros(plan.batch, dtype=torch.int64)
        elif name.endswith("Classification"):
            one_of_many = config.num_labels > 1 and config.problem_type in (None, "single_label_classification")
            shape, dtype = ((), torch.int64) if one_of_many else ((config.num_labels,), model.dtype)
            inputs["labels"] = torch.zeros(plan.batch, *shape, dtype=dtype)
        elif config.is_encoder_decoder and "decoder_input_ids" in self._arguments:
            inputs["decoder_input_ids"] = self._tokens(plan)
        return inputs

    def _main_input(self, plan: Plan, dtype: torch.dtype) -> Any:
        config = getattr(self._config, "encoder", self._config)
        if self._input == "input_ids":
            return self._tokens(plan)
        if self._input == "pixel_values":
            size = getattr(config, "image_size", 224)
            frames = [config.num_frames] if hasattr(config, "num_frames") else []
            shape = [*frames, getattr(config, "num_channels", 3), *([size, size] if isinstance(size, int) else size)]
        elif self._input == "input_values" and not hasattr(config, "num_mel_bins"):
            shape = [plan.length]
        elif self._input == "input_features" and hasattr(config, "num_mel_bins"):
            shape = [config.num_mel_bins, 2 * config.max_source_positions]
        else:
            raise ValueError(f"{self.description} takes {self._input}; from Python, pass the model and inputs=")
        return torch.empty(plan.batch, *shape, dtype=dtype)

    def _tokens(self, plan: Plan) -> Tensor:
        """Ordinary tokens with no padding. Classifiers look for the one that ends the text."""
        tokens = torch.full((plan.batch, plan.length), getattr(self._text, "vocab_size", 256) // 2)
        if isinstance(end := getattr(self._text, "eos_token_id", None), int):
            tokens[:, -1] = end
        return tokens

    def loss(self, model: Any, inputs: dict[str, Any], plan: Plan) -> Tensor:
        if not plan.loss_chunk:
            output = model(**inputs, return_dict=True)
            self._has_loss = output.get("loss") is not None
            return loss_of(output)
        head = model.get_output_embeddings()
        if head is None or "labels" not in inputs:
            raise ValueError(f"a chunked loss is for language models, and {self.description} has no vocabulary layer")
        if inputs["labels"].numel() > _MAX_CHUNKS * plan.loss_chunk:
            raise ValueError(f"a loss chunk of {plan.loss_chunk} tokens makes more than {_MAX_CHUNKS} chunks")
        with head.register_forward_pre_hook(_stop_at_head):
            try:
                model(**inputs)
            except _ReachedHead as stop:
                chunks = stop.args[0].flatten(0, -2).split(plan.loss_chunk)
            else:
                raise ValueError(f"{self.description} never calls its vocabulary layer, so its loss cannot be chunked")
        chunk_loss = partial(checkpoint, _chunk_loss, head, use_reentrant=False)
        return torch.stack(list(map(chunk_loss, chunks, inputs["labels"].flatten().split(plan.loss_chunk)))).sum()


class PretrainedWithInputs(GivenModule):
    """A transformers model on the user's own inputs, with the options meaning what they do without those."""

    def __init__(self, module: Any, inputs: Any, loss: Callable[[Any], Tensor] | None) -> None:
        super().__init__(module, inputs, loss)
        self._pretrained = Pretrained(module.config, module)

    def plan(self, **options: Any) -> Plan:
        own = self._pretrained.plan()
        length = {"length": own.length} if callable(self._inputs) else {}
        return super().plan(**{"attention": own.attention, "recompute": own.recompute} | length | options)

    def notes(self, plan: Plan) -> list[str]:
        return []

    def build(self, plan: Plan) -> nn.Module:
        return self._pretrained.build(plan)

    def output_layer(self, model: nn.Module) -> nn.Module | None:
        return self._pretrained.output_layer(model)

    def loss(self, model: nn.Module, inputs: Any, plan: Plan) -> Tensor:
        if not plan.loss_chunk:
            return super().loss(model, inputs, plan)
        if self._loss is not None or not isinstance(inputs, dict) or "labels" not in inputs:
            raise ValueError("a chunked loss replaces the model's own: pass inputs as a dict with labels, and no loss")
        return self._pretrained.loss(model, inputs, plan)


class _ReachedHead(Exception):
    """Carries the last hidden states out of a forward pass, before any logits are made."""


def _stop_at_head(head: nn.Module, args: tuple[Tensor]) -> None:
    raise _ReachedHead(args[0])


def _chunk_loss(head: nn.Module, hidden: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(head(hidden).float(), labels, reduction="sum")
