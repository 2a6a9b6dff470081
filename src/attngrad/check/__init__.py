"""Checks a backward pass, and says what is wrong with it."""

from attngrad.check.differences import numeric_gradient
from attngrad.check.gradients import check_gradients
from attngrad.check.mistakes import MISTAKES, Mistake, right_gradients
from attngrad.check.report import Diagnosis, Failure, Finding, HardCase, Report
from attngrad.check.results import check_layer

__all__ = [
    "MISTAKES",
    "Diagnosis",
    "Failure",
    "Finding",
    "HardCase",
    "Mistake",
    "Report",
    "check_gradients",
    "check_layer",
    "numeric_gradient",
    "right_gradients",
]
