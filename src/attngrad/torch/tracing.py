"""Whether a graph is being recorded."""

import torch
from torch import Tensor


def exporting() -> bool:
    """Whether torch.export is at work. PyTorch 2.11 takes `is_exporting()` for True under torch.compile too."""
    return torch.compiler._is_exporting_flag


def readable(tensor: Tensor) -> bool:
    """Whether a tensor's contents may steer Python code: it has some, and no graph is being recorded."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or tensor.is_meta
        or type(tensor) is not Tensor  # fake tensors, and other tracers' wrappers
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )
