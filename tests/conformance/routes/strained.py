"""The CPU kernel on more threads than a case needs, and on arrays next to memory that it must not touch."""

import sys

from tests.conformance.route import Route, map_arrays
from tests.cpu.harness import CPU, fenced, on_threads


def _crowded(*arguments):
    with on_threads(5):
        return CPU.run(*arguments)


def _fenced(q, k, v, dout, dlse, options):
    for at_end in False, True:
        arrays = {"q": q, "k": k, "v": v, "dout": dout, "dlse": dlse} | options
        moved = map_arrays(lambda array, at_end=at_end: fenced(array, at_end), arrays)
        results = CPU.run(*(moved.pop(name) for name in ("q", "k", "v", "dout", "dlse")), moved)
    return results


ROUTES = [Route("cpu-crowded", _crowded, ("float32", "bfloat16"), share=0.3, max_scores=2e6)]
if sys.platform != "win32":
    ROUTES.append(Route("cpu-fenced", _fenced, ("float32", "bfloat16"), share=0.6, max_scores=2e6))
