"""Warnings, each given once."""

import warnings
from typing import Any

import torch

_warned: set[str] = set()
# Kinds of layer, as `config.layer_types` names them, in which tokens meet through the attention function or not at all.
_KEPT_APART = frozenset({"full_attention", "sliding_attention", "chunked_attention", "window_attention", "moe", "mlp"})


@torch.compiler.assume_constant_result  # runs while tracing, where a warning would break the graph
def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, stacklevel=2)


def warn_of_other_layers(config: Any) -> None:
    """To be called on a packed batch."""
    kinds = sorted(set(getattr(config, "layer_types", None) or ()) - _KEPT_APART)
    if getattr(config, "trigram_input", False):
        kinds.append("trigram embeddings")
    if kinds:
        warn_once(
            f"the batch is packed, and {config.model_type} has layers ({', '.join(kinds)}) that mix or select tokens "
            "outside attention, where attngrad cannot keep documents apart. Unless those layers do so themselves, each "
            "document is influenced by the ones before it; to be sure, give each document a row of its own"
        )
