"""Where a kernel runs."""

from importlib.util import find_spec

import torch

from opgauge.records.errors import OpgaugeError, missing_extra
from opgauge.runtimes.cpu import Cpu, processor_name
from opgauge.runtimes.cuda import Cuda
from opgauge.runtimes.runtime import Runtime


def open_runtime(device: str | None, *, warm_cache: bool = False) -> Runtime:
    """None means the best device there is. Only CUDA's cache is ever cold."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "webgpu":
        if find_spec("wgpu") is None:
            raise OpgaugeError(missing_extra("--device webgpu", "webgpu"))
        from opgauge.runtimes.webgpu.runtime import WebGpu

        return WebGpu()
    return Cuda(warm_cache=warm_cache) if device == "cuda" else Cpu()


def hardware_name(device: str) -> str:
    """As results name it, for "cpu" or "cuda", without preparing this process for timing."""
    return torch.cuda.get_device_name() if device == "cuda" else processor_name()
