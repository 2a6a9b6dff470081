import functools
import inspect

import jax
import numpy as np
import pytest

from attngrad.jax import dot_product_attention

RNG = np.random.default_rng(0)
Q, K, V, BIAS, DOUT = (
    RNG.standard_normal(shape, np.float32)
    for shape in [(2, 5, 6, 4), (2, 7, 3, 4), (2, 7, 3, 4), (6, 5, 7), (2, 5, 6, 4)]
)
CASES = {
    "causal": {"is_causal": True, "scale": np.float32(0.3)},
    "window and mask": {"local_window_size": 2, "mask": np.arange(7) != 3, "implementation": "xla"},
    "lengths": {"query_seq_lengths": np.int32([5, 2]), "key_value_seq_lengths": np.int32([3, 7])},
    "passed on": {"local_window_size": (-1, 3)},
}


def results_and_gradients(function, *inputs):
    @jax.jit
    def both(*inputs):
        out, pull_back = jax.vjp(function, *inputs)
        return out, *pull_back(DOUT)

    return both(*inputs)


def assert_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, strict=True)


def test_the_signature_is_that_of_jax():
    def described(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert described(dot_product_attention) == described(jax.nn.dot_product_attention)


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_those_of_jax(case):
    functions = dot_product_attention, jax.nn.dot_product_attention
    assert_close(*(results_and_gradients(functools.partial(f, **CASES[case]), Q, K, V, BIAS) for f in functions))


def test_a_learned_scale():
    functions = dot_product_attention, jax.nn.dot_product_attention
    assert_close(*(results_and_gradients(lambda s, f=f: f(Q, K, V, scale=s), 0.4) for f in functions))


def test_the_residual_without_a_batch_axis():
    functions = dot_product_attention, jax.nn.dot_product_attention
    assert_close(*(jax.jit(functools.partial(f, return_residual=True))(Q[0], K[0], V[0]) for f in functions))


def test_a_training_step_copies_nothing():
    step = jax.jit(lambda q, k, v, dout: jax.vjp(dot_product_attention, q, k, v)[1](dout))
    program = step.lower(Q, K, V, DOUT).compile().as_text()
    assert program.count(" custom-call(") == 2
    assert not any(f" {operation}(" in program for operation in ("transpose", "copy", "fusion"))


def test_bad_lengths_are_named():
    with pytest.raises(ValueError, match=r"query_seq_lengths .* shape \(2,\)"):
        dot_product_attention(Q, K, V, query_seq_lengths=np.int32([5]))
