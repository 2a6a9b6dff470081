"""`Route.run` for the interfaces that more than one back end stands behind."""

import ml_dtypes
import numpy as np
import torch

import attngrad
from attngrad.torch.passes import as_numpy
from tests.conformance.route import map_arrays


def through_numpy(backend):
    def run(q, k, v, dout, dlse, options):
        out, saved = attngrad.attention_forward(q, k, v, return_lse=dlse is not None, backend=backend, **options)
        results = {"out": out} if dlse is None else {"out": out[0], "lse": out[1]}
        grads = attngrad.attention_backward(dout, saved, dlse=dlse)
        return results | {f"d{name}": grad for name, grad in grads._asdict().items() if grad is not None}

    return run


def through_torch(backend, device="cpu"):
    def run(q, k, v, dout, dlse, options):
        arguments = map_arrays(lambda array: as_tensor(array, device), {"q": q, "k": k, "v": v} | options)
        learned = [name for name in attngrad.Gradients._fields if name in arguments]
        inputs = [arguments[name].requires_grad_() for name in learned]
        out = attngrad.attention(**arguments, return_lse=dlse is not None, backend=backend)
        results = {"out": out} if dlse is None else {"out": out[0], "lse": out[1]}
        upstream = [as_tensor(gradient, device) for gradient in (dout, dlse) if gradient is not None]
        grads = torch.autograd.grad(list(results.values()), inputs, upstream)
        results |= {f"d{name}": grad for name, grad in zip(learned, grads, strict=True)}
        return {name: as_numpy(tensor.cpu()) for name, tensor in results.items()}

    return run


def as_tensor(array, device="cpu"):
    """The same values with the same strides, unless PyTorch has no such strides (negative or unaligned)."""
    if min(array.strides, default=0) < 0 or not array.flags.aligned or not array.flags.writeable:
        array = array.copy()
    if array.dtype == ml_dtypes.bfloat16:
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    if device == "cpu":
        return tensor
    stored = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
    moved = torch.empty_strided(stored.shape, stored.stride(), dtype=tensor.dtype, device=device)
    return moved.copy_(stored.contiguous()).expand(tensor.shape)
