"""This package holds the runtimes. A runtime is the judge's interface to one kind of device: CPU, CUDA or WebGPU."""

import os
from importlib.util import find_spec

import torch

from opgauge.host.limits import HostLimits
from opgauge.records.errors import OpgaugeError, missing_extra
from opgauge.records.timers import TimingMethod
from opgauge.runtimes.cpu import Cpu, processor_name
from opgauge.runtimes.cuda import Cuda
from opgauge.runtimes.runtime import Runtime


def open_runtime(device: str | None, method: TimingMethod | None = None) -> Runtime:
    """Prepares this process to judge on a device. None means CUDA if there is a GPU, and otherwise the CPU.

    `method` matters only to CUDA, since each of the other runtimes has one timer and never flushes a cache.
    """
    _keep_threads_within_quota()
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if method is not None:
        method.require_device(device)
    if device == "webgpu":
        if find_spec("wgpu") is None:
            raise OpgaugeError(missing_extra("--device webgpu", "webgpu"))
        from opgauge.runtimes.webgpu.runtime import WebGpu

        return WebGpu()
    return Cuda(method) if device == "cuda" else Cpu()


def hardware_name(device: str) -> str:
    """The name that results give to the hardware of "cpu" or "cuda". Unlike `open_runtime`, it changes nothing."""
    return torch.cuda.get_device_name() if device == "cuda" else processor_name()


def _keep_threads_within_quota() -> None:
    """PyTorch starts a thread for each core, and a CPU quota would then pause them all in the middle of a sample."""
    is_users_choice = any(os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"))
    quota = HostLimits().cpu_quota
    if not is_users_choice and quota is not None and quota < torch.get_num_threads():
        torch.set_num_threads(quota)
