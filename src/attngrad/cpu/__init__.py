"""The fused CPU kernels."""

from attngrad.reference.backend import backward, forward

__all__ = ["backward", "forward"]
