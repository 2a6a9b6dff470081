"""The fused CPU kernels."""

from attngrad.cpu.passes import backward, forward

__all__ = ["backward", "forward"]
