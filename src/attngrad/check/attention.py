"""`check_attention`: an attention function against the float64 reference, on the inputs where kernels go wrong."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from attngrad.arguments import FLOAT_DTYPES, flag
from attngrad.check.cases import FEATURES, OPTIONS_AND_OFFSET
from attngrad.check.hard_cases import HardCases
from attngrad.check.kernel import Kernel
from attngrad.check.libraries import Jax, NumPy, Torch
from attngrad.check.report import Report
from attngrad.check.sweep import Limits, Sweep

MAX_MULTIPLE, MAX_HEAD_SIZE = 1024, 4096
HARD_CASES = "hard cases"
_SKIPPABLE = (*OPTIONS_AND_OFFSET, *FEATURES, HARD_CASES)
_DEFAULT_DTYPES = {"numpy": ("float32", "float64"), "torch": FLOAT_DTYPES, "jax": ("float32", "bfloat16")}


@np.errstate(all="ignore")
def check_attention(
    forward: Callable[..., Any],
    backward: Callable[..., Any] | None = None,
    *,
    library: str | None = None,
    device: Any = None,
    dtypes: Any = None,
    layout: str = "bhld",
    head_sizes: int | Iterable[int] | None = None,
    length_multiple: int = 1,
    names: Mapping[str, str] | None = None,
    skip: str | Iterable[str] = (),
    strict: bool = False,
    seed: int = 0,
) -> Report:
    """Check an attention function over the options that its signature names, and many shapes and strides.

    Args:
        forward: `forward(q, k, v, ...)`. Options mean what they mean in `attngrad.attention`.
        backward: `backward(dout, q, k, v, ...)`, which returns (dq, dk, dv, ...) or a dict. It is passed the options
            that it names, and `out` and `lse` if it names them. PyTorch and JAX functions need none.
        library: "numpy", "torch" or "jax". By default NumPy if there is a backward and no device, else PyTorch.
        device: where PyTorch tensors are put.
        dtypes: those that the function must support. By default all usual ones are tried, and it may refuse some.
        layout: the order of the batch, head, length and size axes, as in "blhd". It may lack "b" and "h".
        head_sizes: those that the function must support. By default several are tried, and it may refuse some.
        length_multiple: every length is a multiple of this.
        names: the function's own names for options, as in `{"scale": "temperature"}`.
        skip: options and features to leave out, such as "dropout", "unequal lengths" or "hard cases".
        strict: whether the hard cases count towards `.ok`.
        seed: of the inputs.
    """
    flag("strict", strict)
    library = library or ("numpy" if backward is not None and device is None else "torch")
    if library not in _DEFAULT_DTYPES:
        raise ValueError(f"library is {library!r}; expected one of {', '.join(_DEFAULT_DTYPES)}")
    if library != "torch" and device is not None:
        raise ValueError(f"device is for PyTorch functions, but library is {library!r}")
    if library == "numpy" and backward is None:
        raise TypeError("a NumPy function needs its backward(dout, q, k, v, ...) too")
    limits = _limits(library, dtypes, head_sizes, length_multiple, skip)

    arrays = Torch(device or "cpu") if library == "torch" else Jax() if library == "jax" else NumPy()
    kernel = Kernel(forward, backward, arrays, checked_layout(layout), names or {})
    sweep = Sweep(kernel, limits, seed)
    hard = HardCases(kernel, sweep.options, length_multiple, any_size=head_sizes is None)
    for base in sweep.bases():
        sweep.run(base)
        if HARD_CASES not in limits.skip:
            hard.run(base)
    not_tried = sweep.not_tried() + ([] if HARD_CASES in limits.skip else hard.not_tried())
    return Report(sweep.findings(), sweep.diagnoses(), sweep.failures, hard.results(), not_tried, kernel.calls, strict)


def _limits(library: str, dtypes: Any, head_sizes: Any, multiple: Any, skip: Any) -> Limits:
    skipped = frozenset(_several(skip))
    if unknown := skipped.difference(_SKIPPABLE):
        raise ValueError(f"skip has {sorted(unknown)}; expected some of {', '.join(_SKIPPABLE)}")
    tried = tuple(map(_dtype, _several(_DEFAULT_DTYPES[library] if dtypes is None else dtypes)))
    if head_sizes is not None:
        head_sizes = tuple(_count("head_sizes", size, MAX_HEAD_SIZE) for size in _several(head_sizes))
    if not tried or head_sizes == ():
        raise ValueError("dtypes and head_sizes cannot be empty; None tries the usual ones")
    return Limits(tried, dtypes is not None, head_sizes, _count("length_multiple", multiple, MAX_MULTIPLE), skipped)


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | type) else [value]


def _dtype(dtype: Any) -> np.dtype:
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in FLOAT_DTYPES:
        raise ValueError(f"dtypes has {dtype!r}; expected some of {', '.join(FLOAT_DTYPES)}")
    return np.dtype(name)


def _count(name: str, value: Any, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 1 <= value <= most:
        raise ValueError(f"{name} has {value!r}; expected a whole number from 1 to {most:,}")
    return int(value)


def checked_layout(layout: Any) -> str:
    axes = str(layout).lower().translate(str.maketrans("st", "ll", "(), "))
    if len(set(axes)) < len(axes) or not {"l", "d"} <= set(axes) <= set("bhld"):
        raise ValueError(f"layout is {layout!r}; expected an order of b, h, l and d, such as 'blhd' or 'ld'")
    return axes
