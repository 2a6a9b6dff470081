"""The derivative rules, one Function for each pass of `attngrad.passes`.

A rule only calls other Functions, so an order that is not built raises and never gives zeros. (Plain operations in a
jvp rule would be hidden from an outer jvp.)
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _dispatch_isTensorSubclassLike, _is_tracing
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from attngrad.passes import (
    ALIBI,
    BACKWARD,
    BIAS,
    CONSTANT_SLOPES,
    CURVATURE,
    DIFFERENTIABLE,
    DIRECTION,
    FORWARD,
    NO_FORWARD_OVER_FORWARD,
    NO_THIRD_ORDER,
    POINT,
    TANGENT,
    Arrays,
    Call,
    Pass,
    absent,
)
from attngrad.torch import operators, passes


def is_transformed() -> bool:
    """Whether forward mode or a `torch.func` transform is at work."""
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active()


def need_gradients(tensors: Arrays) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def are_plain(tensors: Arrays) -> bool:
    """Whether the tensors hold their own data, and nothing is watching the operations on them."""
    if is_dynamo_compiling() or _is_tracing():
        return False
    return not any(map(_dispatch_isTensorSubclassLike, [tensor for tensor in tensors if tensor is not None]))


class _PassFunction(torch.autograd.Function):
    """Takes a Call, then a pass's tensors."""

    step: ClassVar[Pass]

    @classmethod
    def run(cls, call: Call, tensors: Arrays) -> Arrays:
        """`apply`, which is slow, only where something may differentiate the results."""
        return (cls.apply if is_transformed() or need_gradients(tensors) else cls.forward)(call, *tensors)

    @classmethod
    def forward(cls, call: Call, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple((passes if are_plain(tensors) else operators).run(cls.step, call, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        _save(ctx, inputs[0], inputs[1:])

    @classmethod
    def vmap(cls, info: Any, axes: tuple[Any, ...], call: Call, *tensors: Tensor | None) -> tuple[Arrays, int]:
        """The mapped axis becomes the first batch axis."""

        def mapped_first(index: int, tensor: Tensor, axis: int | None) -> Tensor:
            if axis is not None:
                return tensor.movedim(axis, 0)
            if index == BIAS and cls.step is FORWARD:  # left to broadcast, it gets one gradient and not one an entry
                return tensor[None]
            return tensor.expand(info.batch_size, *tensor.shape)

        pairs = enumerate(zip(tensors, axes[1:], strict=True))
        return cls.run(call, [x if x is None else mapped_first(index, x, axis) for index, (x, axis) in pairs]), 0


class Attention(_PassFunction):
    step = FORWARD

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        out, wide_out, statistics, _ = output
        if wide_out is None:
            ctx.mark_non_differentiable(statistics)
        else:
            ctx.mark_non_differentiable(wide_out, statistics)
        _save(ctx, inputs[0], (*inputs[1:], out if wide_out is None else wide_out, statistics))

    @staticmethod
    def backward(ctx: Any, *doutputs: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.needs_input_grad[1 + ALIBI]:  # a transform hid this from the adapter's check
            raise ValueError(CONSTANT_SLOPES)
        dout, _, _, dlse = doutputs
        return _gradients(ctx, _backward(_wanting_bias(ctx, BIAS), ctx.saved_tensors, dout, dlse))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if tangents[ALIBI] is not None:
            raise ValueError(CONSTANT_SLOPES)
        tout, tlse = Tangent.run(ctx.call, (*_as_point(ctx.saved_tensors), *tangents[:DIFFERENTIABLE]))
        return tout, None, None, tlse if ctx.call.with_lse else None


class Backward(_PassFunction):
    step = BACKWARD

    @staticmethod
    def backward(ctx: Any, *direction: Tensor | None) -> tuple[Tensor | None, ...]:
        if absent(direction):
            return _gradients(ctx)
        *tgrads, tout, tlse = _curvature(_wanting_bias(ctx, BIAS), ctx.saved_tensors, (*direction, None, None))
        return _gradients(ctx, tgrads, (tout, tlse))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        direction = tangents[:DIFFERENTIABLE] + tangents[POINT:]
        return tuple(_curvature(ctx.call, ctx.saved_tensors, direction)[:DIFFERENTIABLE])


class Tangent(_PassFunction):
    step = TANGENT

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if absent(upstream):
            return _gradients(ctx)
        saved, needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        point, direction = saved[:POINT], saved[POINT:]
        dout, dlse = _upstream(point, *upstream)
        of_inputs = of_direction = ()  # type: Arrays
        if any(needs[:DIFFERENTIABLE]):
            of_inputs = _curvature(_wanting_bias(ctx, BIAS), (*point, dout, dlse), (*direction, None, None))
        if any(needs[POINT:]):
            of_direction = _backward(_wanting_bias(ctx, POINT + BIAS), point, dout, dlse)
        return _gradients(ctx, of_inputs[:DIFFERENTIABLE], of_direction)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if not absent(tangents[:DIFFERENTIABLE]):
            raise NotImplementedError(NO_FORWARD_OVER_FORWARD)
        return tuple(Tangent.run(ctx.call, ctx.saved_tensors[:POINT] + tangents[POINT:]))


class Curvature(_PassFunction):
    """Differentiable in its direction only, in which it is linear. Its last input is a ThirdOrder of the others."""

    step = CURVATURE

    @classmethod
    def forward(cls, call: Call, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        return super().forward(call, *tensors[:-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        _save(ctx, inputs[0], inputs[1 : 1 + DIRECTION])

    @staticmethod
    def backward(ctx: Any, *direction: Tensor | None) -> tuple[Tensor | None, ...]:
        results = _curvature(_wanting_bias(ctx, DIRECTION + BIAS), ctx.saved_tensors, direction)
        return _gradients(ctx, (), (None, None, *results))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(_curvature(ctx.call, ctx.saved_tensors, tangents[DIRECTION:-1]))


class ThirdOrder(torch.autograd.Function):
    """Raises when a derivative must pass through it.

    A rule cannot tell which of its gradients are wanted, but autograd visits only the nodes that lead to one. So
    `torch.autograd.functional.hvp`, which differentiates a curvature in its direction alone, never comes here.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(*tensors: Tensor) -> Tensor:
        return torch.empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise NotImplementedError(NO_THIRD_ORDER)

    @staticmethod
    def jvp(ctx: Any, *_: Tensor) -> None:
        raise NotImplementedError(NO_THIRD_ORDER)


def _save(ctx: Any, call: Call, tensors: Arrays) -> None:
    ctx.call = call
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def _as_point(saved: Any) -> Arrays:
    """Attention's saved tensors as inputs of another pass, whose rules already count how out moves with q, k and v."""
    return *saved[:-2], saved[-2].detach(), saved[-1]


def _upstream(point: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return torch.zeros_like(point[POINT - 2], dtype=point[0].dtype) if dout is None else dout, dlse


def _backward(call: Call, point: Arrays, dout: Tensor | None, dlse: Tensor | None) -> Arrays:
    if dout is None and dlse is None:
        return ()
    return Backward.run(call, (*_as_point(point), *_upstream(point, dout, dlse)))


def _curvature(call: Call, backward_inputs: Any, direction: Arrays) -> Arrays:
    fixed = [x for x in backward_inputs[:DIFFERENTIABLE] + backward_inputs[POINT:] if x is not None]
    guard = ThirdOrder.apply(*fixed) if is_transformed() or need_gradients(fixed) else None
    return Curvature.run(call, (*backward_inputs, *direction, guard))


def _wanting_bias(ctx: Any, index: int) -> Call:
    """The call, with a bias gradient if the tensor at this index needs one."""
    call, wanted = ctx.call, ctx.needs_input_grad[1 + index]
    return call if call.with_bias == wanted else call._replace(with_bias=wanted)


def _gradients(ctx: Any, of_problem: Arrays = (), after_point: Arrays = ()) -> tuple[Tensor | None, ...]:
    """One entry for each input of a Function, from those for the problem's arrays and those after the saved ones."""
    needs = ctx.needs_input_grad
    grads: list[Tensor | None] = [None] * len(needs)
    grads[1 : 1 + len(of_problem)] = of_problem
    for index, grad in enumerate(after_point, 1 + POINT):
        if needs[index]:
            grads[index] = grad
    return tuple(grads)
