"""The entry for `torch.compile`. It is imported only while compiling, because `allow_in_graph` loads the compiler."""

from typing import Any

import torch
from torch import Tensor

from attngrad.problem import Problem, Settings
from attngrad.torch.dispatch import attention


@torch.compiler.allow_in_graph  # Dynamo refuses a Function with a jvp rule; the stage after it traces one well
def attention_in_graph(
    backend: str, with_lse: bool, forward_mode: bool, settings: tuple[Any, ...], *tensors: Tensor | None
) -> Any:
    return attention(backend, with_lse, Problem(Settings(*settings), *tensors), forward_mode)
