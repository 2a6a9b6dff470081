"""Number formats, matrix products and elementary functions.

Kernels are compiled without automatic fused multiply-adds. With them, `product * scale - largest` would not be 0 for
the largest score, and a huge score would overflow. Those that are safe are written out as `tl.fma`.
"""

import numpy as np
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOWEST = tl.constexpr(float(np.finfo(np.float32).min))
LOG2_E = tl.constexpr(float(np.log2(np.e)))


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest value of `dtype`."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter would truncate
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(dtype)
    return rounded


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Any float as float32. Finite values stay finite, so that float64's lowest is a bias and hides nothing."""
    if x.dtype == tl.float64:
        x = tl.where(tl.abs(x) < float("inf"), tl.minimum(tl.maximum(x, LOWEST), -LOWEST), x)
    return x.to(tl.float32)


@triton.jit
def matmul(a: tl.tensor, b: tl.tensor, total: tl.tensor | None, tf32: tl.constexpr) -> tl.tensor:
    """total + a @ b, summed in float32."""
    if INTERPRETED:
        # It would multiply the bits of bfloat16 as integers. It would also sum q·k and k·q in different orders,
        # where a GPU does not, and the backward pass relies on meeting the forward pass's scores again.
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        result = (tl.dot(a, b, out_dtype=tl.float64) + (0 if total is None else total)).to(tl.float32)
    else:
        result = tl.dot(a, b, total, input_precision="tf32" if tf32 else "ieee")
    return result


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit
def tanh(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Accurate enough for inputs of `dtype`."""
    if dtype == tl.bfloat16 and not INTERPRETED:  # one instruction, good to 11 bits
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        # Near 0 the formula in exp cancels, so a Padé approximant takes over. They share one division.
        size, square = tl.abs(x), x * x
        small, decay = size < 0.625, tl.exp2(size * (-2 * LOG2_E))
        above = tl.where(small, size * square * tl.fma(square, 14.0, 315.0), 2 * decay)
        below = tl.where(small, tl.fma(square, tl.fma(square, 15.0, 420.0), 945.0), 1 + decay)
        result = tl.where(small, size, 1.0) - above / below
        result = tl.where(x < 0, -result, result)
    return result
