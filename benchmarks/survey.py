"""Awkward calls through each interface, beside PyTorch's attention. Words on the command line pick calls by name."""

import sys
from typing import NamedTuple

import numpy as np
import torch

import attngrad
import attngrad.torch
from attngrad.bench import interleaved
from attngrad.bench.machine import cpu_name

PYTORCH = torch.nn.functional.scaled_dot_product_attention
DROP_IN = attngrad.torch.scaled_dot_product_attention


class Call(NamedTuple):
    shape: tuple[int, int, int, int]  # of q
    keys: int | None = None
    key_heads: int | None = None
    dtype: torch.dtype = torch.float32
    causal: bool = False
    order: tuple[int, ...] = (0, 1, 2, 3)  # of the axes in memory
    scale: float | None = None
    mask: str | None = None
    backward: bool = True
    interface: str = "drop-in"


USUAL = (2, 6, 600, 64)
CALLS = {
    **{f"head size {size}": Call((2, 4, 500, size)) for size in (1, 4, 8, 20, 40, 72, 100, 160, 256, 512)},
    **{f"length {length}": Call((4096 // length, 8, length, 32)) for length in (2, 5, 10, 17, 33, 49, 65, 100)},
    "length 20,000, causal": Call((1, 2, 20_000, 64), causal=True),
    "batch 80": Call((80, 12, 300, 64)),
    "cross, 77 keys": Call((2, 8, 4096, 40), keys=77),
    "cross, 4 keys": Call((2, 8, 4096, 64), keys=4),
    "cross, 1 query": Call((16, 8, 1, 64), keys=1500),
    "cross, 20 queries": Call((4, 8, 20, 64), keys=3000),
    "one key head": Call((2, 16, 400, 64), key_heads=1, causal=True),
    "layout (B, L, H, D)": Call(USUAL, order=(0, 2, 1, 3)),
    "layout (L, B, H, D)": Call(USUAL, order=(2, 0, 1, 3)),
    "layout (B, H, D, L)": Call(USUAL, order=(0, 1, 3, 2)),
    "subnormal weights": Call(USUAL, scale=4.0),
    **{f"mask, {kind}": Call(USUAL, mask=kind) for kind in ("padding", "random", "additive", "causal table")},
    "mask, learned, length 49": Call((256, 4, 49, 32), mask="learned"),
    "float64": Call(USUAL, dtype=torch.float64),
    "float16": Call(USUAL, dtype=torch.float16),
    "bfloat16": Call(USUAL, dtype=torch.bfloat16),
    "bfloat16, length 50": Call((32, 12, 50, 64), dtype=torch.bfloat16),
    "forward": Call(USUAL, backward=False),
    "forward, length 12": Call((128, 12, 12, 32), backward=False),
    "forward, length 50": Call((32, 12, 50, 64), backward=False),
    "forward, head size 128": Call((1, 8, 1500, 128), backward=False),
    "forward, bfloat16": Call(USUAL, dtype=torch.bfloat16, backward=False),
    "forward, additive mask": Call(USUAL, mask="additive", backward=False),
    "decode, 300 keys": Call((8, 12, 1, 64), keys=300, backward=False),
    "decode, 2,000 keys": Call((1, 8, 1, 64), keys=2000, backward=False),
    "decode, 40,000 keys": Call((1, 8, 1, 128), keys=40_000, backward=False),
    "decode, grouped": Call((4, 9, 1, 64), keys=1000, key_heads=3, backward=False),
    "decode, padding": Call((8, 12, 1, 64), keys=1000, mask="padding", backward=False),
    "decode, bfloat16": Call((4, 16, 1, 128), keys=2000, dtype=torch.bfloat16, backward=False),
    **{
        f"{interface}, length {shape[2]}": Call(shape, causal=True, interface=interface)
        for interface in ("NumPy", "compiled")
        for shape in ((2, 4, 90, 48), (1, 6, 3000, 48))
    },
}


def draw(call, shape):
    stored = torch.randn([shape[axis] for axis in call.order], dtype=call.dtype)
    return stored.permute(np.argsort(call.order).tolist())


def draw_mask(call, keys):
    batch, heads, queries, _ = call.shape
    match call.mask:
        case "padding":
            return torch.arange(keys) < torch.randint(keys * 3 // 4, keys, (batch, 1, 1, 1))
        case "random":
            return torch.rand(batch, 1, queries, keys) < 0.8
        case "causal table":
            return torch.ones(queries, keys, dtype=torch.bool).tril()
        case "additive" | "learned":
            return torch.randn(1, heads, queries, keys, requires_grad=call.mask == "learned")


def jobs(call):
    batch, heads, queries, size = call.shape
    key_shape = (batch, call.key_heads or heads, call.keys or queries, size)
    q, k, v, dout = (draw(call, shape) for shape in (call.shape, key_shape, key_shape, call.shape))
    mask = draw_mask(call, key_shape[2])
    leaves = [x.requires_grad_(call.backward) for x in (q, k, v)] + ([mask] if call.mask == "learned" else [])

    def through(attend):
        def job():
            out = attend(q, k, v, mask, is_causal=call.causal, scale=call.scale, enable_gqa=bool(call.key_heads))
            if call.backward:
                torch.autograd.grad(out, leaves, dout)

        return job

    if call.interface == "compiled":
        ours, theirs = torch.compile(DROP_IN), torch.compile(lambda *inputs, **options: PYTORCH(*inputs, **options))
        return {"ours": through(ours), "PyTorch": through(theirs)}
    if call.interface == "NumPy":
        upstream, *arrays = (x.detach().numpy() for x in (dout, q, k, v))

        def explicit():
            attngrad.attention_backward(upstream, attngrad.attention_forward(*arrays, causal=call.causal)[1])

        return {"ours": explicit, "PyTorch": through(PYTORCH)}
    return {"ours": through(DROP_IN), "PyTorch": through(PYTORCH)}


if __name__ == "__main__":
    print(f"{cpu_name()}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}; its time over ours")
    torch.manual_seed(0)
    for name, call in CALLS.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            times = interleaved(jobs(call), seconds=0.6)
            print(f"{name:26} {times.median('ours') * 1e3:9.3f} ms {times.ratio('PyTorch', 'ours'):6.2f}×", flush=True)
