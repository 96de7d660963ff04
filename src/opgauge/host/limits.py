"""The cores and the memory that this process may use, given its cgroups.

In a container or a batch job, the system still reports the whole machine. The real limits are in cgroup files, and
may be set on the process's own group or on any ancestor of it. Both cgroup v1 and v2 are read.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

OWN_PROCESS = Path("/proc/self")
# Version 1 writes "no limit" as a number near 2^63.
_NO_LIMIT_FROM = 2**62


class _MemoryLimit(NamedTuple):
    """A cgroup that limits memory, and that limit."""

    group: Path
    nbytes: int

    def free_bytes(self) -> int:
        """The room under the limit. Cached files count as free, since the system drops them to make room."""
        used = _number(self.group / "memory.current") or _number(self.group / "memory.usage_in_bytes") or 0
        statistics = _memory_statistics(self.group)
        # In version 1, only the `total_` figures include the groups below.
        names = ("active_file", "inactive_file")
        cached = sum(statistics.get(f"total_{name}", statistics.get(name, 0)) for name in names)
        return max(self.nbytes - used + cached, 0)


class HostLimits:
    """The limits on this process. Each is read once, when it is first needed, but the memory in use is read anew."""

    @cached_property
    def cpu_quota(self) -> int | None:
        """How many threads can run all the time without being throttled, or None if there is no quota."""
        quotas = [cores for group in _groups("cpu") if (cores := _cpu_quota(group)) is not None]
        return max(int(min(quotas)), 1) if quotas else None

    def cores(self) -> int:
        """How many cores this process may run on, or its CPU quota if that is less."""
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(allowed, self.cpu_quota or allowed)

    def free_bytes(self) -> int:
        """How much more memory this process can take before the machine, or one of its cgroups, runs out."""
        return min([psutil.virtual_memory().available, *(limit.free_bytes() for limit in self._memory_limits)])

    @cached_property
    def _memory_limits(self) -> list[_MemoryLimit]:
        limits = (_MemoryLimit(group, _memory_limit(group)) for group in _groups("memory"))
        return [limit for limit in limits if limit.nbytes < _NO_LIMIT_FROM]


def _cpu_quota(group: Path) -> float | None:
    """The group's quota, in cores."""
    words = _read(group / "cpu.max").split()
    quota, period = words or (_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us"))
    return int(quota) / int(period) if quota.isdecimal() else None


def _memory_limit(group: Path) -> int:
    # Past `memory.high` a process is not killed, but it is slowed so much that no time would mean anything.
    limits = [_number(group / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
    # Version 1 also gives the tightest limit among the ancestors, even those that a container cannot see.
    limits.append(_memory_statistics(group).get("hierarchical_memory_limit"))
    return min((limit for limit in limits if limit is not None), default=_NO_LIMIT_FROM)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its visible ancestors, in each hierarchy that may have `controller`."""
    own: dict[str, PurePosixPath] = {}
    for line in _read(OWN_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(OWN_PROCESS / "mountinfo").splitlines():
        fields = line.split(" ")
        kind, _, options = fields[-3:]
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            # A container may have only a part of the hierarchy mounted, from `root` down.
            root, mount_point = map(_unescape, fields[3:5])
            if own[kind].is_relative_to(root):
                below = own[kind].relative_to(root)
                yield from (Path(mount_point, each) for each in (below, *below.parents))


def _unescape(field: str) -> str:
    """mountinfo writes a space or a backslash as an octal escape."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _memory_statistics(group: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, _read(group / "memory.stat").splitlines())}


def _number(file: Path) -> int | None:
    text = _read(file)
    return int(text) if text.isdecimal() else None


def _read(file: Path) -> str:
    """The file's text, or nothing where it is absent, as most of these files are on any one system."""
    with suppress(OSError):
        return os.fsdecode(file.read_bytes()).strip()
    return ""
