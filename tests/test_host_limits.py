"""CPU quotas and memory limits, against cgroup files in a temporary folder."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from opgauge.host import limits
from opgauge.host.limits import HostLimits
from opgauge.runtimes import open_runtime
from opgauge.workers import local
from opgauge.workers.options import WorkerOptions

GIB = 2**30
V1_NO_LIMIT = 9223372036854771712


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Lays out the cgroups of a process on a machine with 64 cores and 500 GiB free."""
    monkeypatch.setattr(limits, "OWN_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))

    def lay_out(version, files, own="/job/step", root="/"):
        top = f"{tmp_path}/cgroup\\040fs"
        mounts = [f"30 1 0:9 {root} {top} rw shared:9 - cgroup2 cgroup2 rw,nsdelegate"]
        memberships = [f"0::{own}"]
        if version == 1:
            controllers = ("cpuset", "cpu,cpuacct", "memory")
            mounts += [f"31 1 0:9 {root} {top}/{each} rw - cgroup cgroup rw,{each}" for each in controllers]
            memberships = [f"4:memory:{own}", f"3:cpu,cpuacct:{own}", "2:cpuset:/elsewhere", "0::/"]
        (tmp_path / "mountinfo").write_text("\n".join(["1 0 8:1 / / rw - ext4 /dev/sda1 rw", *mounts, ""]))
        (tmp_path / "cgroup").write_text("\n".join([*memberships, ""]))
        for name, text in files.items():
            (file := tmp_path / "cgroup fs" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{text}\n")

    return lay_out


def v1_quota(group, microseconds):
    return {f"cpu,cpuacct/{group}/cpu.cfs_quota_us": microseconds, f"cpu,cpuacct/{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("version", "files", "cores"),
    [
        (2, {"job/step/cpu.max": "max 100000"}, 64),
        (2, {"job/step/cpu.max": "225000 50000"}, 4),
        (2, {"job/step/cpu.max": "50000 100000"}, 1),
        (2, {"job/step/cpu.max": "9900000 100000"}, 64),
        (2, {"job/step/cpu.max": "800000 100000", "job/cpu.max": "300000 100000", "other/cpu.max": "1000 100000"}, 3),
        (1, v1_quota("job/step", -1), 64),
        (1, v1_quota("job/step", -1) | v1_quota("job", 600000), 6),
    ],
)
def test_the_tightest_quota_sets_the_cores(cgroups, version, files, cores):
    cgroups(version, files)
    assert HostLimits().cores() == cores


@pytest.mark.parametrize(
    ("version", "files", "free_gib"),
    [
        (2, {"job/step/memory.max": "max", "job/step/memory.current": GIB}, 500),
        (2, {"job/step/memory.max": 900 * GIB, "job/step/memory.current": GIB}, 500),
        (2, {"job/step/memory.max": "max", "job/step/memory.high": 8 * GIB, "job/step/memory.current": GIB}, 7),
        (2, {"job/step/memory.high": GIB, "job/step/memory.current": 2 * GIB}, 0),
        (2, {"job/step/memory.max": 8 * GIB, "job/memory.max": 16 * GIB, "job/memory.current": 14 * GIB}, 2),
        (
            2,
            {
                "job/memory.max": 8 * GIB,
                "job/memory.current": 8 * GIB,
                "job/memory.stat": f"anon {3 * GIB}\nactive_file {GIB}\ninactive_file {4 * GIB}",
            },
            5,
        ),
        (1, {"memory/job/step/memory.limit_in_bytes": V1_NO_LIMIT}, 500),
        (
            1,
            {
                "memory/job/step/memory.limit_in_bytes": V1_NO_LIMIT,
                "memory/job/memory.limit_in_bytes": 8 * GIB,
                "memory/job/memory.usage_in_bytes": 6 * GIB,
                "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
            },
            3,
        ),
        (1, {"memory/job/step/memory.stat": f"hierarchical_memory_limit {4 * GIB}"}, 4),
    ],
)
def test_the_fullest_group_sets_the_free_memory(cgroups, version, files, free_gib):
    cgroups(version, files)
    assert HostLimits().free_bytes() == free_gib * GIB


@pytest.mark.parametrize(("own", "root"), [("/", "/"), ("/docker/ab", "/docker/ab"), ("/a\\x2db", "/a\\134x2db")])
def test_a_container_sees_its_own_group_at_the_top(cgroups, own, root):
    cgroups(2, {"cpu.max": "200000 100000"}, own=own, root=root)
    assert HostLimits().cores() == 2


def test_a_system_without_cgroups_has_the_whole_machine(cgroups):
    assert (HostLimits().cores(), HostLimits().free_bytes()) == (64, 500 * GIB)


@pytest.mark.parametrize(
    ("files", "devices", "workers"),
    [
        ({}, 1, 16),
        ({"job/cpu.max": "600000 100000"}, 1, 6),
        ({"job/cpu.max": "600000 100000"}, 2, 3),
        ({"job/memory.max": 13 * GIB}, 1, 4),
        ({"job/memory.max": GIB}, 1, 1),
    ],
)
def test_a_gpus_workers_keep_within_the_limits(cgroups, tmp_path, monkeypatch, files, devices, workers):
    cgroups(2, files)
    monkeypatch.setattr(local, "NVIDIA_DRIVER", tmp_path)
    options = WorkerOptions(device="cuda", workers=None, timeout=9, warm_cache=False)
    assert local._default_workers(options, devices) == workers


@pytest.mark.parametrize(("chosen", "threads"), [("", "2"), ("8", "8")])
def test_the_cpu_runtime_keeps_within_the_limits(cgroups, monkeypatch, chosen, threads):
    """A number of threads that the user chose stands."""
    cgroups(2, {"job/cpu.max": "200000 100000", "job/memory.max": 8 * GIB, "job/memory.current": GIB})
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(8)
    try:
        runtime = open_runtime("cpu")
        assert (runtime.environment().details["threads"], runtime.free_bytes()) == (threads, 7 * GIB)
    finally:
        torch.set_num_threads(before)
    cgroups(2, {"job/memory.current": 3 * GIB})
    assert runtime.free_bytes() == 5 * GIB
