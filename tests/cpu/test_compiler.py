import shutil
from pathlib import Path

import pytest

import attngrad
from attngrad.cpu import host
from tests.cpu.harness import run_python

KERNEL = """
from typing import NamedTuple
import numpy as np
from attngrad.cpu.compiler import compiled
from attngrad.cpu.ir.tile import pointer_at
from attngrad.cpu.kernel import launch
from callee import answer

class Plan(NamedTuple):
    target: int

@compiled
def ask(plan, like):
    pointer_at(plan.target, like)[0] = answer()

result = np.zeros(1)
launch(ask, Plan(result.ctypes.data), result.dtype, 1)
print(result[0])
"""
CALLEE = "from attngrad.cpu.compiler import compiled\n@compiled\ndef answer():\n    return {}\n"


def test_the_cache_of_an_install_that_cannot_be_written(tmp_path):
    """It goes to the user's folder, is reused, notices an edit to a callee, and is done without if need be."""
    shutil.copytree(Path(attngrad.__file__).parent, tmp_path / "attngrad", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "attngrad/cpu/__pycache__").touch()  # a file in the folder's place stops even root
    (tmp_path / "main.py").write_text(KERNEL)

    def run(number, home):
        (tmp_path / "callee.py").write_text(CALLEE.format(number))
        result = run_python(
            "-B", str(tmp_path / "main.py"), HOME=str(home), XDG_CACHE_HOME=str(home), NUMBA_CACHE_DIR=""
        )
        assert float(result.stdout) == number
        return "compiling the float64 ask kernel" in result.stderr

    home, no_folder = tmp_path / "home", tmp_path / "main.py"
    assert [run(1, home), run(1, home), run(2, home), run(2, no_folder)] == [True, False, True, True]


@pytest.mark.skipif("+avx2" not in host.FEATURES.split(","), reason="this CPU cannot run the AVX2 code")
def test_the_avx2_code_conforms():
    script = """
import ml_dtypes, numpy as np
import attngrad
from attngrad.cpu import host
from tests.conformance.cases import random_case
from tests.conformance.judge import check_case

def route(q, k, v, dout, dlse=None, **options):
    (out, lse), saved = attngrad.attention_forward(q, k, v, return_lse=True, **options)
    grads = attngrad.attention_backward(dout, saved, dlse=dlse)._asdict()
    results = {"out": out, "lse": None if dlse is None else lse} | {f"d{name}": grads[name] for name in grads}
    return {name: result for name, result in results.items() if result is not None}

assert (host.REGISTER_BYTES, host.REGISTERS, host.HAS_BFLOAT16_DOT) == (32, 16, False)
for number in range(90):
    check_case(random_case(number), (np.float32, ml_dtypes.bfloat16, np.float16)[number % 3], route)
"""
    run_python("-c", script, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+f16c")


@pytest.mark.skipif(not host.IS_X86, reason="only x86 can lack them")
def test_half_precision_without_conversion_instructions():
    script = """
import numpy as np
from tests.cpu.test_kernel import test_half_precision_converts_as_numpy_does as check
check(np.float16)
"""
    run_python("-c", script, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")
