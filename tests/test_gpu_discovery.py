"""Finding GPUs, their MIG instances and their compute modes, against a stand-in for NVML's functions."""

from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace

import pynvml
import pytest
import torch

import opgauge
from opgauge.host.gpus import ComputeMode, GpuStatus, gpu_status, visible_gpus
from opgauge.runtimes.cuda import Cuda
from opgauge.workers import placement, process
from opgauge.workers.options import WorkerOptions


@dataclass
class Gpu:
    uuid: str
    mode: int = pynvml.NVML_COMPUTEMODE_DEFAULT
    # The MIG instances by their index. None if the GPU cannot do MIG.
    instances: dict[int, "Gpu"] | None = None
    is_lost: bool = False


def split(uuid, *names):
    """Its instances have every other index."""
    return Gpu(uuid, instances={2 * at + 1: Gpu(name) for at, name in enumerate(names)})


@pytest.fixture
def machine(monkeypatch):
    """The list of the stand-in's GPUs, for a test to fill. NVML must end up shut down."""
    gpus, sessions = [], []

    def found(value, error):
        assert sessions, "NVML is not initialised"
        if value is None:
            raise pynvml.NVMLError(error)
        return value

    def by_uuid(uuid):
        every = [each for gpu in gpus for each in (gpu, *(gpu.instances or {}).values())]
        return found(next((each for each in every if each.uuid == uuid), None), pynvml.NVML_ERROR_NOT_FOUND)

    functions = {
        "nvmlInit": lambda: sessions.append(1),
        "nvmlShutdown": sessions.pop,
        "nvmlSystemGetDriverVersion": lambda: "580.65.06",
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": lambda at: found(
            None if gpus[at].is_lost else gpus[at], pynvml.NVML_ERROR_GPU_IS_LOST
        ),
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetUUID": lambda gpu: gpu.uuid,
        "nvmlDeviceGetComputeMode": lambda gpu: gpu.mode,
        "nvmlDeviceGetMigMode": lambda gpu: found(
            None if gpu.instances is None else [1, 1], pynvml.NVML_ERROR_NOT_SUPPORTED
        ),
        "nvmlDeviceGetMaxMigDeviceCount": lambda gpu: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda gpu, at: found(
            gpu.instances.get(at), pynvml.NVML_ERROR_NOT_FOUND
        ),
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield gpus
    assert not sessions


@pytest.mark.parametrize(
    ("chosen", "names"), [("2, 0", ["2", "0"]), ("GPU-ab,-1,3", ["GPU-ab"]), ("", []), (None, ["0", "1", "2"])]
)
def test_visible_gpus(machine, monkeypatch, chosen, names):
    machine += [Gpu("GPU-ab"), Gpu("GPU-cd", is_lost=True), Gpu("GPU-ef")]
    if chosen is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert visible_gpus() == names


@pytest.mark.parametrize(
    ("chosen", "names"),
    [
        (None, ["MIG-1", "MIG-2", "GPU-cd"]),
        ("0", ["MIG-1", "MIG-2"]),
        ("GPU-c,GPU-a", ["GPU-c", "MIG-1", "MIG-2"]),
        ("MIG-2", ["MIG-2"]),
    ],
)
def test_each_mig_instance_is_a_device(machine, monkeypatch, chosen, names):
    machine += [split("GPU-ab", "MIG-1", "MIG-2"), Gpu("GPU-cd"), split("GPU-ef")]
    if chosen is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert visible_gpus() == names


@pytest.mark.parametrize("names", [["MIG-1"], ["MIG-1", "MIG-2"]])
def test_each_mig_instance_gets_its_own_workers(machine, names):
    machine.append(split("GPU-ab", *names))
    with placement.start_workers(WorkerOptions(device="cuda", workers=1, timeout=9, warm_cache=False), None) as devices:
        assert [device.name for device in devices] == [f"GPU {name}" for name in names]


def test_without_a_driver_there_is_no_gpu(machine, monkeypatch):
    def refuse():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    machine.append(Gpu("GPU-ab"))
    monkeypatch.setattr(pynvml, "nvmlInit", refuse)
    assert (visible_gpus(), gpu_status("GPU-ab")) == ([], GpuStatus("unknown", ComputeMode.SHARED))


def test_the_drivers_version_is_known_even_if_the_gpu_is_not(machine):
    assert gpu_status("GPU-ab") == GpuStatus("580.65.06", ComputeMode.SHARED)


@pytest.fixture
def cuda(monkeypatch):
    """Opens the CUDA runtime as if PyTorch saw the GPU with the UUID `ab`."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="ab"))
    return Cuda


def test_the_runtime_follows_the_compute_mode(machine, cuda):
    machine += [Gpu("GPU-cd", pynvml.NVML_COMPUTEMODE_PROHIBITED), gpu := Gpu("GPU-ab")]
    assert (cuda().is_exclusive, cuda().serial) == (False, "ab")
    gpu.mode = pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    assert cuda().is_exclusive
    gpu.mode = pynvml.NVML_COMPUTEMODE_PROHIBITED
    with pytest.raises(opgauge.OpgaugeError, match="compute mode is `prohibited`"):
        cuda()


def test_mig_instances_do_not_share_a_lock(machine, cuda, monkeypatch):
    machine.append(split("GPU-ab", "MIG-1", "MIG-2"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-2")
    assert cuda().serial == "MIG-2"


def test_an_exclusive_device_gets_one_worker_and_a_warning(monkeypatch, caplog):
    """The workers are real, and their CPU claims to be exclusive."""
    claim = "from opgauge.runtimes.cpu import Cpu; Cpu.is_exclusive = True; from opgauge.workers.launcher"
    monkeypatch.setattr(process, "_LAUNCH", process._LAUNCH.replace("from opgauge.workers.launcher", claim))
    with closing(placement.LocalWorkers(WorkerOptions(device="cpu", workers=2, timeout=9, warm_cache=False))) as device:
        assert device.open()[1] == 1
    assert "exclusive-process compute mode, so it gets one worker and not 2" in caplog.text


@pytest.mark.gpu
def test_nvml_knows_the_gpu_by_the_uuid_that_pytorch_gives():
    runtime = Cuda()
    pynvml.nvmlInit()
    try:
        assert runtime.environment().details["driver"] == pynvml.nvmlSystemGetDriverVersion()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{runtime.serial}")
        assert pynvml.nvmlDeviceGetName(handle) == runtime.environment().hardware
    finally:
        pynvml.nvmlShutdown()
