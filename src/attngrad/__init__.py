"""Exact, linear-memory attention with a fast backward pass. Importing this loads no framework and compiles nothing."""

import importlib
from typing import TYPE_CHECKING, Any

from attngrad.api import attention
from attngrad.explicit import Saved, attention_backward, attention_forward, attention_jvp
from attngrad.problem import Gradients

if TYPE_CHECKING:
    from attngrad import reference

__all__ = ["Gradients", "Saved", "attention", "attention_backward", "attention_forward", "attention_jvp", "reference"]

_SUBMODULES = {"check", "jax", "memory", "nn", "reference", "torch", "transformers"}
_CHECKERS = {"check_attention", "check_gradients", "numeric_gradient"}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"attngrad.{name}")
    if name in _CHECKERS:
        return getattr(importlib.import_module("attngrad.check"), name)
    raise AttributeError(f"module 'attngrad' has no attribute {name!r}")
