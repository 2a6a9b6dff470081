"""The back ends that run on the CPU, through NumPy and PyTorch."""

from tests.conformance.interfaces import through_numpy, through_torch
from tests.conformance.route import Route

ROUTES = [
    Route("cpu-numpy", through_numpy("cpu")),
    Route("cpu-torch", through_torch("cpu"), share=0.5),
    Route("reference-numpy", through_numpy("reference"), share=0.1, max_scores=2e6),
    Route("reference-torch", through_torch("reference"), share=0.05, max_scores=2e6),
]
