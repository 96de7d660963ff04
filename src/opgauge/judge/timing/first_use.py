"""Uses once all that a measurement launches, while the worker still shares its device.

CUDA loads each of PyTorch's kernels at its first use. A worker's first measurement would otherwise do that while the
other workers wait for the device.
"""

from functools import cache

import torch

from opgauge.judge.accuracy.compare import all_same_bits
from opgauge.judge.inputs.layout import copy_bits
from opgauge.judge.timing.shelf import poison
from opgauge.runtimes.runtime import Runtime


@cache
def load_timing_kernels(runtime: Runtime) -> None:
    if not (runtime.launches and runtime.has_slow_waits):
        return
    one, other, third, _ = torch.zeros(4, 64, device=runtime.device)
    copy_bits([one, other], [third, third])
    poison(torch.cat([one, other]).neg_())
    all_same_bits([(one, other), (one, third)])
    runtime.stopwatch().time(lambda: runtime.stream(64, reads=True))
    runtime.synchronize()
    runtime.rest_timer()
