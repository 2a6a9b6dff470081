"""The fused kernels for NVIDIA GPUs, in Triton. They take PyTorch tensors."""

from attngrad.extras import require

require("torch", "backend 'triton'")
require("triton", "attention on CUDA tensors")

from attngrad.gpu.passes import backward, forward, unserved  # noqa: E402

__all__ = ["backward", "forward", "unserved"]
