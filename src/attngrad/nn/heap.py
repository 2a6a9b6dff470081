"""Keeps glibc from handing a step's arrays back to the system.

Each step frees and asks for the same memory. Fresh pages must be mapped and zeroed, which costs about as much as a
small matrix product that fills them.
"""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for its settings
_LARGEST_ON_HEAP = 2**25


def keep_freed_memory() -> None:
    """From now on the process's heap stays at its peak size. Other C libraries are left alone."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
        mallopt(_TRIM_THRESHOLD, 2**31 - 1)
