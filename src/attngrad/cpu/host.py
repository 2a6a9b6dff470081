"""The processor that Numba compiles for, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES may override."""

import platform

import numba
from numba.core.codegen import get_host_cpu_features

FEATURES: str = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
_enabled = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
REGISTER_BYTES = 64 if "avx512f" in _enabled else 32 if "avx" in _enabled else 16
REGISTERS = 32 if "avx512f" in _enabled or IS_ARM else 16
HAS_BFLOAT16_DOT = "avx512bf16" in _enabled and "avx512f" in _enabled
HAS_FLOAT16_CONVERSION = "f16c" in _enabled or IS_ARM

LANES = max(REGISTER_BYTES // 4, 8)  # numbers in a vector of any dtype; LLVM splits one that spans registers
