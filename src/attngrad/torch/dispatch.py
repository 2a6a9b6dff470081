"""Gives a call only the layers that it needs: together they cost more than a small kernel."""

from typing import Any

import torch
from torch import Tensor

from attngrad.passes import BACKWARD, BIAS, DIFFERENTIABLE, FORWARD, PROBLEM_ARRAYS, Arrays, Call
from attngrad.problem import Problem
from attngrad.torch import function, passes
from attngrad.torch.function import are_plain, is_transformed, need_gradients

_CONSTANTS = (None,) * (len(PROBLEM_ARRAYS) - DIFFERENTIABLE)


def attention(backend: str, with_lse: bool, problem: Problem, forward_mode: bool = False) -> Arrays:
    """(out, lse), with their derivatives. `forward_mode` says that the tensors may be dual ones."""
    tensors = problem[1:]
    transformed = forward_mode or is_transformed()
    for_backward = transformed or need_gradients(tensors)
    call = Call(backend, problem.settings, for_backward, with_lse)
    if transformed or not are_plain(tensors):
        out, _, _, lse = (function.Attention.apply if for_backward else function.Attention.forward)(call, *tensors)
    elif for_backward:
        out, lse = _apply_eagerly(call, *tensors)
    else:
        out, _, _, lse = passes.run(FORWARD, call, tensors)
    return out, lse


class Attention(torch.autograd.Function):
    """`function.Attention`, cut down to ordinary training. It hands any other backward pass to that one's rule."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        out, wide_out, statistics, lse = passes.run(FORWARD, call, tensors)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, out if wide_out is None else wide_out, statistics)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        dout, dlse = upstream
        if dout is None or torch.is_grad_enabled() or is_transformed() or not are_plain(upstream):
            return function.Attention.backward(ctx, dout, None, None, dlse)
        call = ctx.call._replace(with_bias=True) if ctx.needs_input_grad[1 + BIAS] else ctx.call
        return None, *passes.run(BACKWARD, call, ctx.saved_tensors + upstream), *_CONSTANTS


# The C++ half of `apply`. Its Python half deals with the tensors of transforms, which are not plain.
_apply_eagerly = super(torch.autograd.Function, Attention).apply
