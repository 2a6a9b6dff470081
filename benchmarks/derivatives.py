"""Forward mode and a gradient penalty beside PyTorch's math path, and their memory on one long head.

python benchmarks/derivatives.py [speed] [memory]
"""

import functools
import subprocess
import sys

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import attngrad
from attngrad.bench import cpu_name, interleaved

SHAPES = [(1, 8, 1024, 64), (4, 4, 1024, 32), (1, 4, 2048, 128), (1, 1, 4096, 64), (16, 6, 197, 64)]
LONG_HEAD = (1, 1, 16384, 32)


def ours(q, k, v):
    return attngrad.attention(q, k, v, causal=True)


def math_path(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def jvp(attend, inputs, others):
    return torch.func.jvp(attend, inputs, others)


def penalty(attend, inputs, others):
    """The squared norm of the gradients of a loss that is not linear, differentiated."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    grads = torch.autograd.grad((attend(*inputs) - others[0]).square().sum(), inputs, create_graph=True)
    return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)


JOBS = {"jvp": jvp, "penalty": penalty}


def arguments(shape):
    return tuple(torch.randn(3, *shape)), tuple(torch.randn(3, *shape))


def speed():
    for shape in SHAPES:
        for name, job in JOBS.items():
            times = interleaved({f.__name__: functools.partial(job, f, *arguments(shape)) for f in (ours, math_path)})
            print(
                f"{name:8} {shape!s:20} {times.median('ours') * 1e3:7.1f} ms, math path "
                f"{times.median('math_path') * 1e3:7.1f} ms: {times.ratio('math_path', 'ours'):.1f}x"
            )


def memory():
    for name in JOBS:
        subprocess.run([sys.executable, __file__, f"memory-of-{name}"], check=True)


def memory_of(name):
    """How far the resident memory of a fresh Linux process rises, once a small call has loaded the kernels."""

    def megabytes(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith(field)) * 1024 / 1e6

    JOBS[name](ours, *arguments((1, 1, 64, 32)))
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")  # resets VmHWM
    before = megabytes("VmRSS")
    JOBS[name](ours, *arguments(LONG_HEAD))
    print(f"{name:8} {LONG_HEAD!s:20} {megabytes('VmHWM') - before:7.0f} MB, inputs included, over {before:.0f} MB")


if __name__ == "__main__":
    parts = {"speed": speed, "memory": memory} | {f"memory-of-{n}": functools.partial(memory_of, n) for n in JOBS}
    if not sys.argv[1:]:
        print(f"{cpu_name()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}, float32, causal")
    for part in sys.argv[1:] or ["speed", "memory"]:
        parts[part]()
