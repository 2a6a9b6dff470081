"""Runs one C function on several threads: PyTorch's where it is loaded, as two pools would fight for the cores."""

import atexit
import ctypes
import functools
import os
import sys
import threading
from pathlib import Path
from typing import Any

import numba

from attngrad.cpu.compiler import entry_point
from attngrad.cpu.ir.system import atomic_add, atomic_load, atomic_store, call_address, pause

_FUNCTION, _ARGUMENT, _SEATS, _WORKING = 0, 8, 16, 24  # byte offsets in the pool's mailbox
_LINGER = 700  # pauses for which a worker awaits the next job before it sleeps: waking it takes 50 µs or more
_FORKED_WITHOUT_EXEC = 0x40  # in a Linux process's flags


def thread_count() -> int:
    """PyTorch's setting where it is loaded, else OMP_NUM_THREADS, else the cores that this process may use."""
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    return _default_count()


@functools.cache
def _default_count() -> int:
    setting = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if setting.isdecimal() and int(setting):
        return int(setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel(function: Any, argument: int, threads: int) -> None:
    """Call a `numba.cfunc` on up to `threads` threads. It must finish the job however few of them come."""
    if threads <= 1:
        function.ctypes(argument)
    elif "torch" in sys.modules and (openmp := _openmp()):
        openmp(function.address, argument, threads, 0)
    else:
        _pool().run(function.address, argument, threads - 1)


@functools.cache
def _openmp() -> Any:
    """The entry of PyTorch's OpenMP, unless this process is a fork: it would wait for its parent's threads."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        start = ctypes.CDLL(sys.modules["torch"]._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    start.argtypes, start.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return None if flags & _FORKED_WITHOUT_EXEC or _forked else start


def _lead(mailbox: int, function: int, argument: int, seats: int) -> None:
    atomic_store(mailbox + _FUNCTION, function)
    atomic_store(mailbox + _ARGUMENT, argument)
    atomic_store(mailbox + _SEATS, seats)
    call_address(function, argument)
    atomic_store(mailbox + _SEATS, 0)
    waited = 0
    while atomic_load(mailbox + _WORKING):
        waited = pause(waited)


def _follow(mailbox: int) -> None:
    waited = 0
    while waited < _LINGER:
        if atomic_load(mailbox + _SEATS) > 0:
            atomic_add(mailbox + _WORKING, 1)  # before taking a seat, so that the leader cannot miss this thread
            if atomic_add(mailbox + _SEATS, -1) > 0:
                call_address(atomic_load(mailbox + _FUNCTION), atomic_load(mailbox + _ARGUMENT))
                waited = 0
            atomic_add(mailbox + _WORKING, -1)
        waited = pause(waited)


class _Pool:
    """Python threads that take jobs from a mailbox in compiled code. A job ends only when all have left it."""

    def __init__(self) -> None:
        word = numba.int64
        self.lead = entry_point(_lead, numba.void(word, word, word, word), "lead", source=_lead, announce=False)
        self.follow = entry_point(_follow, numba.void(word), "follow", source=_follow, announce=False)
        self.mailbox = (ctypes.c_int64 * 4)()
        self.workers: list[threading.Thread] = []
        self.wanted = 0  # how many workers the running job can use; -1 at exit
        self.sleepers = 0
        self.one_job, self.changed = threading.Lock(), threading.Condition()

    def run(self, function: int, argument: int, helpers: int) -> None:
        with self.one_job:
            while len(self.workers) < helpers:
                worker = threading.Thread(target=self._work, args=(len(self.workers),), name="attngrad", daemon=True)
                worker.start()
                self.workers.append(worker)
            try:
                self.wanted = helpers
                if self.sleepers:
                    self._wake()
                self.lead.ctypes(ctypes.addressof(self.mailbox), function, argument, helpers)
            finally:
                self.wanted = 0

    def close(self) -> None:
        """No worker may be in compiled code when the interpreter frees it."""
        with self.one_job:
            self.wanted = -1
            self._wake()
            while self.workers:
                self.workers.pop().join()

    def _wake(self) -> None:
        with self.changed:
            self.changed.notify_all()

    def _work(self, index: int) -> None:
        while True:
            with self.changed:
                self.sleepers += 1  # before reading `wanted`, which the leader sets before it reads this
                self.changed.wait_for(lambda: not 0 <= self.wanted <= index)
                self.sleepers -= 1
                if self.wanted < 0:
                    return
            self.follow.ctypes(ctypes.addressof(self.mailbox))


_pools: list[_Pool] = []  # the first is in use; a race to make it may leave an idle second
_forked = False


def _pool() -> _Pool:
    if not _pools:
        _pools.append(_Pool())
    return _pools[0]


@atexit.register
def _close_pool() -> None:
    if _pools:
        _pools[0].close()


def _forget_threads() -> None:
    global _forked
    _forked = True
    _pools.clear()
    _openmp.cache_clear()
    _default_count.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
