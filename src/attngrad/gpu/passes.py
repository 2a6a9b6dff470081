"""The back end's two passes."""

import math
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attngrad.gpu import host
from attngrad.gpu.arithmetic import INTERPRETED
from attngrad.gpu.backward_kernels import bias_gradients, key_gradients, query_gradients
from attngrad.gpu.call import batch_shape, table
from attngrad.gpu.forward_kernel import attend
from attngrad.gpu.launch import Launcher
from attngrad.gpu.tiles import MAX_ROW_BYTES
from attngrad.problem import Forward, Gradients, Problem


def unserved(q: Tensor, v: Tensor) -> str | None:
    """Why the kernels cannot serve a call, or None if they can. `torch.compile` traces this."""
    if q.dtype is torch.float64:
        return "float64"
    limit = MAX_ROW_BYTES // q.element_size()
    if max(q.shape[-1], v.shape[-1]) > limit:
        return f"{str(q.dtype).removeprefix('torch.')} head sizes over {limit}"
    if q.is_cuda and (torch.version.hip or torch.cuda.get_device_properties(q.device).major < 8):
        return "GPUs other than NVIDIA's Ampere (sm_80) and later"
    return None


def forward(problem: Problem, results: Forward) -> None:
    with _on_device(problem.q):
        if reason := unserved(problem.q, problem.v):
            return host.forward(reason, problem, results)
        out, wide_out, statistics, lse = results
        tables = table(out), table(wide_out), table(statistics), table(lse, "hr")
        Launcher(problem).run(attend, math.prod(out.shape[:-2]), *tables, owns="queries")


def backward(
    problem: Problem, wide_out: Tensor, statistics: Tensor, dout: Tensor, dlse: Tensor | None, grads: Gradients
) -> None:
    with _on_device(problem.q):
        if unserved(problem.q, problem.v):
            return host.backward(problem, wide_out, statistics, dout, dlse, grads)
        _backward(problem, wide_out, statistics, dout, dlse, grads)


def _backward(
    problem: Problem, wide_out: Tensor, statistics: Tensor, dout: Tensor, dlse: Tensor | None, grads: Gradients
) -> None:
    q, k, dbias = problem.q, problem.k, grads.bias
    matrices, queries, keys = q.shape[:-2], q.shape[-2], k.shape[-2]
    launcher = Launcher(problem)

    def scratch(*shape: int) -> Tensor:
        return q.new_empty((*matrices, *shape), dtype=torch.float32)

    # The gradient of out.sum() has stride 0, which tiles could read only one number at a time.
    do = table((dout if dout.stride(-1) == 1 else dout.contiguous()).to(q.dtype))
    terms = table(scratch(3, queries).mT)
    dsinks = None if problem.sinks is None else scratch(queries)
    given = table(wide_out), table(statistics), do, table(dlse, "hr")
    made = terms, table(grads.q), table(dsinks, "hr")
    launcher.run(query_gradients, math.prod(matrices), *given, *made, owns="queries")

    bias_is_one_row = dbias is not None and dbias.shape[-2] == 1 and dbias.shape[-1] != 1
    per_key = scratch(keys) if bias_is_one_row else None
    made = table(grads.k), table(grads.v), table(per_key, "hr")
    launcher.run(key_gradients, math.prod(k.shape[:-2]), do, terms, *made, k.shape[-3], owns="keys")

    if dsinks is not None and grads.sinks is not None:
        _collect(grads.sinks.unsqueeze(-1), dsinks)
    if dbias is None:
        return
    if per_key is not None:
        _collect(dbias, per_key.unsqueeze(-2))
    elif dbias.shape[-1] == 1:
        # Raising all of a row's scores, and its sink, changes nothing but lse.
        per_query = scratch(queries).zero_() if dlse is None else torch.where(statistics[..., 1] == 0, 0, dlse)
        _collect(dbias, (per_query if dsinks is None else per_query - dsinks).unsqueeze(-1))
    else:
        _bias_table(launcher, do, terms, dbias)


def _bias_table(launcher: Launcher, dout: Any, terms: Any, dbias: Tensor) -> None:
    call, shape, heads = launcher.call, batch_shape(dbias), dbias.shape[-3]
    shared_shape = tuple(full if own == 1 else 1 for own, full in zip(shape, call.batch_shape, strict=True))
    shared_heads = call.heads if heads == 1 else 1
    sharing = shape, heads, shared_shape, shared_heads, math.prod(shared_shape) * shared_heads
    launcher.run(bias_gradients, math.prod(shape) * heads, dout, terms, table(dbias), *sharing, owns="scores")


def _collect(gradient: Tensor, shares: Tensor) -> None:
    gradient.copy_(shares.sum_to_size(gradient.shape))


def _on_device(q: Tensor) -> AbstractContextManager:
    if INTERPRETED:  # it computes in NumPy, which warns of the infinities that stand for hidden scores
        return np.errstate(all="ignore")
    if not q.is_cuda:
        raise ValueError(
            f"backend 'triton' takes CUDA tensors, but q is on {q.device}. To run its kernels on the CPU, slowly, "
            "set TRITON_INTERPRET=1 before Python starts"
        )
    return torch.cuda.device(q.device)  # Triton launches on the current device, wherever the tensors are
