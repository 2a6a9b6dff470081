"""The Triton kernels. A GPU compiles them for each new set of options and the interpreter is slow, so by default
they take a share of the generated cases. TRITON_SHARE=1 gives them all."""

import math
import os

from tests.conformance.interfaces import through_torch
from tests.conformance.route import Route
from tests.gpu.device import DEVICE

ROUTES = [
    Route(
        "triton",
        through_torch("triton", DEVICE),
        dtypes=("float32", "bfloat16", "float16"),
        share=float(os.environ.get("TRITON_SHARE", 0.02)),
        max_scores=math.inf if DEVICE == "cuda" else 400_000,
    )
]
