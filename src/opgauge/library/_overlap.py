"""The two ends of a launch that starts before the one ahead of it has ended. See `Launch`'s `follows`."""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def let_next_start(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        cuda.gdc_launch_dependents()


@triton.jit
def wait_for_previous(OVERLAP: tl.constexpr) -> None:
    if OVERLAP:
        cuda.gdc_wait()
