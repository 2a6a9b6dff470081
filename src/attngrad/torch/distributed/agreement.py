"""Makes the ranks check a call together, so that a fault on one is an error on all and never a hang."""

import json
from typing import Any

import torch
from torch import distributed

from attngrad.torch.distributed.schedule import shard_lengths
from attngrad.torch.distributed.transport import Group, explaining_silence, place, transports

_MESSAGE_BYTES = 2048


class Agreement:
    """Inside `with`, a rank checks its arguments and fills `shared` and `own`. On leaving, the ranks compare notes."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.shared: dict[str, Any] = {}  # what must be the same on every rank
        self.own: dict[str, int] = {}  # what may differ
        self.of_ranks: list[dict[str, int]] = []  # each rank's `own`

    def __enter__(self) -> "Agreement":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            if isinstance(error, (TypeError, ValueError)):
                self._gather({"error": ascii(str(error))[1:-1][: _MESSAGE_BYTES // 3]})
            return
        notes = self._gather({"shared": {name: str(value) for name, value in self.shared.items()}, "own": self.own})
        for rank, note in enumerate(notes):
            if "error" in note:
                raise ValueError(f"rank {rank} refused its arguments: {note['error']}")
        for name, first in notes[0]["shared"].items():
            for rank, note in enumerate(notes):
                if (other := note["shared"].get(name)) != first:
                    raise ValueError(f"the ranks disagree on {name}: rank 0 has {first} but rank {rank} has {other}")
        self.of_ranks = [note["own"] for note in notes]

    def whole_length(self, name: str) -> int:
        """The sum of the lengths in `own[name]`, if they are those that `shard` gives."""
        lengths = [own[name] for own in self.of_ranks]
        expected = shard_lengths(sum(lengths), len(lengths))
        if lengths != expected:
            raise ValueError(
                f"the ranks hold {lengths} positions of {name}, but a sequence of {sum(lengths)} is laid out as "
                f"{expected}; cut it with attngrad.torch.distributed.shard"
            )
        return sum(lengths)

    def _gather(self, note: dict[str, Any]) -> list[dict[str, Any]]:
        """As JSON of a fixed size, which takes one collective and no pickle."""
        device = "cpu" if "cpu" in transports(self.group) else "cuda"
        message = torch.frombuffer(bytearray(json.dumps(note).encode().ljust(_MESSAGE_BYTES)), dtype=torch.uint8)
        messages = torch.empty((place(self.group)[1], _MESSAGE_BYTES), dtype=torch.uint8, device=device)
        with explaining_silence():
            distributed.all_gather(list(messages), message.to(device), self.group)
        return [json.loads(row.tobytes()) for row in messages.cpu().numpy()]
