"""The messages between a supervisor and its worker. They travel on a socket that kernels' output never touches.

The supervisor sends a `Setup`, and then one order at a time. The worker answers each with any number of
`PhaseStarted`, `Paused` and `EdgeArguments`, and then with one last report.
"""

from msgspec import Struct, msgpack

from opgauge.records.job import Cause, Environment, Job, Phase
from opgauge.records.result import Outcome
from opgauge.records.timers import TimingMethod

# While it times, a worker repeats its phase no more often than this, because each message wakes the parent.
HEARTBEAT_S = 0.5


class Setup(Struct, frozen=True, kw_only=True):
    """The first message to a worker, which says what device to open and how it is shared."""

    device: str | None
    # The only GPU that the worker may see, as CUDA_VISIBLE_DEVICES names it.
    gpu: str | None
    # How many workers share the device.
    workers: int
    # If false, the worker lowers that number to what suits the device. An exclusive device gets one in any case.
    is_exact: bool
    method: TimingMethod
    # The path of the lock that those workers share, unless the device has a lock of its own.
    lock: str
    # Where it writes its kernel's snapshot. The supervisor removes that folder when the worker has ended.
    scratch: str = ""
    # With the sandbox, the launcher has only the variables that a kernel may see, and the worker gets the rest here.
    environment: dict[bytes, bytes] = {}


class JudgeJob(Struct, frozen=True, tag=True):
    """An order to judge a job. With `may_defer`, the worker may check it now and time it later."""

    job: Job
    may_defer: bool
    # Whether the device's other workers have all been stopped.
    is_alone: bool = False


class ConfirmSkip(Struct, frozen=True, tag=True):
    """An order to judge a job with the baseline in its kernel's place. The kernel's code is not loaded."""

    job: Job
    is_alone: bool = False


class TimeNextJob(Struct, frozen=True, tag=True):
    """An order to time the job that has been deferred longest."""


class Ready(Struct, tag=True):
    """A report that the worker has opened its device, with the number of workers and the lock that it chose."""

    environment: Environment
    workers: int
    lock: str


class SetupFailed(Struct, tag=True):
    """A report that the device cannot be used, with a message for the user."""

    message: str


class PhaseStarted(Struct, tag=True):
    """A report of what the worker does next, which decides the time limit and who is blamed for a crash."""

    phase: Phase


class Paused(Struct, tag=True):
    """A report that the kernel has been stopped so that other workers can time, or that this `is_over`."""

    is_over: bool


class EdgeArguments(Struct, tag=True):
    """A report of an edge case's arguments, sent before the kernel has a chance to crash on them."""

    args: str


class TimingDeferred(Struct, tag=True):
    """A report that the job has passed its checks, and waits in the worker to be timed."""

    # If true, all the deferred jobs must be timed before the worker gets another.
    is_timing_due: bool


class AttemptEnded(Struct, tag=True):
    """A report of a job's outcome. From `cause`, the retry policy decides whether that outcome is final."""

    outcome: Outcome
    cause: Cause | None
    # As in `TimingDeferred`.
    is_timing_due: bool


Order = JudgeJob | ConfirmSkip | TimeNextJob
Report = Ready | SetupFailed | PhaseStarted | Paused | EdgeArguments | TimingDeferred | AttemptEnded

encode = msgpack.encode
decode_setup = msgpack.Decoder(Setup).decode
decode_order = msgpack.Decoder(Order).decode
decode_report = msgpack.Decoder(Report).decode
