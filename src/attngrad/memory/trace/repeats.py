"""Running only a few of a deep model's like layers, and copying their part of the record for the rest.

Of each set of layers with the same structure, settings and arguments, the first two run, and the second is the pattern:
the first also frees what all of them share. The last layer of a list always runs.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from attngrad.memory.ledger import totals
from attngrad.memory.trace.phantom import Phantom, Timeline
from attngrad.memory.trace.record import GRADIENT, Record

# A layer's number picks its slot in a cache, and `forward` is set by LoRA and recomputation on like layers alike.
_IGNORED = frozenset(vars(nn.Module())) - {"training"} | {"layer_idx", "layer_id", "layer_number", "forward"}


@dataclass
class _Call:
    """One layer's turn. Positions are on the timeline."""

    path: str
    pattern: "_Call | None"  # the layer that stands for it, if it did not run
    start: int
    end: int = 0
    backward_end: int | None = None  # when its input's gradient is complete
    following: "_Call | None" = None  # the next layer, if that takes this one's output as it is
    output: Any = field(default=None, repr=False)  # for each of its results, the argument that stands for it
    output_block: int = -1


class _Piece(NamedTuple):
    """A stretch of the record to copy."""

    place: int
    order: int  # among those that go to the same place
    source: range


class Repeats:
    def __init__(self, model: nn.Module, timeline: Timeline) -> None:
        self._timeline, self._calls = timeline, list[_Call]()
        self._seen: dict[Any, list[_Call]] = {}
        self._layers: dict[nn.Module, tuple[str, Any]] = {}
        uses = Counter(id(tensor) for _, tensor in model.named_parameters(remove_duplicate=False))
        for path, layers in _lists(model, ""):
            for name, layer in layers.named_children():
                is_own = all(uses[id(tensor)] == 1 for tensor in layer.parameters())
                structure = (path, _structure(layer)) if is_own and layer is not layers[-1] else object()
                self._layers[layer] = f"{path}{name}", structure
                layer.__class__ = _intercepted(layer.__class__)
                layer.__dict__["_repeats"] = self

    def call(self, layer: nn.Module, run: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x = args[0] if args else None
        if layer not in self._layers or not (isinstance(x, Phantom) and x.requires_grad):
            return run(*args, **kwargs)
        path, structure = self._layers.pop(layer)  # a second call, as in recomputation, always runs
        arguments = dict[Any, Any]([*enumerate(args), *kwargs.items()])
        others = tuple((name, _setting(value)) for name, value in arguments.items() if value is not x)
        like = self._seen.setdefault((structure, x.sketch, others), [])
        call = _Call(path, None, len(self._timeline.changes))
        if self._calls and self._calls[-1].output_block == x.block.index:
            self._calls[-1].following = call
        self._calls.append(call)
        x.register_hook(lambda _: setattr(call, "backward_end", len(self._timeline.changes)))
        if len(like) == 2 and like[1].following is not None and like[1].output is not None:
            call.pattern, call.output_block = like[1], x.block.index
            return tuple(map(arguments.get, like[1].output)) if isinstance(like[1].output, list) else x
        result = run(*args, **kwargs)
        call.end = len(self._timeline.changes)
        if len(like) < 2:
            like.append(call)
        first, *rest = result if type(result) is tuple and result else [result]
        names = {id(value): name for name, value in arguments.items()} | {id(None): None}
        if isinstance(first, Phantom) and first.sketch == x.sketch and all(id(value) in names for value in rest):
            call.output = [0, *(names[id(value)] for value in rest)] if type(result) is tuple else 0
            call.output_block = first.block.index
        return result

    def completed(self, record: Record) -> Record | None:
        """The record with the skipped layers put back, or None if their patterns do not add up."""
        pieces: list[_Piece] = []
        entries, forward_changes = list(record.entries), record.forward_changes
        for order, call in enumerate(self._calls):
            if (pattern := call.pattern) is None:
                continue
            after = pattern.following
            if after is None or after.backward_end is None or pattern.backward_end is None or call.backward_end is None:
                return None
            if self._leaks(call) or self._leaks(pattern):
                return None
            pieces.append(_Piece(call.start, order, range(pattern.start, after.start)))
            pieces.append(_Piece(call.backward_end, -order, range(after.backward_end, pattern.backward_end)))
            forward_changes += after.start - pattern.start
            entries += [
                entry._replace(layer=call.path, name=call.path + entry.name.removeprefix(pattern.path))
                for entry in record.entries
                if entry.layer == pattern.path
            ]
        if not pieces:
            return record
        pieces.sort(key=lambda piece: (piece.place, piece.order))
        places = np.repeat([piece.place for piece in pieces], [len(piece.source) for piece in pieces])
        copied = np.concatenate([np.arange(piece.source.start, piece.source.stop) for piece in pieces])
        whole = record.taken(np.insert(np.arange(len(record.changes)), places, copied))
        layers = list(dict.fromkeys(entry.layer for entry in record.entries))
        whole = whole._replace(entries=_in_order(entries, layers, self._calls), forward_changes=forward_changes)
        kept, left = whole.alive(forward_changes), record.taken(copied).alive(len(copied))
        agrees = all(kept[kind] == nbytes for kind, nbytes in totals(entries, "kind").items())
        return whole if agrees and not any(nbytes for kind, nbytes in left.items() if kind != GRADIENT) else None

    def _leaks(self, call: _Call) -> bool:
        """Whether anything but the next layer uses what this one made, as a router's loss or a skip connection does."""
        reads, reader = self._timeline.last_reads, call.following
        while reader is not None and reader.pattern is not None:
            reader = reader.following
        own = (block for block in range(call.start, call.end) if block != call.output_block)
        is_read_later = reader is None or reads.get(call.output_block, 0) > reader.end
        return is_read_later or any(reads.get(block, 0) > call.end for block in own)


def _in_order(entries: list[Any], layers: list[str], calls: list[_Call]) -> tuple[Any, ...]:
    """Each skipped layer's entries go after those of the layer before it."""
    ranks = {layer: (index, 0) for index, layer in enumerate(layers)}
    last = (0, 0)
    for call in calls:
        last = ranks.setdefault(call.path, (last[0], last[1] + 1))
    return tuple(sorted(entries, key=lambda entry: ranks[entry.layer]))


def _lists(module: nn.Module, path: str) -> Iterator[tuple[str, Any]]:
    """The outermost lists of modules."""
    if isinstance(module, (nn.ModuleList, nn.Sequential)):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _lists(child, f"{path}{name}.")


def _structure(layer: nn.Module) -> tuple[Any, ...]:
    return tuple(
        (
            type(module),
            len(module._forward_hooks),
            *((name, _setting(value)) for name, value in vars(module).items() if name not in _IGNORED),
            *(
                (x.shape, x.dtype, x.requires_grad)
                for x in (module._parameters | module._buffers).values()
                if x is not None
            ),
        )
        for module in layer.modules()
    )


def _setting(value: Any) -> Any:
    """Plain values are alike if they are equal, and anything else only if it is the same object."""
    if isinstance(value, dict) and value:  # an empty one may be there for layers to fill
        return _setting(list(value.items()))
    if isinstance(value, (tuple, list)):
        return tuple(map(_setting, value))
    if isinstance(value, nn.Module) and not value._modules:  # one that is held but not registered
        return _structure(value)
    if isinstance(value, Phantom) and value.block.timeline is not None:
        return Tensor, value.block.index, value.sketch
    return value if isinstance(value, (int, float, str)) else (id(value),)


@cache
def _intercepted(layer_class: Any) -> type:
    """Hooks would not do: transformers starts a checkpoint in `__call__`, before any hook runs."""

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return layer._repeats.call(layer, layer_class.__call__.__get__(layer), args, kwargs)

    return type(layer_class.__name__, (layer_class,), {"__call__": call, "__module__": layer_class.__module__})
