"""What a traced forward and backward pass did, and the peak that follows from it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attngrad.memory.ledger import Entry, with_state
from attngrad.memory.state import State

TEMPORARY, GRADIENT = "temporaries", "gradients"


class Record(NamedTuple):
    entries: tuple[Entry, ...]
    changes: NDArray[np.float64]  # in the bytes that are alive, in order
    kinds: NDArray[np.str_]  # of each change
    flops: NDArray[np.float64]  # spent on each change: (for the step, on recomputation)
    forward_changes: int
    buffers: int
    guessed_values: bool

    @property
    def extra_arithmetic(self) -> float:
        needed, again = self.flops.sum(axis=0)
        return float(again / max(needed, 1))

    def taken(self, positions: NDArray[np.int64]) -> "Record":
        return self._replace(changes=self.changes[positions], kinds=self.kinds[positions], flops=self.flops[positions])

    def alive(self, end: int) -> dict[str, int]:
        """Bytes by kind, after so many changes."""
        changes, kinds = self.changes[:end], self.kinds[:end]
        return {kind: int(changes[kinds == kind].sum()) for kind in dict.fromkeys(kinds.tolist())}

    def peak(self, state: State, holds_gradients: bool, update_bytes: int) -> tuple[str, dict[str, int]]:
        """The phase of the step in which it falls, and what is alive then."""
        changes = self.changes * (self.kinds != GRADIENT) if holds_gradients else self.changes
        end = int(np.argmax(np.cumsum(changes))) + 1
        alive, buffers = self.alive(end), {"buffers": self.buffers}
        finished, temporaries = alive.pop(GRADIENT, 0), {TEMPORARY: alive.pop(TEMPORARY, 0)}
        passes = with_state(state, buffers | alive | temporaries, None if holds_gradients else finished)
        update = with_state(state, buffers | {TEMPORARY: update_bytes})
        if sum(update.values()) > sum(passes.values()):
            return "optimizer step", update
        return "forward pass" if end <= self.forward_changes else "backward pass", passes
