"""Calls so small that Python takes most of their time, beside PyTorch's own attention.

OMP_PROC_BIND=true python benchmarks/torch_overhead.py

Without that setting PyTorch's two threads may share a core, and its backward pass then takes milliseconds.
"""

import functools

import torch

import attngrad.torch
from attngrad.bench import cpu_name, interleaved

FUNCTIONS = {
    "attention": attngrad.attention,
    "drop-in": attngrad.torch.scaled_dot_product_attention,
    "PyTorch": torch.nn.functional.scaled_dot_product_attention,
}


def train(attend, q, k, v, dout):
    torch.autograd.grad(attend(q, k, v), (q, k, v), dout)


@torch.no_grad()
def decode(attend, q, k, v, dout):
    attend(q, k, v)


CASES = [(train, (1, 2, 16, 16), 16), (decode, (1, 8, 1, 64), 32), (decode, (1, 8, 1, 64), 512)]

if __name__ == "__main__":
    print(f"{cpu_name()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}, float32")
    for job, (batch, heads, queries, size), keys in CASES:
        tensors = [torch.randn(batch, heads, n, size, requires_grad=True) for n in (queries, keys, keys, queries)]
        times = interleaved({name: functools.partial(job, f, *tensors) for name, f in FUNCTIONS.items()})
        results = (
            f"{name} {times.median(name) * 1e6:.0f} µs ({times.ratio(name, 'PyTorch'):.1f}x)" for name in FUNCTIONS
        )
        print(f"{job.__name__:6} q {tuple(tensors[0].shape)}, {keys} keys: {', '.join(results)}")
