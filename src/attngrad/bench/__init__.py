"""Times attention beside its peers and the machine's limit. `attngrad bench` prints what this measures."""

from attngrad.bench.cases import Case
from attngrad.bench.groups import GROUPS, select
from attngrad.bench.machine import cpu_name
from attngrad.bench.measurement import Measurement, installed_peers, matrix_product_gflops, measure
from attngrad.bench.timing import Timings, interleaved

__all__ = [
    "GROUPS",
    "Case",
    "Measurement",
    "Timings",
    "cpu_name",
    "installed_peers",
    "interleaved",
    "matrix_product_gflops",
    "measure",
    "select",
]
