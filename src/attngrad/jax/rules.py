"""The JVP and transpose rules of the primitives. JAX builds every supported derivative from these.

The saved output and statistics are functions of the other inputs, which each rule counts, so their tangents go unused.
"""

from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from attngrad.jax.primitives import PRIMITIVES, SECOND_TANGENT, Plan, bind, outputs_present, restore
from attngrad.passes import (
    ALIBI,
    BACKWARD,
    BIAS,
    CONSTANT_SLOPES,
    CURVATURE,
    DIFFERENTIABLE,
    DIRECTION,
    FORWARD,
    NO_THIRD_ORDER,
    POINT,
    TANGENT,
    Arrays,
    Pass,
    absent,
)
from attngrad.problem import Array, Problem

Rule = Callable[..., Any]


def attention(plan: Plan, problem: Problem) -> Arrays:
    """The forward pass's results, with their derivatives."""
    return bind(FORWARD, plan, problem[1:])


def _jvp_of(step: Pass) -> Callable[[Rule], Rule]:
    """Registers a rule (plan, inputs, tangents) -> (outputs, their tangents), in which None is absent or zero."""

    def register(rule: Rule) -> Rule:
        def on_operands(operands: Any, tangents: Any, *, plan: Plan, present: tuple[bool, ...]) -> Any:
            inputs = restore(operands, present)
            outputs, moved = rule(plan, inputs, restore(_without_zeros(tangents), present))
            wanted = outputs_present(step, plan, inputs)  # a rule may make more, for its own use
            outputs = list(compress(outputs, wanted))
            return outputs, list(map(_tangent_or_zero, outputs, compress(moved, wanted)))

        ad.primitive_jvps[PRIMITIVES[step.name]] = on_operands
        return rule

    return register


def _transpose_of(step: Pass) -> Callable[[Rule], Rule]:
    """Registers a rule (plan, inputs, cotangents) -> the cotangents of the last inputs, in which it is linear."""

    def register(rule: Rule) -> Rule:
        def on_operands(cotangents: Any, *operands: Any, plan: Plan, present: tuple[bool, ...]) -> Any:
            inputs = restore(operands, present)
            cotangents = restore(_without_zeros(cotangents), outputs_present(step, plan, inputs))
            results = [] if absent(cotangents) else rule(plan, inputs, cotangents)
            pairs = zip(inputs, [None] * (len(inputs) - len(results)) + results, strict=True)
            return [_as_cotangent(x, result) for x, result in pairs if x is not None]

        ad.primitive_transposes[PRIMITIVES[step.name]] = on_operands
        return rule

    return register


@_jvp_of(FORWARD)
def _forward_jvp(plan: Plan, inputs: list[Any], tangents: list[Any]) -> Any:
    if tangents[ALIBI] is not None:
        raise ValueError(CONSTANT_SLOPES)
    plan = plan._replace(call=plan.call._replace(for_backward=True))
    out, wide_out, statistics, _ = outputs = bind(FORWARD, plan, inputs)
    point = [*inputs, out if wide_out is None else wide_out, statistics]
    tout, tlse = bind(TANGENT, plan, point + tangents[:DIFFERENTIABLE])
    return outputs, (tout, None, None, tlse)


@_jvp_of(TANGENT)
def _tangent_jvp(plan: Plan, inputs: list[Any], tangents: list[Any]) -> Any:
    terms = []
    if not absent(tangents[POINT:]):
        terms.append(bind(TANGENT, plan, inputs[:POINT] + tangents[POINT:]))
    if not absent(tangents[:DIFFERENTIABLE]):
        terms.append(bind(SECOND_TANGENT, plan, inputs + tangents[:DIFFERENTIABLE]))
    moved = [sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True)] if terms else [None, None]
    return bind(TANGENT, plan, inputs), moved


@_transpose_of(TANGENT)
def _tangent_transpose(plan: Plan, inputs: list[Any], cotangents: list[Any]) -> Any:
    plan = plan.with_bias(ad.is_undefined_primal(inputs[POINT + BIAS]))
    return bind(BACKWARD, plan, _backward_inputs(inputs, *cotangents))


@_jvp_of(BACKWARD)
def _backward_jvp(plan: Plan, inputs: list[Any], tangents: list[Any]) -> Any:
    if absent(tangents[:DIFFERENTIABLE]):
        moved = bind(BACKWARD, plan, _backward_inputs(inputs, *tangents[POINT:]))
    else:
        moved = bind(CURVATURE, plan, inputs + tangents[:DIFFERENTIABLE] + tangents[POINT:])[:DIFFERENTIABLE]
    return bind(BACKWARD, plan, inputs), moved


@_transpose_of(BACKWARD)
def _backward_transpose(plan: Plan, inputs: list[Any], cotangents: list[Any]) -> Any:
    return bind(TANGENT, plan.with_bias(False), inputs[:POINT] + cotangents)


@_jvp_of(CURVATURE)
def _curvature_jvp(plan: Plan, inputs: list[Any], tangents: list[Any]) -> Any:
    if not absent(tangents[:DIFFERENTIABLE] + tangents[POINT:DIRECTION]):
        raise NotImplementedError(NO_THIRD_ORDER)
    return bind(CURVATURE, plan, inputs), bind(CURVATURE, plan, inputs[:DIRECTION] + tangents[DIRECTION:])


@_transpose_of(CURVATURE)
def _curvature_transpose(plan: Plan, inputs: list[Any], cotangents: list[Any]) -> Any:
    plan = plan.with_bias(ad.is_undefined_primal(inputs[DIRECTION + BIAS]))
    return bind(CURVATURE, plan, inputs[:DIRECTION] + cotangents)


@_jvp_of(SECOND_TANGENT)
def _second_tangent_jvp(plan: Plan, inputs: list[Any], tangents: list[Any]) -> Any:
    raise NotImplementedError(NO_THIRD_ORDER)


@_transpose_of(SECOND_TANGENT)
def _second_tangent_transpose(plan: Plan, inputs: list[Any], cotangents: list[Any]) -> Any:
    first, second = inputs[POINT:-DIFFERENTIABLE], inputs[-DIFFERENTIABLE:]
    plan = plan.with_bias(ad.is_undefined_primal(second[BIAS]))
    return bind(CURVATURE, plan, [*_backward_inputs(inputs, *cotangents), *first, None, None])[:DIFFERENTIABLE]


def _backward_inputs(inputs: list[Any], dout: Array | None, dlse: Array | None) -> list[Any]:
    if dout is None:
        dout = jnp.zeros_like(inputs[POINT - 2], inputs[0].dtype)
    return [*inputs[:POINT], dout, dlse]


def _tangent_or_zero(output: Array, tangent: Array | None) -> Any:
    return ad.Zero(jax.typeof(output).to_tangent_aval()) if tangent is None else tangent


def _without_zeros(arrays: Arrays) -> Arrays:
    return [None if isinstance(array, ad.Zero) else array for array in arrays]


def _as_cotangent(operand: Any, result: Array | None) -> Array | None:
    """A kernel's result in the operand's type, summed over the mapped axes along which the operand was repeated."""
    if result is None or not ad.is_undefined_primal(operand):
        return None
    shape = operand.aval.shape
    repeated = tuple(axis for axis, size in enumerate(shape) if size != result.shape[axis])
    result = (result.sum(repeated, keepdims=True) if repeated else result).astype(operand.aval.dtype)
    sharding = operand.aval.sharding
    return jax.sharding.reshard(result, sharding) if any(sharding.spec) else result
