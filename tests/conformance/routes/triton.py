"""The Triton kernels. A GPU compiles them for each new set of options and the interpreter is slow, so by default
they take a share of the generated cases. TRITON_SHARE=1 gives them all."""

import importlib.util
import math
import os

from tests.conformance.interfaces import through_torch
from tests.conformance.route import Route

ROUTES = []
if importlib.util.find_spec("triton"):  # it is built for Linux only
    from tests.gpu.device import DEVICE

    on_gpu = DEVICE == "cuda"
    run = through_torch(None if on_gpu else "triton", DEVICE)  # CUDA tensors must find their own way
    share, max_scores = float(os.environ.get("TRITON_SHARE", 0.02)), math.inf if on_gpu else 400_000
    ROUTES = [Route("triton", run, ("float32", "bfloat16", "float16"), share, max_scores)]
