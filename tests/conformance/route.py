"""A route is a back end behind an interface. The suite runs on the `ROUTES` list of every file in routes/."""

import functools
import importlib
import math
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

DTYPES = {"float32": np.float32, "float64": np.float64, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}


@dataclass(frozen=True)
class Route:
    name: str
    # (q, k, v, dout, dlse, options) -> {"out", "dq", "dk", "dv"}, with "lse" unless dlse is None, and "dbias" and
    # "dsinks" if those options are given. NumPy arrays go in and come out; strides are kept where the framework can.
    run: Callable[..., dict[str, np.ndarray]]
    dtypes: tuple[str, ...] = tuple(DTYPES)
    share: float = 1.0  # of the generated cases; the hard cases always run
    max_scores: float = math.inf  # cases with a larger B·H·Lq·Lk are left out
    max_head_size: float = math.inf

    def __call__(self, q, k, v, dout=None, dlse=None, **options):
        """Forward and backward. dout is all ones unless given."""
        if dout is None:
            dout = np.ones((*q.shape[:-1], v.shape[-1]), q.dtype)
        return self.run(q, k, v, dout, dlse, options)


def map_arrays(convert, options):
    """The options with each NumPy array converted, those in a pair of segments too."""

    def converted(value):
        if isinstance(value, tuple):
            return tuple(map(converted, value))
        return convert(value) if isinstance(value, np.ndarray) else value

    return {name: converted(value) for name, value in options.items()}


@functools.cache
def all_routes():
    routes = []
    for file in sorted(Path(__file__).with_name("routes").glob("*.py")):
        try:
            routes += importlib.import_module(f"{__package__}.routes.{file.stem}").ROUTES
        except ModuleNotFoundError as error:
            if error.name != "jax":  # which a GPU machine often lacks
                raise
            warnings.warn(f"the routes of {file.name} are left out: {error}", stacklevel=1)
    return routes


def on_routes(*dtypes, scores=0):
    """Runs a test with each `route` that takes so many scores, and each `dtype` of these (or all) that it serves."""
    chosen = [
        pytest.param(route, np.dtype(DTYPES[dtype]), id=f"{route.name}-{dtype}")
        for route in all_routes()
        for dtype in route.dtypes
        if dtype in (dtypes or DTYPES) and scores <= route.max_scores
    ]
    return pytest.mark.parametrize(("route", "dtype"), chosen)


def on_cases(cases, *dtypes):
    """Runs a test with each `case` and `dtype` on the routes whose share they fall in. Routes vary fastest."""
    chosen = [
        pytest.param(case, np.dtype(DTYPES[dtype]), route, id=f"{route.name}-{dtype}-{case.name}")
        for case in cases
        for dtype in dtypes or DTYPES
        for route in all_routes()
        if dtype in route.dtypes
        and case.shape.scores <= route.max_scores
        and max(case.shape.key_size, case.shape.value_size) <= route.max_head_size
        and zlib.crc32(f"{case.name} {dtype}".encode()) < route.share * 2**32
    ]
    return pytest.mark.parametrize(("case", "dtype", "route"), chosen)
