"""The runtime for kernels that run on the host's processor."""

import ctypes
import itertools
import os
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch

from opgauge.host.limits import HostLimits
from opgauge.records.job import Environment
from opgauge.runtimes.runtime import Reading, Runtime, Stopwatch, Work, software_details

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc keeps up to this much freed memory for reuse.
KEPT_FREE_BYTES = 2**30
# Blocks up to this size are reused. It is the most that glibc allows.
LARGEST_REUSED_BYTES = 2**25


class Cpu(Runtime):
    """The host's processor, timed by the wall clock with warm caches."""

    name = "cpu"
    device = torch.device("cpu")
    launches = False

    def __init__(self) -> None:
        self._host = HostLimits()
        # By default, earlier jobs decide whether glibc reuses a block or maps new pages, which can double a time.
        if platform.libc_ver()[0] == "glibc":
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_TRIM_THRESHOLD, KEPT_FREE_BYTES)
            libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_REUSED_BYTES)

    def environment(self) -> Environment:
        details = software_details() | {
            "threads": str(torch.get_num_threads()),
            "matmul_precision": torch.get_float32_matmul_precision(),
        }
        return Environment(device=self.name, hardware=processor_name(), timer="wall clock, warm cache", details=details)

    def stopwatch(self) -> Stopwatch:
        return WallClock()

    def free_bytes(self) -> int:
        return self._host.free_bytes()

    def peak_bytes(self, work: Work) -> int:
        """PyTorch's CPU allocator keeps no statistics, but it reports each block to the profiler."""
        # It would print a line each time that it starts or stops.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            work()
        events = (each for each in profile.kineto_results.events() if each.name() == "[memory]")
        changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
        return max(itertools.accumulate(changes, initial=0))

    def synchronize(self) -> None:
        """Calls on the host return only when their work is done."""


class WallClock(Stopwatch):
    """A stopwatch for work that is done when its call returns."""

    def time(self, prepare: Callable[[], Work]) -> Reading:
        work = prepare()
        start = time.perf_counter_ns()
        outputs = work()
        return Reading(max(time.perf_counter_ns() - start, 1) / 1e9, lambda: outputs)


def processor_name() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return named[1] if named else platform.machine()
