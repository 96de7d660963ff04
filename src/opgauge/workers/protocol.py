"""What a supervisor and its worker say to each other, on a socket that kernels' output never touches."""

from msgspec import Struct, msgpack

from opgauge.model.job import Environment, Job, Phase
from opgauge.model.result import Outcome

# While timing, a worker repeats its phase no more often than this: each message wakes the parent.
HEARTBEAT_S = 0.5


class Setup(Struct, frozen=True, kw_only=True):
    """A worker's first message. Workers that share a device share its `lock` file."""

    device: str | None
    workers: int
    lock: str


class Ready(Struct, tag=True):
    environment: Environment


class Refused(Struct, tag=True):
    message: str


class Entered(Struct, tag=True):
    phase: Phase


class Derived(Struct, tag=True):
    """An edge case's arguments, sent before the kernel gets a chance to crash on them."""

    args: str


class Finished(Struct, tag=True):
    outcome: Outcome
    spoiled: bool


Report = Ready | Refused | Entered | Derived | Finished

encode = msgpack.encode
decode_setup = msgpack.Decoder(Setup).decode
decode_job = msgpack.Decoder(Job).decode
decode_report = msgpack.Decoder(Report).decode
