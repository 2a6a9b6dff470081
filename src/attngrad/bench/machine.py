"""The facts about this machine that a timing is quoted with, and that its targets depend on."""

import platform
import re
from pathlib import Path

import llvmlite.binding as llvm


def cpu_name() -> str:
    """The maker's name for the CPU where the system gives one, and LLVM's for its design."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return f"{model[1] if model else platform.machine()} ({llvm.get_host_cpu_name()})"


def is_amd() -> bool:
    """PyTorch's BLAS takes a slower path on AMD's CPUs than on Intel's, so there is more to gain."""
    return llvm.get_host_cpu_name().startswith("znver")


def bfloat16_is_avx512() -> bool:
    """Whether the CPU's best bfloat16 instructions are those that our kernel uses."""
    features = llvm.get_host_cpu_features()
    return features.get("avx512bf16", False) and not features.get("amx-bf16", False)
