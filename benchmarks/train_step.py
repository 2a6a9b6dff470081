"""A training step of attngrad.nn beside the same GPT in PyTorch. Usage: python benchmarks/train_step.py [SIZE ...]

Each side lives in its own process, with its own threads and allocator, as it would for a user. They take turns.
"""

import argparse
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from attngrad.bench import cpu_name, interleaved

VOCAB = 65


class Size(NamedTuple):
    layers: int
    heads: int
    width: int
    length: int
    batch: int
    dropout: float
    steps_a_turn: int


SIZES = {
    "tiny": Size(2, 2, 64, 32, 8, 0.0, 50),
    "small": Size(4, 4, 128, 64, 12, 0.0, 20),
    "odd": Size(3, 5, 200, 100, 7, 0.1, 8),
    "long": Size(4, 4, 256, 1024, 2, 0.0, 2),
    "large": Size(6, 6, 384, 256, 8, 0.2, 1),
}


def our_step(size, mixed):
    from attngrad import nn

    shape = {name: getattr(size, name) for name in ("layers", "heads", "width", "length", "dropout")}
    model = nn.GPT(nn.GPTConfig(vocab=VOCAB, **shape), dtype="bfloat16" if mixed else "float32", seed=0)
    return nn.Trainer(model, np.random.default_rng(0).integers(VOCAB, size=10**5), nn.Recipe(batch=size.batch)).step


def pytorch_step(size, mixed):
    """Eager, at its best: one projection for q, k and v, fused attention, the exact GELU and the fused AdamW."""
    import torch
    from torch import nn
    from torch.nn import functional

    width = size.width
    linear, norm = functools.partial(nn.Linear, bias=False), functools.partial(nn.LayerNorm, width, bias=False)
    drop = nn.Dropout(size.dropout)

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.mix = nn.Sequential(norm(), linear(width, 3 * width)), linear(width, width)
            self.feed_forward = nn.Sequential(norm(), linear(width, 4 * width), nn.GELU(), linear(4 * width, width))

        def forward(self, x):
            q, k, v = (part.unflatten(-1, (size.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
            heads = functional.scaled_dot_product_attention(q, k, v, dropout_p=size.dropout, is_causal=True)
            x = x + drop(self.mix(heads.transpose(1, 2).flatten(2)))
            return x + drop(self.feed_forward(x))

    tokens, positions = nn.Embedding(VOCAB, width), nn.Embedding(size.length, width)
    body = nn.Sequential(drop, *(Block() for _ in range(size.layers)), norm())
    parameters = [tokens.weight, positions.weight, *body.parameters()]
    for parameter in parameters:
        if parameter.ndim == 2:
            nn.init.normal_(parameter, std=0.02)
    optimizer = torch.optim.AdamW(parameters, 1e-4, (0.9, 0.99), weight_decay=0.1, fused=True)

    def step():
        windows = torch.randint(VOCAB, (size.batch, size.length + 1))
        with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
            logits = body(tokens(windows[:, :-1]) + positions.weight) @ tokens.weight.T
            loss = functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


@functools.cache
def built(build, size, mixed):
    return build(size, mixed)


def take_turn(build, size, mixed):
    for _ in range(size.steps_a_turn):
        built(build, size, mixed)()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["small", "large"], help=", ".join(SIZES))
    parser.add_argument("--mixed", action="store_true", help="bfloat16, beside PyTorch's autocast")
    parser.add_argument("--seconds", type=float, default=8, help="for each size")
    arguments = parser.parse_args()
    print(cpu_name())
    for name in arguments.sizes:
        size, jobs = SIZES[name], {}
        with ExitStack() as stack:
            for side, build in ("attngrad", our_step), ("PyTorch", pytorch_step):
                process = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
                submit = functools.partial(process.submit, take_turn, build, size, arguments.mixed)
                jobs[side] = lambda submit=submit: submit().result()
            timings = interleaved(jobs, arguments.seconds, min_rounds=5)
        times = ", ".join(f"{side} {1e3 * timings.median(side) / size.steps_a_turn:.1f} ms" for side in jobs)
        print(f"{name} {tuple(size[:-1])}: {times}, {timings.ratio('PyTorch', 'attngrad'):.2f}×")


if __name__ == "__main__":
    main()
