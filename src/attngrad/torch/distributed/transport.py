"""The process group, and sending tensors between its ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor, distributed

Group: TypeAlias = "distributed.ProcessGroup | None"


def place(group: Group) -> tuple[int, int]:
    """This process's rank in the group, and the number of ranks."""
    rank = distributed.get_rank(group)
    if rank < 0:
        raise ValueError(f"rank {distributed.get_rank()} is not a member of this group")
    return rank, distributed.get_world_size(group)


def transports(group: Group) -> dict[str, str]:
    """The group's library for each type of device, such as {"cpu": "gloo", "cuda": "nccl"}."""
    return dict(pair.split(":") for pair in distributed.get_backend_config(group).split(","))


def as_bytes(dense: Tensor) -> Tensor:
    """Every transport carries bytes, whatever dtypes it lacks."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


@contextmanager
def explaining_silence() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        error.add_note("attngrad: another rank has died, or did not make this call within the group's time-out")
        raise


class Exchange:
    """Sends and receives that start together. Between two ranks they pair up in the order in which they were added."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.operations: list[distributed.P2POp] = []
        self.requests: list[Any] = []

    def send(self, tensor: Tensor | None, peer: int) -> None:
        if tensor is not None:
            self._add(distributed.isend, tensor.contiguous(), peer)

    def receive(self, tensor: Tensor | None, peer: int) -> None:
        if tensor is not None:
            self._add(distributed.irecv, tensor, peer)

    def start(self) -> None:
        with explaining_silence():
            self.requests = distributed.batch_isend_irecv(self.operations) if self.operations else []

    def finish(self) -> None:
        with explaining_silence():
            for request in self.requests:
                request.wait()
        self.operations, self.requests = [], []

    def _add(self, operation: Any, tensor: Tensor, peer: int) -> None:
        if tensor.numel():
            self.operations.append(distributed.P2POp(operation, as_bytes(tensor), group=self.group, group_peer=peer))
