"""This package holds the runtimes. A runtime is the judge's interface to one kind of device: CPU, CUDA or WebGPU."""

import os
from importlib.util import find_spec

import torch

from opgauge.host.limits import HostLimits
from opgauge.records.errors import OpgaugeError, missing_extra
from opgauge.runtimes.cpu import Cpu, processor_name
from opgauge.runtimes.cuda import Cuda
from opgauge.runtimes.runtime import Runtime


def open_runtime(device: str | None, *, warm_cache: bool = False) -> Runtime:
    """Prepares this process to judge on a device. None means CUDA if there is a GPU, and otherwise the CPU.

    `warm_cache` matters only to CUDA, since the other runtimes never flush a cache.
    """
    _keep_threads_within_quota()
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "webgpu":
        if find_spec("wgpu") is None:
            raise OpgaugeError(missing_extra("--device webgpu", "webgpu"))
        from opgauge.runtimes.webgpu.runtime import WebGpu

        return WebGpu()
    return Cuda(warm_cache=warm_cache) if device == "cuda" else Cpu()


def hardware_name(device: str) -> str:
    """The name that results give to the hardware of "cpu" or "cuda". Unlike `open_runtime`, it changes nothing."""
    return torch.cuda.get_device_name() if device == "cuda" else processor_name()


def _keep_threads_within_quota() -> None:
    """PyTorch starts a thread for each core, and a CPU quota would then pause them all in the middle of a sample."""
    is_users_choice = any(os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"))
    quota = HostLimits().cpu_quota
    if not is_users_choice and quota is not None and quota < torch.get_num_threads():
        torch.set_num_threads(quota)
