"""Where a kernel runs. Each back end is one file."""

import torch

from opgauge.runtimes.cpu import Cpu
from opgauge.runtimes.cuda import Cuda
from opgauge.runtimes.runtime import Runtime


def open_runtime(device: str | None) -> Runtime:
    """None means the best device there is."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return Cuda() if device == "cuda" else Cpu()
