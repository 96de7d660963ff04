"""What NVIDIA's management library, NVML, says about this machine's GPUs. Asking creates no CUDA context."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from itertools import takewhile
from typing import Any, NamedTuple

MIG_PREFIX = "MIG-"


class ComputeMode(Enum):
    """How many processes a GPU admits at once, as `nvidia-smi --compute-mode` sets it."""

    SHARED = auto()
    EXCLUSIVE = auto()
    PROHIBITED = auto()


class GpuStatus(NamedTuple):
    """The driver's version and one GPU's compute mode. The defaults stand for what NVML cannot tell."""

    driver: str = "unknown"
    compute_mode: ComputeMode = ComputeMode.SHARED


class _Gpu(NamedTuple):
    """A physical GPU. `instances` holds the UUIDs of its MIG instances, and is None if MIG is off."""

    number: str
    uuid: str
    instances: list[str] | None


def visible_gpus() -> list[str]:
    """The CUDA devices that a run may use, each as a value for CUDA_VISIBLE_DEVICES.

    A GPU with MIG on stands for its instances, each of which is a device of its own.
    """
    gpus, chosen = _physical_gpus(), _chosen_names()
    if chosen is None:
        # MIG changes how CUDA numbers the other GPUs too.
        has_mig = any(gpu.instances is not None for gpu in gpus)
        chosen = [(has_mig and gpu.uuid) or gpu.number for gpu in gpus]
    return [device for name in chosen for device in _devices_named(name, gpus)]


def mig_instance(ordinal: int) -> str | None:
    """The UUID of this process's CUDA device of that number, if CUDA_VISIBLE_DEVICES names it as a MIG instance."""
    return next((name for name in (_chosen_names() or [])[ordinal : ordinal + 1] if name.startswith(MIG_PREFIX)), None)


def gpu_status(uuid: str) -> GpuStatus:
    """`uuid` starts with "GPU-" or "MIG-", as NVML writes it."""
    status = GpuStatus()
    with _nvml() as nvml:
        if nvml is not None:
            status = GpuStatus(nvml.nvmlSystemGetDriverVersion())
            modes = {
                nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: ComputeMode.EXCLUSIVE,
                nvml.NVML_COMPUTEMODE_PROHIBITED: ComputeMode.PROHIBITED,
            }
            mode = nvml.nvmlDeviceGetComputeMode(nvml.nvmlDeviceGetHandleByUUID(uuid))
            status = GpuStatus(status.driver, modes.get(mode, ComputeMode.SHARED))
    return status


def _chosen_names() -> list[str] | None:
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return None
    # CUDA reads up to the first entry that names nothing.
    return list(takewhile(lambda name: name and not name.startswith("-"), map(str.strip, chosen.split(","))))


def _devices_named(name: str, gpus: list[_Gpu]) -> list[str]:
    for gpu in gpus:
        # CUDA takes the start of a UUID for the whole.
        if gpu.instances is not None and (name == gpu.number or gpu.uuid.startswith(name)):
            return gpu.instances
    return [name]


def _physical_gpus() -> list[_Gpu]:
    gpus: list[_Gpu] = []
    with _nvml() as nvml:
        if nvml is not None:
            gpus = [_physical_gpu(nvml, number) for number in range(nvml.nvmlDeviceGetCount())]
    return gpus


def _physical_gpu(nvml: Any, number: int) -> _Gpu:
    uuid, instances = "", None
    # NVML raises for a GPU that has no MIG, and for one that is broken. The worker that opens that one will say why.
    with suppress(nvml.NVMLError):
        handle = nvml.nvmlDeviceGetHandleByIndex(number)
        uuid = nvml.nvmlDeviceGetUUID(handle)
        current_mode, _ = nvml.nvmlDeviceGetMigMode(handle)
        if current_mode == nvml.NVML_DEVICE_MIG_ENABLE:
            instances = []
            for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                # Not every index holds an instance.
                with suppress(nvml.NVMLError):
                    instances.append(nvml.nvmlDeviceGetUUID(nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index)))
    return _Gpu(str(number), uuid, instances)


@contextmanager
def _nvml() -> Iterator[Any]:
    """Yields the `pynvml` module, ready for use, or None without a driver. An error of NVML's ends the block early.

    NVML is shut down afterwards, because its state does not survive a fork.
    """
    # The import takes tens of milliseconds, which commands that start no workers should not pay.
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield None
        return
    with suppress(pynvml.NVMLError):
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()
