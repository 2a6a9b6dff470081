"""The CPU back end through JAX. Each shape costs a compile, so it takes a small share of the cases."""

from importlib.util import find_spec

import numpy as np

import attngrad
from tests.conformance.route import Route


def through_jax(q, k, v, dout, dlse, options):
    import jax

    learned = {"q": q, "k": k, "v": v} | {name: options[name] for name in ("bias", "sinks") if name in options}

    @jax.jit
    def run(learned, dout, dlse):
        def attend(learned):
            return attngrad.attention(**options | learned, return_lse=dlse is not None)

        out, pull_back = jax.vjp(attend, learned)
        (grads,) = pull_back(dout if dlse is None else (dout, dlse))
        results = {"out": out} if dlse is None else {"out": out[0], "lse": out[1]}
        return results | {f"d{name}": grad for name, grad in grads.items()}

    with jax.enable_x64(any(array.itemsize == 8 for array in learned.values())):
        return jax.tree.map(np.asarray, run(learned, dout, dlse))


_ROUTE = Route("cpu-jax", through_jax, dtypes=("float32", "bfloat16"), share=0.06, max_scores=2e6)
ROUTES = [_ROUTE] if find_spec("jax") else []
