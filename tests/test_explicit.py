import subprocess
import sys

import numpy as np
from numpy.testing import assert_array_equal

import attngrad
from attngrad.reference import merge_heads, split_heads


def projections(length=10):
    rng = np.random.default_rng(0)
    return [split_heads(rng.standard_normal((2, length, 12), np.float32), 3) for _ in "qkv"]


def test_the_forward_pass_alone_gives_the_same_output():
    q, k, v = projections()
    assert_array_equal(attngrad.attention(q, k, v, causal=True), attngrad.attention_forward(q, k, v, causal=True)[0])


def test_heads_merge_without_a_copy():
    out, saved = attngrad.attention_forward(*projections())
    for result in out, *attngrad.attention_backward(out, saved)[:3]:
        assert np.shares_memory(merge_heads(result), result)


def test_only_the_inputs_the_output_and_two_numbers_a_row_are_kept():
    q, k, v = projections(length=100)
    _, saved = attngrad.attention_forward(q, k, v)
    assert saved.nbytes == 4 * q.nbytes + 2 * 3 * 100 * 2 * 4
    assert all(np.shares_memory(saved.arrays[name], array) for name, array in zip("qkv", (q, k, v), strict=True))


def test_importing_loads_no_framework_or_compiler():
    script = "import sys, attngrad; sys.exit(str({'torch', 'jax', 'numba', 'triton'} & sys.modules.keys() or '') or 0)"
    subprocess.run([sys.executable, "-c", script], check=True)
