"""The first compile, a start from the cache, and the memory of one long head. Each is measured in a new process."""

import os
import subprocess
import sys
import tempfile

_FIRST_CALL = """
import time
import numba, numpy as np
import attngrad
x = np.ones((2, 300, 32), "{dtype}")
start = time.perf_counter()
attngrad.attention_backward(*attngrad.attention_forward(x, x, x))
print(f"{{time.perf_counter() - start:.1f}} s")
"""

_LONG_HEAD = """
import resource, sys
import numpy as np
import attngrad

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6

def both_passes(length):
    q, k, v, dout = np.random.default_rng(0).standard_normal((4, length, 64), np.float32)
    attngrad.attention_backward(dout, attngrad.attention_forward(q, k, v, causal=True, dropout=0.1)[1])

both_passes(512)
before = peak()
both_passes(32_768)
print(f"{peak() - before:.0f} MB, inputs and results included; {peak():.0f} MB with Python and Numba")
"""


def main():
    with tempfile.TemporaryDirectory() as cache:

        def report(title, script):
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, check=True)
            print(f"{title}: {result.stdout.decode().strip()}")

        for dtype in "float32", "float64":
            report(f"{dtype}, compiling both passes", _FIRST_CALL.format(dtype=dtype))
            report(f"{dtype}, from the cache", _FIRST_CALL.format(dtype=dtype))
        report("one head of length 32,768", _LONG_HEAD)


if __name__ == "__main__":
    main()
