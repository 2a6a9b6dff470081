"""The layers' arithmetic, compiled, on the same threads as attention: a second pool would fight it for the cores.

Arrays are dense and already checked. Sums are kept in the wide dtype, and results are rounded once to that of the
inputs. No result depends on the number of threads.
"""

from attngrad.nn.ops.adam import AdamRule, adamw, sum_of_squares
from attngrad.nn.ops.elementwise import activate, activate_backward, add, dropout
from attngrad.nn.ops.product import matmul, matmuls, sum_of_matmuls
from attngrad.nn.ops.reductions import (
    column_sums,
    cross_entropy,
    cross_entropy_backward,
    layer_norm,
    layer_norm_backward,
    sum_by_id,
)

__all__ = [
    "AdamRule",
    "activate",
    "activate_backward",
    "adamw",
    "add",
    "column_sums",
    "cross_entropy",
    "cross_entropy_backward",
    "dropout",
    "layer_norm",
    "layer_norm_backward",
    "matmul",
    "matmuls",
    "sum_by_id",
    "sum_of_matmuls",
    "sum_of_squares",
]
