"""A job: a case, a kernel and settings."""

import hashlib
from enum import StrEnum, auto
from functools import cached_property

import msgspec
from msgspec import Struct

from opgauge.records.case import Case
from opgauge.records.kernel import Kernel
from opgauge.records.result import Outcome

# Raise this with any change that can alter a verdict or a time, so that resumed runs judge again.
JUDGE_VERSION = 18
HUGE_EDGES = ("far_offsets", "huge")
# The value of --edge that asks for the search alone. Its batches are the edge cases `search-1`, `search-2` and so on.
SEARCH = "search"
# A batch of a search ends once its calls have taken this many workers down.
MOST_CRASHES = 5


class Settings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a job is judged. Each of these can change its result."""

    seed: int
    timing: bool
    # Whether to note the outputs' largest errors, which takes another pass over them.
    errors: bool = False
    # The factor by which the allowance for floating-point error is scaled.
    tolerance: float = 1.0
    # Whether a right kernel is `delegated` if its work ran in PyTorch's stock operators.
    own_kernels: bool = False


class Environment(Struct, frozen=True, kw_only=True, dict=True):
    """What a result depends on besides its job. `details` holds versions and precision flags."""

    device: str
    hardware: str
    timer: str
    details: dict[str, str]

    @cached_property
    def described(self) -> dict[str, str]:
        """As a result gives it, beside its own `device` and `hardware`."""
        return {"timer": self.timer, **self.details}


class Search(Struct, frozen=True, kw_only=True):
    """One job's share of the search: `calls` generated calls, as batch number `batch` of `batches`, from 0."""

    batch: int
    batches: int
    calls: int
    # The forms of the operator's recorded calls. A kernel may decline a call of any other form.
    outlines: tuple[str, ...]
    # Calls that took an earlier worker down, each with its outcome. Only an order to a worker has any.
    crashes: tuple[tuple[str, Outcome], ...] = ()


class Cutting(StrEnum):
    """When a recorded case is judged in pieces. The last two are for another attempt, after the whole has failed."""

    IF_TOO_LARGE = auto()
    ALWAYS = auto()
    # The baseline does not get the whole case either, so it is not timed.
    BASELINE_TOO = auto()


class Job(Struct, frozen=True, kw_only=True):
    """One kernel to judge on one case. It is plain data, so it can be sent to any worker."""

    case: Case
    kernel: Kernel
    settings: Settings
    # What to judge in the case's place: an edge case's name, a batch's name, or a generated call's argument text.
    edge: str | None = None
    search: Search | None = None
    cutting: Cutting = Cutting.IF_TOO_LARGE

    @property
    def is_generated_call(self) -> bool:
        return self.edge is not None and self.edge.startswith("(")

    @property
    def weight(self) -> int:
        """About how many plain jobs' work it is."""
        return self.search.calls if self.search else 1

    @property
    def is_called_once(self) -> bool:
        """A built-in peer is not suspected of caching, and a huge case has no room for a second reference."""
        return self.kernel.is_peer or self.edge in HUGE_EDGES

    def key(self, environment: Environment) -> str:
        """Jobs with one key have one result, so a stored one need not be judged again."""
        case, kernel = self.case, self.kernel
        identity = (
            JUDGE_VERSION,
            case.id,
            case.args,
            case.metric_bytes,
            case.metric_flops,
            case.expected,
            kernel.name,
            kernel.function,
            kernel.digest,
        )
        content = msgspec.json.encode((identity, self.edge, self.search, self.settings, environment), order="sorted")
        return hashlib.sha256(content).hexdigest()[:32]


class Phase(StrEnum):
    """What a worker is doing, so that a crash or a hang is blamed on the right party."""

    WAITING = "waiting for the device"
    BUILDING = "building the kernel"
    IMPORT = "importing the kernel"
    REFERENCE = "making the inputs, the baseline and the oracle"
    KERNEL = "running the kernel"
    TUNING = "running the kernel's autotuner"
    COMPARE = "checking the kernel's outputs"
    TIMING = "timing the kernel"


LOADING = (Phase.BUILDING, Phase.IMPORT)


class Cause(StrEnum):
    """Why an attempt at a job may have harmed its worker, or may end otherwise on another try."""

    UNMET_NEED = "the kernel declares a need that is not met"
    TOO_LARGE = "the case needs more memory than is free"
    OUT_OF_MEMORY = "an allocation failed"
    DEVICE_FAULT = "the device's context broke"
    LOAD_FAILED = "the kernel did not build or import"
    CAPTURE_FAILED = "a CUDA graph's capture broke off"
    TAMPERED = "the kernel patched the judge"
    INTERRUPTED = "the kernel raised SystemExit or KeyboardInterrupt"
    WORKER_DIED = "the worker died"
    TIMED_OUT = "the worker ran out of time"
