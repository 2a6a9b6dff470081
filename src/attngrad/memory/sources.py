"""From whatever names a model to its ledger."""

import numbers
import os
import sys
from typing import Any

from attngrad.arguments import type_name
from attngrad.memory.configs import load_config, make_config
from attngrad.memory.formulas import GPTShape, ParameterCount
from attngrad.memory.ledger import Ledger
from attngrad.memory.plan import Plan

_GPT_CONFIG_SIZES = "layers", "heads", "width", "vocab", "kv_heads", "hidden", "bias", "tied"


def account(model: Any, *, inputs: Any = None, loss: Any = None, **options: Any) -> Ledger:
    """The ledger of one training step, under the options of `Plan`.

    A parameter count, a `GPTShape` or an `attngrad.nn.GPTConfig` is worked out from formulas.

    These are traced: a transformers config (an object, a dict, a file, a folder or a hub name), a transformers model,
    and any `nn.Module` with `inputs`. Those are a tensor, a tuple or a dict, or a function from a batch and a length
    to one. `loss` is a function that turns the module's output into a number.
    """
    if _is_instance(model, "torch.nn", "Module") and inputs is not None:
        module = _with_inputs(model, inputs, loss)
        return module.ledger(module.plan(**options))
    if inputs is not None or loss is not None:
        given = "loss but no inputs" if inputs is None else f"a {type_name(model)}"
        raise TypeError(f"inputs and loss go together with an nn.Module; got {given}")
    if isinstance(model, GPTShape):
        options.setdefault("length", min(Plan.length, model.positions or Plan.length))
        return model.ledger(Plan(**options))
    if _is_instance(model, "attngrad.nn", "GPTConfig"):
        sizes = {name: getattr(model, name) for name in _GPT_CONFIG_SIZES}
        own = {"length": model.length, "attention": model.attention, "recompute": model.recompute}
        return GPTShape(**sizes, positions=model.length, dropout=model.dropout > 0).ledger(Plan(**own | options))
    if isinstance(model, numbers.Number):
        return ParameterCount(model).ledger(Plan(**options))  # type: ignore[arg-type]
    config, given = _config_of(model)
    from attngrad.memory.trace.pretrained import Pretrained

    pretrained = Pretrained(config, given)
    return pretrained.ledger(pretrained.plan(**options))


def _with_inputs(model: Any, inputs: Any, loss: Any) -> Any:
    base = model.get_base_model() if _is_instance(model, "peft", "PeftModel") else model
    # A user's own subclass need not heed transformers' switches, so it is taken as a plain module.
    if _is_instance(base, "transformers", "PreTrainedModel") and type(base).__module__.startswith("transformers."):
        from attngrad.memory.trace.pretrained import PretrainedWithInputs

        return PretrainedWithInputs(model, inputs, loss)
    from attngrad.memory.trace.modules import GivenModule

    return GivenModule(model, inputs, loss)


def _config_of(model: Any) -> tuple[Any, Any]:
    """A transformers config, and the model itself if one was given."""
    if isinstance(model, (str, os.PathLike)):
        return load_config(model), None
    if isinstance(model, dict):
        return make_config(model), None
    if _is_instance(model, "transformers", "PreTrainedConfig"):
        return model, None
    if _is_instance(model, "transformers", "PreTrainedModel") or _is_instance(model, "peft", "PeftModel"):
        return model.config, model
    if _is_instance(model, "torch.nn", "Module"):
        raise TypeError(f"tracing a {type(model).__name__} needs example inputs: pass inputs=")
    raise TypeError(f"model is a {type_name(model)}; expected a parameter count, a GPTShape, a config or an nn.Module")


def _is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing a framework that the caller has not."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
