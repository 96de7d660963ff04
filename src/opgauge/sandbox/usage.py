"""The limits on a confined child, and what it and its descendants use of the machine."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

# An empty file still costs the disk an inode, and the parent the time to count it.
LEAST_FILE_BYTES = 2**16


class Limits(Struct, frozen=True, kw_only=True):
    """What a child and all its descendants may use together."""

    memory_bytes: int
    disk_bytes: int = 2**31
    # Processes and threads. Each numerical library may start a thread for each core.
    tasks: int = 128 + 4 * (os.cpu_count() or 1)


class ProcessGroup:
    """A child and its descendants, none of which can leave its group."""

    def __init__(self, leader: int) -> None:
        self.leader = leader
        self.has_forked = False

    def tasks(self) -> int:
        return sum(_total(pid, "status", "Threads") for pid in self._members())

    def memory_bytes(self, *, enough: int) -> int:
        """Forked processes share pages, which is slow to work out, so that is done only for a sum over `enough`."""
        members = self._members()
        rough = 1024 * sum(_total(pid, "status", "RssAnon|RssShmem|VmSwap") for pid in members)
        if rough <= enough or len(members) == 1:
            return rough
        return 1024 * sum(_total(pid, "smaps_rollup", "Pss_Anon|Pss_Shmem|SwapPss") for pid in members)

    def unnamed_files(self) -> dict[int, int]:
        """The bytes of each open file that is in no folder, such as a deleted one or a memfd, by its inode."""
        found = {}
        for pid in self._members():
            with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
                for each in descriptors:
                    with suppress(OSError):
                        if not (status := each.stat()).st_nlink:
                            found[status.st_ino] = 512 * status.st_blocks
        return found

    def _members(self) -> list[int]:
        if not self.has_forked:
            return [self.leader]
        members = []
        for pid in (int(each.name) for each in os.scandir("/proc") if each.name.isdecimal()):
            with suppress(ProcessLookupError):
                members += [pid] if os.getpgid(pid) == self.leader else []
        return members


def file_sizes(folder: Path) -> Iterator[int]:
    """What each entry below the folder costs the disk. Raises OSError for a path that is too long to follow."""
    folders = [str(folder)]
    while folders:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folders.pop()) as entries:
            for each in entries:
                with suppress(FileNotFoundError):
                    yield max(512 * each.stat(follow_symlinks=False).st_blocks, LEAST_FILE_BYTES)
                    folders += [each.path] if each.is_dir(follow_symlinks=False) else []


def _total(pid: int, file: str, fields: str) -> int:
    """The sum of some fields in one of a process's files, or 0 if it has ended."""
    with suppress(OSError):
        text = Path(f"/proc/{pid}/{file}").read_text(errors="replace")
        return sum(map(int, re.findall(rf"^(?:{fields}):\s+(\d+)", text, re.MULTILINE)))
    return 0
