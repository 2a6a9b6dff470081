"""Attention and its backward pass in plain NumPy: written to be read, and the oracle for everything else.

Read it in this order: softmax.py, attention.py, multihead.py, tiled.py.
"""

from attngrad.reference.attention import BackwardSteps, ForwardSteps, attention_backward, attention_forward
from attngrad.reference.multihead import (
    MultiHeadBackwardSteps,
    MultiHeadForwardSteps,
    merge_heads,
    multi_head_backward,
    multi_head_forward,
    split_heads,
)
from attngrad.reference.softmax import softmax, softmax_backward, softmax_jacobian
from attngrad.reference.tiled import tiled_backward, tiled_forward

__all__ = [
    "BackwardSteps",
    "ForwardSteps",
    "MultiHeadBackwardSteps",
    "MultiHeadForwardSteps",
    "attention_backward",
    "attention_forward",
    "merge_heads",
    "multi_head_backward",
    "multi_head_forward",
    "softmax",
    "softmax_backward",
    "softmax_jacobian",
    "split_heads",
    "tiled_backward",
    "tiled_forward",
]
