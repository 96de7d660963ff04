"""What can spoil a GPU's times from outside: a clock that is throttled, and another program. NVML tells of both."""

import os
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from stat import S_ISDIR
from typing import Any

import psutil

# By their bits in NVML's reasons for a lower clock. The others are settings, or only say that the GPU is idle.
THROTTLING = {0x4: "its power cap", 0x8: "a hardware slowdown", 0x60: "its temperature", 0x80: "its power supply"}
# NVML gives a reason for the smallest dip, which changes no verdict.
FULL_CLOCK_SHARE = 0.95
# Each of NVML's answers may take this share of the time that is spent on samples.
ASKING_SHARE = 0.01


def throttling(reasons: int, clock_mhz: int, highest_mhz: int) -> str | None:
    causes = [cause for bits, cause in THROTTLING.items() if reasons & bits]
    if not causes or clock_mhz >= FULL_CLOCK_SHARE * highest_mhz:
        return None
    return f"the GPU was held to {clock_mhz:,} of its {highest_mhz:,} MHz by {' and '.join(causes)}"


def count_others(listed: Sequence[int], own: Collection[int], pid: int) -> int:
    """How many of the processes that NVML has `listed` are not in `own`. The caller, `pid`, is one that it lists.

    In a container NVML may give the host's ids for them, and then only their number says anything.
    """
    return len(set(listed) - set(own)) if pid in listed else max(len(listed) - len(own), 0)


class Roster:
    """The processes of all of one user's runs that use a device. Each has a file in `folder`, named by its id.

    A process counts for as long as it exists, since the driver lists one that was killed until it has cleaned up.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        if not S_ISDIR((found := folder.lstat()).st_mode) or found.st_uid != os.getuid():
            raise PermissionError(f"{folder} is not this user's folder")
        self._folder = folder

    def add(self, pid: int) -> None:
        (self._folder / str(pid)).touch()

    def pids(self) -> set[int]:
        named = {int(each.name) for each in self._folder.iterdir() if each.name.isdecimal()}
        gone = {pid for pid in named if not psutil.pid_exists(pid)}
        for pid in gone:
            (self._folder / str(pid)).unlink(missing_ok=True)
        return named - gone


class _Rationed:
    """A question that is asked again only once enough time has been spent on samples to pay for its last answer."""

    def __init__(self, ask: Callable[[], str | None]) -> None:
        self._ask, self._owed_s = ask, 0.0
        self._answer: str | None = None

    def answer(self, sampled_s: float) -> str | None:
        self._owed_s -= sampled_s * ASKING_SHARE
        if self._owed_s <= 0:
            began, self._answer = time.perf_counter(), None
            # Not every GPU, driver or container can answer, and that must never cost a result.
            with suppress(Exception):
                self._answer = self._ask()
            self._owed_s = time.perf_counter() - began
        return self._answer


class DisturbanceWatch:
    """A watch on the GPU with this UUID, for a process that uses it and never forks to use NVML again."""

    def __init__(self, uuid: str) -> None:
        import pynvml

        self._nvml: Any = pynvml
        self._roster: Roster | None = None
        self._questions: dict[str, _Rationed] = {}
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
            self._questions = {"throttled": _Rationed(self._throttling), "shared": _Rationed(self._sharing)}

    def enrol(self, folder: Path, pid: int) -> None:
        """Notes that a process is opgauge's own. Without a roster, other programs go unnoticed."""
        with suppress(OSError):
            (roster := Roster(folder)).add(pid)
            self._roster = roster

    def warnings(self, sampled_s: float) -> dict[str, str]:
        """By kind, what is amiss. `sampled_s` is how long the samples since the last call took."""
        return {kind: text for kind, question in self._questions.items() if (text := question.answer(sampled_s))}

    def _throttling(self) -> str | None:
        nvml, gpu = self._nvml, self._gpu
        if not (reasons := nvml.nvmlDeviceGetCurrentClocksEventReasons(gpu)) & sum(THROTTLING):
            return None
        reads = (nvml.nvmlDeviceGetClockInfo, nvml.nvmlDeviceGetMaxClockInfo)
        return throttling(reasons, *(read(gpu, nvml.NVML_CLOCK_SM) for read in reads))

    def _sharing(self) -> str | None:
        if self._roster is None:
            return None
        # A worker may start or end meanwhile.
        own = self._roster.pids()
        listed = [each.pid for each in self._nvml.nvmlDeviceGetComputeRunningProcesses(self._gpu)]
        if not (others := count_others(listed, own | self._roster.pids(), os.getpid())):
            return None
        return f"{others} other process{'' if others == 1 else 'es'} had the GPU open, and may have slowed its calls"
