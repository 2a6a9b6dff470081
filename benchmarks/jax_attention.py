"""Causal forward plus backward under `jax.jit`, beside `jax.nn.dot_product_attention`.

python benchmarks/jax_attention.py
"""

import functools

import jax

import attngrad.jax
from attngrad.bench import cpu_name, interleaved

SHAPES = [(1, 1024, 8, 64), (4, 1024, 4, 32), (1, 2048, 4, 128), (1, 4096, 2, 64), (8, 128, 4, 32), (1, 16, 2, 16)]


def training_step(attend, arrays):
    step = jax.jit(lambda q, k, v, dout: jax.vjp(functools.partial(attend, is_causal=True), q, k, v)[1](dout))
    return lambda: jax.block_until_ready(step(*arrays))


if __name__ == "__main__":
    print(f"{cpu_name()}, JAX {jax.__version__}, float32, (B, L, H, D)")
    for shape in SHAPES:
        arrays = list(jax.random.normal(jax.random.key(0), (4, *shape)))
        functions = {"ours": attngrad.jax.dot_product_attention, "jax": jax.nn.dot_product_attention}
        times = interleaved({name: training_step(function, arrays) for name, function in functions.items()})
        print(
            f"{shape!s:20} {times.median('ours') * 1e3:7.2f} ms, JAX {times.median('jax') * 1e3:7.2f} ms: "
            f"{times.ratio('jax', 'ours'):.1f}x"
        )
