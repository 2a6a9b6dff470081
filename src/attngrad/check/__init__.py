"""Checks a backward pass, and says what is wrong with it."""

from attngrad.check.attention import check_attention
from attngrad.check.differences import numeric_gradient
from attngrad.check.dumps import check_results
from attngrad.check.gradients import check_gradients
from attngrad.check.layer import check_layer
from attngrad.check.mistakes import MISTAKES, Mistake, right_gradients
from attngrad.check.report import Diagnosis, Failure, Finding, HardCase, Report

__all__ = [
    "MISTAKES",
    "Diagnosis",
    "Failure",
    "Finding",
    "HardCase",
    "Mistake",
    "Report",
    "check_attention",
    "check_gradients",
    "check_layer",
    "check_results",
    "numeric_gradient",
    "right_gradients",
]
