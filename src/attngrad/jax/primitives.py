"""Each pass of `attngrad.passes` as a JAX primitive that runs on XLA's own buffers. rules.py has the derivatives."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from attngrad.layout import Allocator, wide_dtype
from attngrad.passes import (
    BACKWARD,
    CURVATURE,
    FORWARD,
    NO_FORWARD_OVER_FORWARD,
    PROBLEM_ARRAYS,
    TANGENT,
    Arrays,
    Call,
    Pass,
    split,
)
from attngrad.problem import Array, Gradients

# How a tangent changes along a second direction. No kernel computes it: it is there to be transposed into a curvature,
# which is how JAX takes a gradient through a JVP.
SECOND_TANGENT = TANGENT._replace(
    name="second_tangent", inputs=TANGENT.inputs + tuple(f"s{name}" for name in Gradients._fields)
)
_BIASES = ("bias", "tbias", "sbias")
_PER_TOKEN = {prefix + name for prefix in ("", "d", "t") for name in ("q", "k", "v", "out")} | {"wide_out", "tdout"}
_SHAPES = Allocator(
    lambda model, last: jax.ShapeDtypeStruct((*model.shape[:-1], last), model.dtype),
    lambda model: jax.ShapeDtypeStruct(model.shape, model.dtype),
    lambda model, shape: jax.ShapeDtypeStruct(shape, wide_dtype(model.dtype)),
)


class Plan(NamedTuple):
    """The static part of a primitive's call."""

    call: Call
    # The sizes of the axes that vmap added, which lead. An operand that was not mapped has size 1 there, and is
    # repeated only as a view, for the kernel.
    mapped: tuple[int, ...] = ()
    # The caller holds q, k and v as (..., L, H, D). The kernel then asks XLA for that order, and no copy is made.
    token_major: bool = False

    def with_bias(self, wanted: bool) -> "Plan":
        return self._replace(call=self.call._replace(with_bias=wanted))


def bind(step: Pass, plan: Plan, arrays: Arrays) -> list[Array | None]:
    """Run a pass. Here None stands for an absent array; the primitive itself sees only the others."""
    present = tuple(array is not None for array in arrays)
    results = PRIMITIVES[step.name].bind(*_varying_alike(compact(arrays)), plan=plan, present=present)
    return restore(results, outputs_present(step, plan, arrays))


def compact(arrays: Arrays) -> list[Array]:
    return [array for array in arrays if array is not None]


def restore(arrays: Arrays, present: tuple[bool, ...]) -> list[Any]:
    """Undoes `compact`."""
    remaining = iter(arrays)
    return [next(remaining) if is_present else None for is_present in present]


def outputs_present(step: Pass, plan: Plan, arrays: Arrays) -> tuple[bool, ...]:
    return tuple(shape is not None for shape in _output_shapes(step, plan, arrays))


