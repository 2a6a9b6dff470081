"""Layers with hand-written backward passes, up to a GPT and its trainer. NumPy arrays, no autograd."""

from attngrad.nn.attention import MultiHeadAttention
from attngrad.nn.basic import Activation, CrossEntropy, Dropout, Embedding, LayerNorm, Linear
from attngrad.nn.block import Block, FeedForward
from attngrad.nn.checkpoint import Checkpoint
from attngrad.nn.gpt import GPT, GPTConfig
from attngrad.nn.gpt2 import load_gpt2
from attngrad.nn.layer import Layer
from attngrad.nn.optimizer import AdamW, warmup_cosine
from attngrad.nn.text import Alphabet
from attngrad.nn.trainer import Recipe, Trainer

__all__ = [
    "GPT",
    "Activation",
    "AdamW",
    "Alphabet",
    "Block",
    "Checkpoint",
    "CrossEntropy",
    "Dropout",
    "Embedding",
    "FeedForward",
    "GPTConfig",
    "Layer",
    "LayerNorm",
    "Linear",
    "MultiHeadAttention",
    "Recipe",
    "Trainer",
    "load_gpt2",
    "warmup_cosine",
]
