"""Real machine code for GPUs that are not here. The interpreter is chosen at import, so a child process compiles."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.ahead_of_time import SHARED_MEMORY

PRODUCT_KERNELS = {"attend", "query_gradients", "key_gradients", "bias_gradients"}
# The architecture, dtype, head size, options and length of each call.
EVERY_KERNEL = [(80, "float16", 64, "each kernel", 256), (89, "bfloat16", 256, "each kernel", 256)]
EVERY_KERNEL += [(90, "bfloat16", 64, "everything", 256)]
TARGET = (90, "bfloat16", 128, "causal", 256)
SIZES_OF_ONE = (89, "float32", 1, "causal", 1)  # Triton makes constants of the integers that are 1
TF32 = (89, "tf32", 1, "causal", 1)
CALLS = [*EVERY_KERNEL, TARGET, SIZES_OF_ONE, TF32]


@pytest.fixture(scope="module")
def reports():
    program = f"import json, tests.gpu.ahead_of_time as a; print(json.dumps([a.compile_call(*c) for c in {CALLS}]))"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", program], cwd=root, env=environment)
    return dict(zip(CALLS, json.loads(output), strict=True))


def test_kernels_use_tensor_cores_and_fit_in_shared_memory(reports):
    for call in EVERY_KERNEL:
        assert {report["kernel"] for report in reports[call]} == PRODUCT_KERNELS | {"hash_tokens", "find_spans"}
    for call in *EVERY_KERNEL, TARGET:
        for report in reports[call]:
            assert report["shared"] <= SHARED_MEMORY[call[0]], (call, report)
            if report["kernel"] in PRODUCT_KERNELS:
                assert report["tensor_cores"] == ("wgmma.mma_async" if call[0] == 90 else "mma.sync"), (call, report)


def test_causal_attention_on_hopper_spills_no_registers_in_its_loops(reports):
    assert [report["spills_in_loops"] for report in reports[TARGET]] == [0, 0, 0]


def test_float32_uses_tensor_cores_only_if_pytorch_allows_tf32(reports):
    assert [report["tensor_cores"] for report in reports[SIZES_OF_ONE]] == [None] * 3
    assert [report["tensor_cores"] for report in reports[TF32]] == ["mma.sync"] * 3
