"""Results are often fresh memory, whose first touch can cost as much as the attention that fills it."""

import ctypes
import mmap
from collections.abc import Iterable
from typing import Any

import numpy as np

from attngrad.problem import Array

_WORTHWHILE = 2**22  # bytes; NumPy asks for its own arrays from the same size, but PyTorch and JAX do not
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only
_LIBC: Any = ctypes.CDLL(None) if _ADVICE else None


def expect_large_arrays() -> None:
    """Once glibc has seen a block of 32 MB freed, it keeps up to 64 MB for reuse. No page is touched."""
    np.empty(2**25 - 2**16, np.uint8)


def ask_for_huge_pages(results: Iterable[Array | None]) -> None:
    """For arrays that are about to be written whole: it makes that eight times cheaper, where the system agrees."""
    for array in results:
        if array is not None and array.nbytes >= _WORTHWHILE and _ADVICE and min(array.strides) >= 0:
            skip = -array.ctypes.data % mmap.PAGESIZE
            length = (array.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE
            _LIBC.madvise(ctypes.c_void_p(array.ctypes.data + skip), ctypes.c_size_t(length), _ADVICE)
