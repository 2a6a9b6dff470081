"""The memory of a training step: what it keeps, its peak, and whether that fits a device."""

from typing import Any

from attngrad.memory.capacity import Fit, fit, largest, parse_capacity
from attngrad.memory.formulas import GPTShape, ParameterCount
from attngrad.memory.ledger import Entry, Ledger
from attngrad.memory.plan import Plan

__all__ = ["Entry", "Fit", "GPTShape", "Ledger", "Plan", "account", "fit", "largest", "parse_capacity"]


def account(model: Any, **options: Any) -> Ledger:
    """The ledger of one training step. `model` is a parameter count or a `GPTShape`; `options` are `Plan`'s."""
    return (model if isinstance(model, GPTShape) else ParameterCount(model)).ledger(Plan(**options))