def _varying_alike(operands: list[Array]) -> list[Array]:
    """Under `shard_map`, all operands vary along the same mesh axes, so that a shared one's gradient is summed."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    missing = [tuple(frozenset().union(*varying) - own) for own in varying]
    return [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(operands, missing, strict=True)]


def _full_shape(plan: Plan, name: str, array: Array) -> tuple[int, ...]:
    return array.shape if name in _BIASES else plan.mapped + array.shape[len(plan.mapped) :]


def _output_shapes(step: Pass, plan: Plan, arrays: Arrays) -> Arrays:
    shapes = [
        None if array is None else jax.ShapeDtypeStruct(_full_shape(plan, name, array), array.dtype)
        for name, array in zip(PROBLEM_ARRAYS, arrays, strict=False)
    ]
    return step.empty(plan.call, split(plan.call, shapes)[0], _SHAPES)


def _abstract(step: Pass, *operands: Any, plan: Plan, present: tuple[bool, ...]) -> list[Any]:
    shapes = compact(_output_shapes(step, plan, restore(operands, present)))
    q = operands[0]
    whole = q.sharding.update(spec=jax.P())  # a kernel sees whole arrays, or under shard_map whole shards
    return [q.update(shape=shape.shape, dtype=shape.dtype, weak_type=False, sharding=whole) for shape in shapes]


def _batch(step: Pass, operands: Any, axes: Any, *, plan: Plan, present: tuple[bool, ...]) -> tuple[Any, list[int]]:
    """The mapped axis becomes the first batch axis."""
    names = [name for name, is_present in zip(PROBLEM_ARRAYS + step.inputs, present, strict=True) if is_present]
    mapped = {name: x.shape[axis] for name, x, axis in zip(names, operands, axes, strict=True) if axis is not None}
    size = next(iter(mapped.values()))
    # The bias's gradient and tangents take its shape, so it is widened when any of them differs between entries.
    widened = _BIASES if plan.call.with_bias or mapped.keys() & _BIASES else ()
    moved = [
        batching.bdim_at_front(x, axis, size if name in widened else 1)
        for name, x, axis in zip(names, operands, axes, strict=True)
    ]
    results = compact(bind(step, plan._replace(mapped=(size, *plan.mapped)), restore(moved, present)))
    return results, [0] * len(results)


def _swapped(plan: Plan, names: tuple[str, ...], arrays: Arrays) -> list[Any]:
    """From the order of the formulas to that of the caller's memory, or back."""
    return [
        array.swapaxes(-2, -3) if plan.token_major and array is not None and name in _PER_TOKEN else array
        for name, array in zip(names, arrays, strict=True)
    ]


def _lower(step: Pass, *operands: Any, plan: Plan, present: tuple[bool, ...]) -> list[Array]:
    if step is SECOND_TANGENT:
        raise NotImplementedError(NO_FORWARD_OVER_FORWARD)
    names, arrays = PROBLEM_ARRAYS + step.inputs, restore(operands, present)

    def kernel(context: Any, outputs: Any, *buffers: Any) -> None:
        views = _swapped(plan, names, jax.tree.map(np.asarray, buffers))
        problem, inputs = split(plan.call, [_as_input(plan, *named) for named in zip(names, views, strict=True)])
        step.fill(plan.call.backend, problem, inputs, _swapped(plan, step.outputs, jax.tree.map(np.asarray, outputs)))

    stored = jax.eval_shape(functools.partial(_swapped, plan, step.outputs), _output_shapes(step, plan, arrays))
    return compact(_swapped(plan, step.outputs, buffer_callback(kernel, stored)(*_swapped(plan, names, arrays))))


def _as_input(plan: Plan, name: str, view: Any) -> Array | None:
    if view is None:
        return None
    if plan.mapped:
        view = np.broadcast_to(view, _full_shape(plan, name, view))
    return view.view(np.int64)[..., 0] if name == "seed" else view  # JAX holds the seed as two 32-bit words


def _refuse_platform(context: Any, *operands: Any, **parameters: Any) -> Any:
    platforms = ", ".join(context.module_context.platforms)
    raise ValueError(f"the arrays are on {platforms}; attngrad serves JAX arrays on the CPU only")


def _define(step: Pass) -> Primitive:
    primitive = Primitive(f"attngrad_{step.name}")
    primitive.multiple_results = True
    compiled = jax.jit(primitive.bind, static_argnames=("plan", "present"))

    @primitive.def_impl
    def run_eagerly(*operands: Any, **parameters: Any) -> Any:
        with jax.disable_jit(False):  # there is no other way to run a kernel
            return compiled(*operands, **parameters)

    primitive.def_abstract_eval(functools.partial(_abstract, step))
    batching.primitive_batchers[primitive] = functools.partial(_batch, step)
    mlir.register_lowering(primitive, mlir.lower_fun(functools.partial(_lower, step)), platform="cpu")
    mlir.register_lowering(primitive, _refuse_platform)
    return primitive


PRIMITIVES = {step.name: _define(step) for step in (FORWARD, BACKWARD, TANGENT, CURVATURE, SECOND_TANGENT)}
