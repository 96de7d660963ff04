"""Noticing a throttled clock and another program, against a stand-in for NVML's functions and on a GPU."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
from support import judge, relu_trace, runtime

import opgauge
from opgauge.host import disturbances
from opgauge.host.disturbances import DisturbanceWatch, Roster, count_others

LONG_S = 1e6


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """The stand-in's state, with a `watch` on it."""
    state = SimpleNamespace(reasons=0, clock=1980, pids=[os.getpid()])
    functions = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: state,
        "nvmlDeviceGetCurrentClocksEventReasons": lambda gpu: gpu.reasons,
        "nvmlDeviceGetClockInfo": lambda gpu, clock: gpu.clock,
        "nvmlDeviceGetMaxClockInfo": lambda gpu, clock: 1980,
        "nvmlDeviceGetComputeRunningProcesses": lambda gpu: [SimpleNamespace(pid=pid) for pid in gpu.pids],
    }
    for name, function in functions.items():
        monkeypatch.setattr(pynvml, name, function)
    state.watch = DisturbanceWatch("GPU-ab")
    state.watch.enrol(tmp_path / "roster", os.getpid())
    return state


@pytest.mark.parametrize(
    ("reason", "clock", "cause"),
    [
        ("SwPowerCap", 1410, "power cap"),
        ("SwThermalSlowdown", 1410, "temperature"),
        ("HwThermalSlowdown", 1410, "temperature"),
        ("HwSlowdown", 1410, "hardware slowdown"),
        ("HwPowerBrakeSlowdown", 1410, "power supply"),
        ("SwPowerCap", 1965, None),
        ("GpuIdle", 345, None),
        ("ApplicationsClocksSetting", 1410, None),
    ],
)
def test_throttling(gpu, reason, clock, cause):
    gpu.reasons, gpu.clock = getattr(pynvml, f"nvmlClocksEventReason{reason}"), clock
    warning = gpu.watch.warnings(LONG_S).get("throttled")
    assert warning is None if cause is None else cause in warning and "1,410 of its 1,980 MHz" in warning


@pytest.mark.parametrize(
    ("listed", "others"),
    [([1, 2], 0), ([1, 9], 1), ([901, 902, 903], 0), ([901, 902, 903, 904], 1), ([0, 0, 0, 0, 0], 2), ([], 0)],
)
def test_other_processes_are_found_by_their_ids_or_else_by_their_number(listed, others):
    assert count_others(listed, {1, 2, 3}, pid=1) == others


def test_another_worker_is_not_another_program_for_as_long_as_it_exists(gpu, tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as worker:
        gpu.pids.append(worker.pid)
        assert "1 other process had" in gpu.watch.warnings(LONG_S)["shared"]
        Roster(tmp_path / "roster").add(worker.pid)
        assert gpu.watch.warnings(LONG_S) == {}
    assert "shared" in gpu.watch.warnings(LONG_S)
    assert [each.name for each in (tmp_path / "roster").iterdir()] == [str(os.getpid())]


def test_a_roster_is_never_kept_through_a_link(tmp_path):
    (tmp_path / "roster").symlink_to(tmp_path)
    with pytest.raises(PermissionError):
        Roster(tmp_path / "roster")


def test_nvml_is_asked_only_as_often_as_the_samples_pay_for(gpu, monkeypatch):
    ticks = iter(range(99))
    monkeypatch.setattr(disturbances, "time", SimpleNamespace(perf_counter=lambda: next(ticks) * 0.001))
    assert gpu.watch.warnings(0) == {}
    gpu.reasons, gpu.clock = pynvml.nvmlClocksEventReasonSwPowerCap, 900
    assert [list(gpu.watch.warnings(0.04)) for _ in range(4)] == [[], [], ["throttled"], ["throttled"]]


def test_a_question_that_nvml_refuses_costs_no_other_answer(gpu, monkeypatch):
    def refuse(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", refuse)
    gpu.pids.append(1)
    assert list(gpu.watch.warnings(LONG_S)) == ["shared"]


def test_a_disturbance_is_a_warning_on_the_result(gpu, monkeypatch):
    monkeypatch.setattr(runtime("cpu"), "disturbances", gpu.watch.warnings)
    gpu.reasons, gpu.clock = pynvml.nvmlClocksEventReasonSwPowerCap, 900
    outcome = judge("aten.relu.default", "((T([4], f32),), {})", timing=True)
    assert (outcome.status, list(outcome.warnings), bool(outcome.timing)) == ("passed", ["throttled"], True)


@pytest.mark.gpu
def test_a_real_program_is_noticed_and_the_runs_own_workers_are_not(tmp_path):
    cases = opgauge.load_cases(relu_trace(tmp_path, 6))

    def most_others():
        results = opgauge.run(
            cases, kernels="aten", device="cuda", workers=2, edge=False, rerun=True, out=tmp_path / "r"
        )
        return max(int(each.warnings.get("shared", "0").split()[0]) for each in results)

    # The tests' own process may have the GPU open.
    assert (before := most_others()) <= 1
    program = "import sys, torch; torch.ones(1, device='cuda'); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert most_others() == before + 1
