"""Ways to run the CPU kernel that make its faults show."""

import contextlib
import ctypes
import mmap
import os
import subprocess
import sys
from unittest import mock

import numpy as np
from numpy.lib.array_utils import byte_bounds

from attngrad.cpu import launcher
from tests.conformance.interfaces import through_numpy
from tests.conformance.route import Route

CPU = Route("cpu", through_numpy("cpu"))


@contextlib.contextmanager
def on_threads(count):
    """Use that many threads, however small the call and however few the cores."""
    launcher._plan.cache_clear()
    with mock.patch.multiple(launcher, thread_count=lambda: count, _WORK_A_THREAD=1):
        yield
    launcher._plan.cache_clear()


def fenced(array, at_end):
    """A copy with the same strides that touches, at one end, a page which cannot be read."""
    if array.size == 0:
        return array
    low, high = byte_bounds(array)
    page = mmap.PAGESIZE
    room = -(-(high - low) // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in 0, page + room:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(page), 0) == 0
    start = page + (room - (high - low) if at_end else 0)
    ctypes.memmove(memory.ctypes.data + start, low, high - low)
    return np.ndarray(array.shape, array.dtype, memory, start + array.ctypes.data - low, array.strides)


def run_python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result
