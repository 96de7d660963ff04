"""Says whether this machine can confine a process, and imports the bindings only where it can."""

import sys
from functools import cache

from opgauge.records.errors import OpgaugeError

# Before this version of Landlock, a confined process could empty any file that it may read.
LEAST_LANDLOCK_ABI = 3


class CannotConfine(OpgaugeError):
    """This is raised where the sandbox is asked for and the machine cannot provide it."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{REFUSAL}{reason}")


REFUSAL = "this machine cannot confine a kernel: "


@cache
def missing_support() -> str | None:
    """What the machine lacks. If it lacks nothing, the rules are now worked out, and every later fork has them."""
    if sys.platform != "linux":
        return "the sandbox needs Linux"
    from py_landlock import LandlockError, get_abi_version

    try:
        if (abi := get_abi_version()) < LEAST_LANDLOCK_ABI:
            return f"its Landlock is version {abi}, and the sandbox needs version {LEAST_LANDLOCK_ABI} (Linux 6.2)"
    except (LandlockError, OSError) as error:
        return f"the sandbox needs Landlock, which Linux has had since 5.13 and gVisor lacks ({error})"
    try:
        from opgauge.sandbox.syscalls import filters

        filters()
    except (RuntimeError, OSError) as error:
        return f"the sandbox needs libseccomp 2.5, which Debian has in libseccomp2 ({error})"
    from opgauge.sandbox.files import readable_paths

    readable_paths()
    return None
