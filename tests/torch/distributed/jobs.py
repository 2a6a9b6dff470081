"""What the ranks run."""

import functools
import os
import runpy
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
from torch import distributed
from torch.utils.checkpoint import checkpoint

import attngrad
from attngrad.torch.distributed import attention, shard, unshard
from attngrad.torch.passes import as_numpy
from tests.conformance.interfaces import as_tensor
from tests.conformance.route import map_arrays

POSITION_AXES = {"q": -2, "k": -2, "v": -2, "dout": -2, "dlse": -1, "key_mask": -1, "segments": -1}


@functools.cache
def last_ranks(size):
    """A group whose ranks are not numbered as the world's are."""
    return distributed.new_group(range(distributed.get_world_size())[-size:])


def sharded_results(size, case, dtype):
    """The whole sequence's results, as a route of the conformance suite gives them."""
    group = last_ranks(size)
    if distributed.get_rank(group) < 0:
        return None
    call = map_arrays(as_tensor, case.build(dtype))
    for name, dim in POSITION_AXES.items():
        if name in call:
            cut = functools.partial(shard, dim=dim, group=group)
            call[name] = tuple(map(cut, call[name])) if isinstance(call[name], tuple) else cut(call[name])
    upstream = {name: call.pop(f"d{name}") for name in ("out", "lse") if f"d{name}" in call}
    learned = {name: call[name].requires_grad_() for name in ("q", "k", "v", "sinks") if name in call}
    outputs = dict(zip(("out", "lse"), attention(**call, group=group, return_lse=True), strict=True))
    grads = torch.autograd.grad([outputs[name] for name in upstream], list(learned.values()), list(upstream.values()))

    results = {name: outputs[name] for name in upstream} | {
        f"d{n}": grad for n, grad in zip(learned, grads, strict=True)
    }
    for name, result in results.items():
        if name == "dsinks":
            distributed.all_reduce(result, group=group)
        else:
            results[name] = unshard(result, -1 if name == "lse" else -2, group)
    return {name: as_numpy(result) for name, result in results.items()}


def inputs(length=24):
    torch.manual_seed(0)
    return torch.randn(3, 2, length, 8).unbind()


def equals_one_process_when_wrapped(wrapper):
    """With dropout from the global generator, and a loss that every rank takes on the whole output."""
    whole = [x.requires_grad_() for x in inputs()]
    wrapped = {
        "checkpoint": functools.partial(checkpoint, attention, use_reentrant=False),
        "compile": torch.compile(lambda *x, **options: attention(*x, **options) + 0, backend="eager"),
    }[wrapper]
    torch.manual_seed(1)
    expected = torch.autograd.grad(attngrad.attention(*whole, dropout=0.5).square().sum(), whole)
    torch.manual_seed(1 + distributed.get_rank())
    loss = unshard(wrapped(*map(shard, whole), dropout=0.5)).square().sum() / distributed.get_world_size()
    for grad, right in zip(torch.autograd.grad(loss, whole), expected, strict=True):
        torch.testing.assert_close(shard(grad), shard(right))


def call_with(everyone, second_rank):
    q, k, v = map(shard, inputs())
    call = {"q": q, "k": k, "v": v} | everyone | (second_rank if distributed.get_rank() == 1 else {})
    attention(**map_arrays(as_tensor, call))


def differentiate_twice():
    q, k, v = (shard(x).requires_grad_() for x in inputs())
    torch.autograd.grad(attention(q, k, v).sum(), q, create_graph=True)


def positions(length):
    own = shard(torch.arange(length), dim=0)
    return own.tolist(), unshard(own, dim=0).tolist()


def lose_the_last_rank(how):
    """It completes the forward pass, and fails the others in the backward pass."""
    q, k, v = (shard(x).requires_grad_() for x in inputs())
    attention(q, k, v).sum().backward()  # loads the kernels, which the short time-out has no room for
    distributed.barrier()
    out = attention(q, k, v, distributed.new_group(timeout=timedelta(seconds=5)))
    distributed.barrier()
    if distributed.get_rank() < distributed.get_world_size() - 1:
        out.sum().backward()
    elif how == "dies":
        os._exit(1)
    else:
        time.sleep(7)


def example_losses(wrap):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "train_distributed.py"))
    return np.array(example["train"](wrap, length=101, steps=6, device="cpu"))
