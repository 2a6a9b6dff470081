"""`attention` on shards: the ranks agree on the call, and autograd runs the ring's two passes."""

import zlib
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from attngrad.arguments import Options, flag
from attngrad.explicit import as_returned
from attngrad.problem import Forward, Problem
from attngrad.torch.adapter import attend, checked
from attngrad.torch.distributed.agreement import Agreement
from attngrad.torch.distributed.ring import Ring
from attngrad.torch.distributed.schedule import Schedule
from attngrad.torch.distributed.sharding import refuse_second_order, shape_without
from attngrad.torch.distributed.transport import Group, place, transports
from attngrad.torch.passes import empty_like


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: Group = None,
    *,
    return_lse: bool = False,
    backend: str | None = None,
    **options: Unpack[Options],
) -> Any:
    """This rank's shard of `attngrad.attention` on the whole sequence. Every rank of the group must call it.

    q, k, v, key_mask and segments are shards, as `shard` cuts them; all other options are the same on every rank and
    speak of the whole sequence. The gradient of sinks is this rank's term of the sum, as with any replicated parameter.
    Dense `mask` and `bias` tables, an array for `q_offset` and second derivatives are refused.
    """
    run = torch.compiler.disable(_attention) if torch.compiler.is_dynamo_compiling() else _attention
    return run(q, k, v, group, return_lse, backend, options)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, group: Group, return_lse: bool, backend: str | None, options: Options
) -> Any:
    ranks = place(group)[1]
    with Agreement(group) as agreement:
        _refuse_unsupported(q, k, v, group, backend, options)
        # Whether q_offset must be stated depends on the whole lengths, which are not yet known.
        stated = options.get("q_offset")
        name, problem = checked(q, k, v, backend, options | {"q_offset": 0 if stated is None else stated})
        seed = 0 if problem.seed is None else int(problem.seed)
        agreement.own = {"q": q.shape[-2], "k": k.shape[-2], "seed": seed}
        agreement.shared = _description(problem) | {
            "q_offset": stated,
            "seed": None if options.get("seed") is None else seed,
            "return_lse": flag("return_lse", return_lse),
        }
    if ranks == 1:
        return attend(q, k, v, return_lse, backend, options | {"seed": problem.seed})

    schedule = Schedule(problem.settings, agreement.whole_length("q"), agreement.whole_length("k"), ranks)
    positional = (problem.settings.left, problem.settings.right, problem.alibi)
    if stated is None and schedule.queries != schedule.keys and any(option is not None for option in positional):
        raise ValueError(
            f"causal, window and alibi need q_offset when the whole lengths differ ({schedule.queries} queries, "
            f"{schedule.keys} keys): 0 aligns top-left, {schedule.keys - schedule.queries} bottom-right"
        )
    if problem.seed is not None:  # each rank drew one, which kept their generators in step; all use the first's
        problem = problem._replace(seed=problem.seed.new_tensor(agreement.of_ranks[0]["seed"]))
    if q.is_cuda:  # every rank must join NCCL's first operation, and under a window some have nothing to send
        torch.distributed.all_reduce(q.new_zeros(1), group=group)
    out, lse = _RingAttention.apply(name, schedule, group, *problem[1:])
    return as_returned(Forward(out, None, None, lse if return_lse else None), q.ndim == 2)


def _refuse_unsupported(q: Tensor, k: Tensor, v: Tensor, group: Group, backend: str | None, options: Options) -> None:
    for name, x in ("q", q), ("k", k), ("v", v):
        if type(x) not in (Tensor, torch.nn.Parameter):
            raise TypeError(f"{name} is a {type(x).__name__}; expected a plain tensor that holds this rank's shard")
    for name in "mask", "bias":
        if options.get(name) is not None:
            raise ValueError(
                f"distributed attention does not support {name}, a table of every query and key; "
                "causal, window, key_mask, segments and alibi describe most such tables"
            )
    if isinstance(options.get("q_offset"), (Tensor, np.ndarray)):
        raise ValueError("distributed attention does not support an array for q_offset; pass one integer")
    if backend == "reference":
        raise ValueError("distributed attention does not support backend 'reference', which needs whole rows")
    transport = transports(group).get(q.device.type)
    if transport is None or (transport == "gloo" and not q.is_cpu):
        raise ValueError(f"this group cannot send from q's device, {q.device}; use gloo for CPUs and NCCL for GPUs")


def _description(problem: Problem) -> dict[str, Any]:
    settings, learned = problem.settings, (*problem[1:4], problem.sinks)
    needs_gradient = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in learned)

    def labels(x: Tensor | None) -> str | None:
        return None if x is None else f"{x.dtype} {shape_without(x, -1)}"

    def values(x: Tensor | None) -> str | None:
        return None if x is None else f"values with checksum {zlib.crc32(str(x.tolist()).encode()):08x}"

    return {
        "the function": "attention",
        **{f"the shape of {name}": shape_without(x, -2) for name, x in zip("qkv", problem[1:4], strict=True)},
        "the dtype": problem.q.dtype,
        "the device": problem.q.device.type,
        "scale": settings.scale,
        "causal and window, as (left, right)": (settings.left, settings.right),
        "softcap": settings.softcap,
        "dropout": settings.dropout,
        "key_mask": labels(problem.key_mask),
        "segments": labels(problem.key_ids),
        "alibi": values(problem.alibi),
        "sinks": values(problem.sinks),
        "whether a gradient is needed": needs_gradient,
    }


class _RingAttention(torch.autograd.Function):
    """Its tensors are in Problem's order."""

    @staticmethod
    def forward(ctx: Any, backend: str, schedule: Schedule, group: Group, *tensors: Any) -> tuple[Tensor, Tensor]:
        problem = Problem(schedule.settings, *tensors)
        wide_out, statistics = Ring(backend, problem, schedule, group).forward()
        out = wide_out
        if out.dtype != problem.q.dtype or not problem.q.is_contiguous():
            out = empty_like(problem.q, out.shape[-1]).copy_(out)
        ctx.backend, ctx.schedule, ctx.group = backend, schedule, group
        ctx.save_for_backward(*tensors, out if out.dtype == wide_out.dtype else wide_out, statistics)
        return out, statistics[..., 0] + statistics[..., 1].log()

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        *tensors, out, statistics = ctx.saved_tensors
        problem = Problem(ctx.schedule.settings, *tensors)
        dq, dk, dv = Ring(ctx.backend, problem, ctx.schedule, ctx.group).backward(out, statistics, dout, dlse)
        dsinks = None
        if problem.sinks is not None:  # a sink has no value, so its dA is 0
            largest, total = statistics.unbind(-1)
            weights = torch.where(total == 0, 0, (problem.sinks[..., None] - largest).exp() / total)
            dsinks = (weights * (dlse - (dout * out).sum(-1))).sum(-1).sum_to_size(problem.sinks.shape)
        grads = (dq, dk, dv, None, dsinks)  # autograd rounds each to its input's dtype
        return None, None, None, *grads, *[None] * (len(tensors) - len(grads))
