"""The derivative rules. Each calls another Function, so an order that is not built raises and never gives zeros."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngrad.problem import Forward, Problem, Settings
from attngrad.torch import passes

_PROBLEM_ARRAYS = len(Problem._fields) - 1
_BIAS = Problem._fields.index("bias")


class Call(NamedTuple):
    """All of a call but its tensors, which follow it as the arguments of a Function in Problem's order."""

    backend: str
    settings: Settings
    for_backward: bool
    with_lse: bool


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(call: Call, *arrays: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(passes.forward(call.backend, Problem(call.settings, *arrays), call.for_backward, call.with_lse))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        out, wide_out, statistics, _ = output
        ctx.call = inputs[0]
        ctx.set_materialize_grads(False)
        if wide_out is None:
            ctx.mark_non_differentiable(statistics)
        else:
            ctx.mark_non_differentiable(wide_out, statistics)
        ctx.save_for_backward(*inputs[1:], out if wide_out is None else wide_out, statistics)

    @staticmethod
    def backward(ctx: Any, *doutputs: Tensor | None) -> tuple[Tensor | None, ...]:
        upstream = Forward(*doutputs)
        saved = ctx.saved_tensors
        dout = torch.zeros_like(saved[-2]) if upstream.out is None else upstream.out
        grads = AttentionBackward.apply(ctx.call, ctx.needs_input_grad[_BIAS], *saved, dout, upstream.lse)
        return None, *grads, *[None] * (_PROBLEM_ARRAYS - len(grads))


class AttentionBackward(torch.autograd.Function):
    @staticmethod
    def forward(call: Call, with_bias: bool, *arrays: Any) -> tuple[Tensor | None, ...]:
        problem = Problem(call.settings, *arrays[:_PROBLEM_ARRAYS])
        return tuple(passes.backward(call.backend, problem, with_bias, *arrays[_PROBLEM_ARRAYS:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *dgrads: Tensor | None) -> tuple[Tensor | None, ...]:
        raise NotImplementedError("attngrad has no second derivative of attention")
