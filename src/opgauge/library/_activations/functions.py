"""These are activation functions on float32 tiles, each with its derivative. The compiler drops whichever is unused."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# GELU's tanh approximation is x * sigmoid(LINEAR * x + CUBIC * x^3). LINEAR is twice the root of 2 / pi.
LINEAR = tl.constexpr(1.5957691216057308)
CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _sigmoid(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The exponent is never positive, so nothing overflows, and the derivative needs no subtraction that cancels."""
    decay = tl.exp2(tl.abs(x) * -LOG2_E)
    larger = 1 / (1 + decay)
    smaller = decay * larger
    return tl.where(x < 0, smaller, larger), smaller * larger


@triton.jit
def silu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    share, slope = _sigmoid(x)
    return x * share, share + x * slope


@triton.jit
def gelu_tanh(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    square = x * x
    share, slope = _sigmoid(x * (LINEAR + CUBIC * square))
    return x * share, share + x * slope * (LINEAR + 3 * CUBIC * square)
