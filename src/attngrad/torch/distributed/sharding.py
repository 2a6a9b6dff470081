"""Laying a sequence out across the ranks, and putting it together again."""

from typing import Any

import torch
from torch import Tensor, distributed

from attngrad.arguments import type_name
from attngrad.torch.distributed.agreement import Agreement
from attngrad.torch.distributed.schedule import chunks
from attngrad.torch.distributed.transport import Group, as_bytes, explaining_silence, place


def shard(x: Tensor, dim: int = -2, group: Group = None) -> Tensor:
    """A copy of this rank's positions of a whole sequence: one early run and one late run. Nothing is sent.

    `shard(torch.arange(length), dim=0)` tells which positions those are.
    """
    _check_axis(x, dim)
    return torch.cat([x.narrow(dim, span.start, span.size) for span in chunks(x.shape[dim], *place(group))], dim)


def unshard(x: Tensor, dim: int = -2, group: Group = None) -> Tensor:
    """The whole sequence on every rank, from each rank's shard. A shard's gradient is the sum of all ranks' for it."""
    with Agreement(group) as agreement:
        _check_axis(x, dim)
        dim %= x.ndim
        agreement.own["x"] = x.shape[dim]
        agreement.shared = {
            "the function": "unshard",
            "the shape": shape_without(x, dim),
            "the dtype": x.dtype,
            "the device": x.device.type,
            "whether a gradient is needed": x.requires_grad and torch.is_grad_enabled(),
        }
    return _Unshard.apply(x, dim, group, agreement.whole_length("x"))


def shape_without(x: Tensor, dim: int) -> str:
    return f"({', '.join('L' if axis == dim % x.ndim else str(size) for axis, size in enumerate(x.shape))})"


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, group: Group, length: int) -> Tensor:
        ctx.dim, ctx.group = dim, group
        own_rank, ranks = place(group)
        whole = x.new_empty((*x.shape[:dim], length, *x.shape[dim + 1 :]))
        for rank in range(ranks):
            for span in chunks(length, rank, ranks):
                target = whole.narrow(dim, span.start, span.size)
                chunk = x.new_empty(target.shape)
                if rank == own_rank:
                    chunk.copy_(x.narrow(dim, span.local_start, span.size))
                if chunk.numel():
                    with explaining_silence():
                        distributed.broadcast(as_bytes(chunk), group=group, group_src=rank)
                target.copy_(chunk)
        return whole

    @staticmethod
    def backward(ctx: Any, dwhole: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        total = dwhole.clone(memory_format=torch.contiguous_format)
        with explaining_silence():
            distributed.all_reduce(total, group=ctx.group)
        return shard(total, ctx.dim, ctx.group), None, None, None


def refuse_second_order() -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError("attngrad.torch.distributed has no second derivatives; leave create_graph False")


def _check_axis(x: Tensor, dim: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type_name(x)}; expected a tensor")
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim is {dim} but x has shape {tuple(x.shape)}; expected the axis of its positions")
