"""These are the two calls that kernels make in a programmatic dependent launch (PDL).

PDL lets a kernel start while the one ahead of it in the stream, the primary, is still running. That hides the second
launch's latency. The dependent kernel is launched with `Launch(..., pdl=True)`. Both calls do nothing if `PDL` is
false.
"""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def launch_dependents(PDL: tl.constexpr) -> None:
    """Lets the dependent kernel start. The primary calls this."""
    if PDL:
        cuda.gdc_launch_dependents()


@triton.jit
def wait_for_primary(PDL: tl.constexpr) -> None:
    """Waits until the primary has ended and its writes are visible. The dependent kernel calls this."""
    if PDL:
        cuda.gdc_wait()
