"""Ledgers from a model's own code, run on tensors that hold no data."""

from attngrad.extras import require

require("torch", "Tracing a model")
