import os
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import attngrad
from attngrad.cpu import threads
from tests.cpu.harness import on_threads, run_python

Q = np.random.default_rng(0).standard_normal((3, 300, 24), np.float32)


def both_passes(q):
    out, saved = attngrad.attention_forward(q, q, q, causal=True)
    return np.stack([out, *attngrad.attention_backward(q, saved)[:3]])


@pytest.mark.parametrize("route", ["openmp", "pool"])
def test_calls_from_several_threads_at_once(route, monkeypatch):
    if route == "pool":
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    elif sys.platform == "linux":
        assert threads._openmp() is not None
    inputs = [Q * (1 + index / 8) for index in range(24)]
    with on_threads(3), ThreadPoolExecutor(6) as callers:
        assert np.array_equal(list(callers.map(both_passes, inputs)), list(map(both_passes, inputs)))
    assert route == "openmp" or any(thread.name == "attngrad" for thread in threading.enumerate())


def test_pytorchs_thread_setting_is_followed():
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert threads.thread_count() == 3
    finally:
        torch.set_num_threads(before)


def test_the_callers_floating_point_mode_is_restored():
    both_passes(Q)
    assert np.float32(1e-30) * np.float32(1e-10) > 0


SCRIPT = """
import os, sys, threading
import numpy as np
import attngrad
q = np.random.default_rng(0).standard_normal((4, 512, 32), np.float32)

def in_a_fork(check):
    child = os.fork()
    if child == 0:
        os._exit(0 if check() else 1)
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_without_pytorch_the_pool_follows_omp_num_threads_and_survives_a_fork():
    script = """
        out = attngrad.attention(q, q, q)
        assert threading.active_count() == 3 and "torch" not in sys.modules
        in_a_fork(lambda: np.array_equal(attngrad.attention(q, q, q), out) and threading.active_count() == 3)
    """
    run_python("-c", SCRIPT + textwrap.dedent(script), OMP_NUM_THREADS="3")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_fork_after_pytorch_has_used_its_threads():
    script = """
        import torch
        torch.set_num_threads(2)
        torch.ones(10**6).exp()
        expected = attngrad.attention(q, q, q, backend="reference")
        agrees = lambda: np.allclose(attngrad.attention(q, q, q), expected, atol=1e-5)
        in_a_fork(agrees)  # the kernel is first imported in the child
        assert agrees()
        in_a_fork(agrees)
    """
    run_python("-c", SCRIPT + textwrap.dedent(script))
