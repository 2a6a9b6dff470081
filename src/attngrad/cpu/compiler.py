"""Compiles Python functions to C entry points, once for each machine and version of the source."""

import functools
import hashlib
import inspect
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import event

from attngrad import dropout
from attngrad.cpu import host

# Without reference counts or wrappers for Python: these functions are called only by other compiled code.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
compiled: Callable[[Any], Any] = numba.njit(**_OPTIONS)
inlined: Callable[[Any], Any] = numba.njit(forceinline=True, **_OPTIONS)


def entry_point(function: Any, signature: Any, label: str, *, source: Any, announce: bool, **constants: Any) -> Any:
    """A cached `numba.cfunc` of `function`, with `constants` as its globals. `source` is the code that it calls.

    Numba's cache notices edits to the function's own file only, and processes that add variants of one function at the
    same time can mix up its index. So each variant, for each state of the source, is a function with its own name.
    """
    variant = types.FunctionType(function.__code__, function.__globals__ | constants)
    fingerprint = _fingerprint(Path(inspect.getfile(source)).parent)
    variant.__qualname__ = f"{source.__module__}.{label}_{fingerprint}".replace(".", "_").replace(" ", "_")
    build = functools.partial(numba.cfunc, signature, error_model="numpy", _nrt=False)
    with event.install_listener("numba:compile", _Announcer(label if announce else None)):
        try:
            return build(cache=True)(variant)
        except (RuntimeError, OSError):  # no folder can be written
            return build(cache=False)(variant)


@functools.cache
def _fingerprint(folder: Path) -> str:
    target = (numba.__version__, numba.config.CPU_NAME, host.FEATURES, numba.config.BOUNDSCHECK)
    digest = hashlib.sha256(repr(target).encode())
    for path in sorted({Path(dropout.__file__), *folder.glob("*.py"), *Path(__file__).parent.rglob("*.py")}):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


class _Announcer(event.Listener):
    def __init__(self, label: str | None) -> None:
        self.label = label

    def on_start(self, _: Any) -> None:
        if self.label:
            print(f"attngrad: compiling the {self.label} kernel for this CPU; later runs reuse it", file=sys.stderr)
            self.label = None

    def on_end(self, _: Any) -> None:
        pass
