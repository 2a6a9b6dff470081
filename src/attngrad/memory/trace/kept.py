"""Naming what a forward pass left alive: which module keeps each tensor, and for which backward rule."""

import bisect
import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from attngrad.memory.ledger import Entry
from attngrad.memory.trace.phantom import Phantom
from attngrad.memory.trace.recorder import Recorder
from attngrad.memory.trace.shapes import Layout

_LAYER = re.compile(r"(.*?\.)??\d+(?=\.|$)")
_RECOMPUTATION = "the forward pass, run again"  # it holds its arguments outside the graph
_KINDS_BY_RULE = {"Dropout": "dropout", "Norm": "norm", "Loss": "loss", "LogSoftmax": "loss", "Attention": "attention"}
_KINDS_BY_MODULE = {
    kind: re.compile(pattern, re.IGNORECASE)
    for kind, pattern in {
        "dropout": "dropout",
        "norm": "norm",
        "attention": "attention|attn|mixer",
        "feed-forward": r"mlp|feed_?forward|ffn|expert|moe|intermediate|densereludense|\b(fc|linear)\d|\d\.output\b",
        "embedding": "embed",
        "loss": "head|classifier|cls|score",
        "convolution": "convolution",
        "activation": "activation|[rg]elu|silu",
    }.items()
}


class Whereabouts:
    """Which module was running when each autograd node was made. Nodes are numbered in that order."""

    def __init__(self, model: nn.Module) -> None:
        self._starts, self._places, self._stack = [0], [("", "")], [("", "")]
        for path, module in model.named_modules():
            if path:
                module.register_forward_pre_hook(partial(self._enter, (path, type(module).__name__)), prepend=True)
                module.register_forward_hook(self._leave, always_call=True)

    def place(self, node_number: int) -> tuple[str, str]:
        """The module's path and the name of its class."""
        return self._places[bisect.bisect_right(self._starts, node_number) - 1]

    def _enter(self, place: tuple[str, str], *_: Any) -> None:
        self._stack.append(place)
        self._mark()

    def _leave(self, *_: Any) -> None:
        self._stack.pop()
        self._mark()

    def _mark(self) -> None:
        self._starts.append(torch._C._autograd._get_sequence_nr())
        self._places.append(self._stack[-1])


def kept_entries(loss: Any, recorder: Recorder, whereabouts: Whereabouts) -> dict[int, Entry]:
    """An entry for each block that is alive, but for the loss."""
    timeline, entries = recorder.timeline, {}

    def add(block: int, node_number: int, layout: Layout, rule: str, name: str) -> None:
        path, module = whereabouts.place(node_number)
        dtype = str(layout.dtype).removeprefix("torch.")
        kind, is_square = _kind(rule, module, path), len(layout.shape) > 2 and layout.shape[-1] == layout.shape[-2]
        if is_square and _KINDS_BY_MODULE["attention"].search(f"{rule} {module} {path}"):
            kind = "attention weights"
        name = f"{path or 'model'}: {name}"
        entries[block] = Entry(layer_of(path), name, kind, layout.shape, dtype, timeline.changes[block], rule)

    for node in sorted(_nodes(loss), key=lambda node: node._sequence_nr()):
        for name, tensor in _saved_by(node):
            if tensor.block.timeline is timeline and tensor.block.index not in entries:
                add(tensor.block.index, node._sequence_nr(), tensor.sketch, node.name(), name)
    for block in (timeline.alive() & recorder.origins.keys()) - entries.keys() - {loss.block.index}:
        add(block, *recorder.origins[block], _RECOMPUTATION, "output")
    return {block: entry for block, entry in entries.items() if entry.nbytes}


@cache
def layer_of(path: str) -> str:
    """`model.layers.3` for anything inside that layer."""
    match = _LAYER.match(path)
    return match[0] if match else path or "loss"


@cache
def _kind(rule: str, module: str, path: str) -> str:
    if rule == _RECOMPUTATION:
        return "layer inputs"
    for word, kind in _KINDS_BY_RULE.items():
        if word in rule:
            return kind
    for text in module, path, rule:
        for kind, pattern in _KINDS_BY_MODULE.items():
            if pattern.search(text):
                return kind
    return "other" if path else "loss"


def _nodes(loss: Tensor) -> set[Any]:
    found, waiting = {loss.grad_fn}, [loss.grad_fn]
    while waiting:
        for node, _ in waiting.pop().next_functions:  # type: ignore[union-attr]
            if node is not None and node not in found:
                found.add(node)
                waiting.append(node)
    return found


def _saved_by(node: Any) -> Iterator[tuple[str, Phantom]]:
    for attribute in _saved_attributes(node.__class__):
        saved = getattr(node, attribute)
        for one in saved if isinstance(saved, tuple) else (saved,):
            if one is not None and isinstance(one.data, Phantom):
                yield attribute.removeprefix("_raw_saved_"), one.data


@cache
def _saved_attributes(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]
