"""The memory of a training step: what it keeps, its peak, and whether that fits a device."""

from attngrad.memory.capacity import Fit, fit, largest, parse_capacity
from attngrad.memory.formulas import GPTShape
from attngrad.memory.ledger import Entry, Ledger
from attngrad.memory.plan import Plan
from attngrad.memory.remedies import Remedy, remedies
from attngrad.memory.sources import account

__all__ = [
    "Entry",
    "Fit",
    "GPTShape",
    "Ledger",
    "Plan",
    "Remedy",
    "account",
    "fit",
    "largest",
    "parse_capacity",
    "remedies",
]
