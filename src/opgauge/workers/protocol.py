"""What a supervisor and its worker say to each other, on a socket that kernels' output never touches."""

from msgspec import Struct, msgpack

from opgauge.records.job import Environment, Job, Phase
from opgauge.records.result import Outcome

# While timing, a worker repeats its phase no more often than this: each message wakes the parent.
HEARTBEAT_S = 0.5


class Setup(Struct, frozen=True, kw_only=True):
    """A worker's first message. Workers that share a device share its `lock`, unless the device has its own."""

    device: str | None
    # The only GPU that it may see.
    gpu: str | None
    workers: int
    # If not, the worker lowers that number to what suits the device.
    is_exact: bool
    warm_cache: bool
    lock: str


class Judge(Struct, frozen=True, tag=True):
    job: Job
    may_defer: bool


class TimeNext(Struct, frozen=True, tag=True):
    """Finish the job that has been deferred longest."""


class Ready(Struct, tag=True):
    environment: Environment
    workers: int
    lock: str


class Refused(Struct, tag=True):
    message: str


class Entered(Struct, tag=True):
    phase: Phase


class Derived(Struct, tag=True):
    """An edge case's arguments, sent before the kernel gets a chance to crash on them."""

    args: str


class Deferred(Struct, tag=True):
    """The job passed its checks and waits to be timed. Once `due`, all that wait must be timed before any other."""

    due: bool


class Finished(Struct, tag=True):
    outcome: Outcome
    spoiled: bool
    # It ran short of memory while other workers were using some.
    crowded: bool
    due: bool


Report = Ready | Refused | Entered | Derived | Deferred | Finished

encode = msgpack.encode
decode_setup = msgpack.Decoder(Setup).decode
decode_order = msgpack.Decoder(Judge | TimeNext).decode
decode_report = msgpack.Decoder(Report).decode
