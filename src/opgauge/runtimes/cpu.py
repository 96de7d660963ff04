"""The host's processor."""

import platform
import re
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

from opgauge.model.job import Environment
from opgauge.runtimes.runtime import Reading, Runtime, Stopwatch, Work, software_details


class Cpu(Runtime):
    name = "cpu"
    device = torch.device("cpu")
    launches = False

    def environment(self) -> Environment:
        details = software_details() | {
            "threads": str(torch.get_num_threads()),
            "matmul_precision": torch.get_float32_matmul_precision(),
        }
        return Environment(device=self.name, hardware=_processor(), timer="wall clock, warm cache", details=details)

    def stopwatch(self) -> Stopwatch:
        return WallClock()

    def free_bytes(self) -> int:
        return psutil.virtual_memory().available

    def synchronize(self) -> None:
        """Calls on the host return only when their work is done."""


class WallClock(Stopwatch):
    def time(self, prepare: Callable[[], Work]) -> Reading:
        work = prepare()
        start = time.perf_counter_ns()
        outputs = work()
        return Reading(max(time.perf_counter_ns() - start, 1) / 1e9, lambda: outputs)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)", info.read_text(), re.MULTILINE) if info.exists() else None
    return named[1] if named else platform.machine()
