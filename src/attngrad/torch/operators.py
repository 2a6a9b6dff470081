"""The passes as custom operators, `torch.ops.attngrad.*`, for tensors that are traced or hold no data.

They have no derivatives of their own: function.py has the rules.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attngrad.passes import BACKWARD, CURVATURE, FORWARD, PROBLEM_ARRAYS, TANGENT, Arrays, Call, Pass, split
from attngrad.problem import Settings
from attngrad.torch import passes

_SETTINGS = (
    "float scale, SymInt? left, SymInt? right, SymInt q_offset, float? softcap, float dropout, "
    "SymInt query_start, SymInt key_start"
)
_FLAGS = "str backend, bool for_backward, bool with_lse, bool with_bias"


def run(step: Pass, call: Call, tensors: Arrays) -> Arrays:
    results = _OPERATORS[step.name](*tensors, *call.settings, call.backend, *call[2:])
    return [None if result.ndim == 0 else result for result in results]


def _define(step: Pass) -> Any:
    names = PROBLEM_ARRAYS + step.inputs
    inputs, outputs = ", ".join(f"Tensor? {name}" for name in names), ", ".join("Tensor" for _ in step.outputs)

    def on_flat_arguments(function: Callable[[Call, Arrays], Arrays]) -> Callable[..., tuple[Tensor, ...]]:
        def kernel(*arguments: Any) -> tuple[Tensor, ...]:
            tensors, (*settings, backend, for_backward, with_lse, with_bias) = (
                arguments[: len(names)],
                arguments[len(names) :],
            )
            results = function(Call(backend, Settings(*settings), for_backward, with_lse, with_bias), tensors)
            # An operator cannot return None, so a tensor with no axes stands in for it.
            return tuple(tensors[0].new_zeros(()) if result is None else result for result in results)

        return kernel

    operator = torch.library.custom_op(
        f"attngrad::{step.name}",
        on_flat_arguments(lambda call, tensors: passes.run(step, call, tensors)),
        mutates_args=(),
        schema=f"({inputs}, {_SETTINGS}, {_FLAGS}) -> ({outputs})",
    )
    operator.register_fake(
        on_flat_arguments(lambda call, tensors: step.empty(call, split(call, tensors)[0], passes.ALLOCATOR))
    )
    return operator


_OPERATORS = {step.name: _define(step) for step in (FORWARD, BACKWARD, TANGENT, CURVATURE)}
