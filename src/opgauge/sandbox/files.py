"""The files that confined code may use, which Landlock enforces."""

import os
import shutil
import sys
import tempfile
from functools import cache
from pathlib import Path

from py_landlock import AccessFs, Landlock

_READ_FILE = AccessFs.READ_FILE | AccessFs.EXECUTE
_READ = _READ_FILE | AccessFs.READ_DIR
_WRITE_FILE = AccessFs.WRITE_FILE | AccessFs.TRUNCATE
_OWN = ~(AccessFs.MAKE_CHAR | AccessFs.MAKE_BLOCK | AccessFs.MAKE_SOCK | AccessFs.IOCTL_DEV)

# Only these parts of an installation prefix count, since /usr/src or a virtual environment's root may hold a project.
_PREFIX_PARTS = ("bin", "sbin", "lib*", "include", "share", "targets", "nvvm", "*-linux-gnu", "pyvenv.cfg")
_SYSTEM = (
    "etc/alternatives etc/ld.so.* etc/localtime etc/nsswitch.conf etc/os-release etc/passwd etc/group "
    "proc/cpuinfo proc/meminfo proc/stat proc/devices proc/modules proc/version proc/filesystems proc/driver/nvidia "
    "proc/sys/vm sys/devices sys/bus/pci sys/module sys/fs/cgroup sys/kernel/mm dev/random dev/urandom "
    "usr/local/cuda* usr/local/nvidia"
)
_SEARCH_PATHS = ("LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "CUDA_HOME", "CUDA_PATH")


@cache
def readable_paths() -> list[Path]:
    """The system's programs and libraries, Python with its installed packages, the compilers, and opgauge itself."""
    compilers = (shutil.which(each) for each in (os.environ.get("CC", "gcc"), os.environ.get("CXX", "c++"), "nvcc"))
    prefixes = {"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix}
    prefixes |= {str(Path(each).resolve().parents[1]) for each in compilers if each}
    found = [path for prefix in prefixes for part in _PREFIX_PARTS for path in Path(prefix).glob(part)]
    found += [path for pattern in _SYSTEM.split() for path in Path("/").glob(pattern)]
    found += [Path(each) for name in _SEARCH_PATHS for each in os.environ.get(name, "").split(os.pathsep)]
    # The import path also has the user's own folders, which hold no installed package.
    found += [Path(each) for each in sys.path if any(Path(each).glob("*.dist-info"))]
    private = [Path.home().resolve(), Path.cwd(), Path(tempfile.gettempdir()).resolve()]
    resolved = {each.resolve() for each in found if each.is_absolute() and each.exists()}
    shared = [path for path in resolved if not any(each.is_relative_to(path) for each in private)]
    return [*shared, Path(__file__).resolve().parents[1]]


def restrict_files(home: Path, *, uses_gpu: bool) -> None:
    """Limits this process and all that it starts. They can write only in `home`."""
    rules = Landlock(strict=False)
    for path in readable_paths():
        rules.add_path_rule(path, access=_READ if path.is_dir() else _READ_FILE)
    rules.add_path_rule(home, access=_OWN)
    rules.add_path_rule("/dev/null", "/dev/zero", access=AccessFs.READ_FILE | _WRITE_FILE)
    rules.add_path_rule("/proc/self", access=_READ)
    # A rule holds for an inode, and /proc makes new ones for folders that nothing has open.
    os.open("/proc/self/task", os.O_PATH)
    if uses_gpu:
        # CUDA fails to start unless it can name its threads.
        rules.add_path_rule("/proc/self/task", access=_WRITE_FILE)
        rules.add_path_rule(*Path("/dev").glob("nvidia*"), access=AccessFs.READ_FILE | _WRITE_FILE | AccessFs.IOCTL_DEV)
    rules.apply()
