"""Compiles the kernels for GPUs that are not here, and prints what the compiler made of each as a line of JSON.

    python -m tests.gpu.ahead_of_time --architectures 90 --head-sizes 64 128 --variants plain causal

The real passes run, on a driver that starts nothing, so these are the very kernels that a GPU would get.
"""

import argparse
import itertools
import json
import re
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import attngrad
from attngrad.gpu import launch, passes

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


def variant_options(name, heads, length, dtype):
    ids = torch.zeros(2, length, dtype=torch.int64)
    dropout = {"dropout": 0.1, "seed": 0}
    variants = {
        "plain": {},
        "causal": {"causal": True},
        "padding": {"causal": True, "key_mask": ids == 0},
        "packing": {"causal": True, "segments": ids},
        "mask": {"mask": torch.ones(length, length, dtype=torch.bool)},
        "bias": {"bias": torch.zeros(1, heads, length, length, dtype=dtype, requires_grad=True)},
        "dropout+window": {"window": (128, 0)} | dropout,
        "dropout+packing": {"causal": True, "segments": ids} | dropout,
        "dropout+softcap": {"causal": True, "softcap": 30.0} | dropout,
        "rest": {"alibi": torch.ones(heads), "sinks": torch.ones(heads, requires_grad=True), "q_offset": ids},
    }
    variants["each kernel"] = variants["bias"] | variants["dropout+packing"]
    variants["everything"] = {option: value for options in variants.values() for option, value in options.items()}
    return variants[name]


class AbsentGPU:
    """As much of a Triton driver as launching needs."""

    def __init__(self, architecture):
        self.architecture = architecture
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": SHARED_MEMORY[architecture]},
            load_binary=lambda *_: (0, 0, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # Triton caches kernels by device

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        return lambda *arguments: None


def spills_in_loops(assembly):
    """The instructions that move spilled registers within an innermost loop."""
    jumps = [(assembly.find(f"\n{jump[1]}:"), jump.end()) for jump in re.finditer(r"BRA\b.*?(LBB\d+)", assembly)]
    loops = [(top, end) for top, end in jumps if top < end]
    innermost = [(top, end) for top, end in loops if not any(top < inner < end for _, inner in loops)]
    return sum(len(re.findall(r"\b(?:LDL|STL)\b", assembly[top:end])) for top, end in innermost)


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    spilled = int(re.search(r"STACK:(\d+)", usage)[1])
    instruction = re.search(r"\b(wgmma\.mma_async|tcgen05\.mma|mma\.sync)", kernel.asm["ptx"])
    return {
        "kernel": kernel.name,
        "tensor_cores": instruction and instruction[0],
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": spilled,  # bytes a thread
        "spills_in_loops": spills_in_loops(kernel.asm["sass"]) if spilled else 0,
    }


def compile_call(architecture, dtype, head_size, variant, length, heads=4):
    """A report on each kernel that a forward and backward pass launch, and on those that did not fit."""
    reports, real_start = [], launch._start

    def start(kernel, programs, *arguments, **options):
        try:
            compiled = real_start(kernel, programs, *arguments, **options)
        except triton.OutOfResources as error:
            reports.append({"kernel": kernel.__name__, "fits": False, "shared": error.required})
            raise
        reports.append(describe(compiled) | {"fits": True})

    triton.runtime.driver.set_active(AbsentGPU(architecture))
    torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
    dtype = getattr(torch, dtype.replace("tf32", "float32"))
    q, k, v = (torch.zeros(2, heads, length, head_size, dtype=dtype, requires_grad=True) for _ in range(3))
    with (
        mock.patch.object(launch, "architecture", return_value=architecture),
        mock.patch.object(launch, "_start", start),
        mock.patch.object(passes, "_on_device", nullcontext),
    ):
        out = attngrad.attention(q, k, v, backend="triton", **variant_options(variant, heads, length, dtype))
        out.backward(out)
    return reports


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--architectures", nargs="+", type=int, default=[80, 89, 90], choices=SHARED_MEMORY)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"], help="tf32 is float32 with TF32 allowed")
    parser.add_argument("--head-sizes", nargs="+", type=int, default=[64, 128])
    parser.add_argument("--variants", nargs="+", default=["causal"])
    parser.add_argument("--length", type=int, default=256)
    arguments = parser.parse_args()
    if triton.knobs.runtime.interpret:
        sys.exit("unset TRITON_INTERPRET: the interpreter compiles nothing")
    for call in itertools.product(arguments.architectures, arguments.dtypes, arguments.head_sizes, arguments.variants):
        for report in compile_call(*call, arguments.length):
            print(json.dumps({"call": call} | report), flush=True)


if __name__ == "__main__":
    main()
