"""Sees to it that a kernel that takes all memory gets an error, or at worst is the one that the system kills."""

import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from opgauge.runtimes.runtime import Runtime


def cap_memory(runtime: Runtime, nbytes: int) -> None:
    """Lets this process take `nbytes` more of the host's memory."""
    if sys.platform != "linux":
        return
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    # GPU drivers map far more than they use, so only a run on the host can be capped.
    if runtime.name == "cpu":
        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        limit = psutil.Process().memory_info().data + nbytes
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
