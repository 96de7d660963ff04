"""What judging a job found."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, structs

from opgauge.records.errors import OpgaugeError

Status = Literal["passed", "wrong", "error", "crashed", "timeout", "delegated", "declined", "skipped"]
Verdict = Literal["faster", "slower", "same", "unclear"]
Bottleneck = Literal["memory", "compute", "launch"]

FAILED: frozenset[Status] = frozenset({"wrong", "error", "crashed", "timeout"})


class Element(Struct, frozen=True, kw_only=True):
    """The worst element of a wrong tensor. JSON has no infinity or NaN, so those are strings."""

    tensor: str
    index: tuple[int, ...]
    actual: int | float | str
    expected: int | float | str
    allowance: float


class Timing(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Median times in seconds, and the raw samples behind them. docs/reference/results.md defines each field."""

    kernel_s: float
    baseline_s: float | None
    floor_s: float
    speedup: float | None
    verdict: Verdict | None
    nbytes: int
    samples: dict[str, list[float]]
    # The rest are optional, since early run folders lack them.
    speedup_low: float | None = None
    speedup_high: float | None = None
    kernel_host_s: float | None = None
    baseline_host_s: float | None = None
    compile_s: float | None = None
    launches_nothing: bool = False
    flops: int | None = None
    memory_s: float | None = None
    compute_s: float | None = None
    bound: Bottleneck | None = None
    # The most memory that a call held beyond its inputs. It is measured only for a definition.
    kernel_peak_bytes: int | None = None
    baseline_peak_bytes: int | None = None

    @property
    def gb_per_s(self) -> float | None:
        return self.nbytes / self.kernel_s / 1e9 if self.nbytes else None

    @property
    def tflop_per_s(self) -> float | None:
        return self.flops / self.kernel_s / 1e12 if self.flops else None

    @property
    def peak_memory_share(self) -> float | None:
        if self.kernel_peak_bytes is None or not self.baseline_peak_bytes:
            return None
        return self.kernel_peak_bytes / self.baseline_peak_bytes

    @property
    def over_floor(self) -> float | None:
        """None where no byte has to move: there the hardware sets no limit."""
        return self.kernel_s / self.floor_s if self.nbytes else None


class Outcome(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A result, short of saying whose it is."""

    status: Status
    check: str | None = None
    message: str = ""
    worst: Element | None = None
    warnings: dict[str, str] = {}
    timing: Timing | None = None
    timeout_s: float | None = None
    # Absolute and relative, over the finite elements, where they were asked for.
    largest_errors: tuple[float, float] | None = None
    # How much of the kernel's work ran in PyTorch's stock operators, from 0 to 1. It is None for a peer, and where no
    # call of the kernel came back.
    stock_share: float | None = None
    # An edge case that does not count. It is stored so that it is not tried again, and is shown nowhere.
    moot: bool = False
    # For a generated call: what it has that the recorded cases lack, such as "when alpha is not 1".
    condition: str | None = None
    # What that condition is about, such as "alpha" or "size and values". Failures are grouped by it.
    cause: str | None = None
    # For a batch of a search: how many calls it judged, and what it found besides this outcome.
    generated: int | None = None
    findings: tuple["Finding", ...] = ()
    # For a package: the variant that ran.
    variant: str | None = None

    def __post_init__(self) -> None:
        if self.timing is not None and self.status != "passed":
            raise ValueError(f"a result that is {self.status} cannot hold a time")

    @property
    def failed(self) -> bool:
        return self.status in FAILED

    @property
    def is_definition_broken(self) -> bool:
        return self.status == "skipped" and self.check == "definition"


def raise_if_broken(outcomes: Iterable[Outcome]) -> None:
    """A broken definition is the user's to fix, whatever became of the kernels."""
    if messages := list(dict.fromkeys(each.message for each in outcomes if each.is_definition_broken)):
        raise OpgaugeError("\n".join(messages[:10]))


class Finding(Struct, frozen=True, kw_only=True):
    """A generated call that a kernel failed or declined, beside the one that its batch's outcome is about."""

    outcome: Outcome
    args: str
    reproduce: str = ""


class Result(Outcome, frozen=True, kw_only=True, omit_defaults=True):
    """One job's outcome."""

    case_id: str
    op: str
    args: str
    kernel: str
    edge: str | None = None
    seed: int
    # The factor by which the allowance for floating-point error was scaled.
    tolerance: float = 1.0
    device: str
    hardware: str
    reproduce: str
    # The timer, the driver, versions and precision flags. A run folder stores them beside the record.
    environment: dict[str, str] = {}
    # Its place among the kernels that were timed on its case, from 1. It is worked out when a run is read.
    rank: int | None = None

    @property
    def timer(self) -> str:
        return self.environment.get("timer", "")

    def rows(self) -> list["Result"]:
        """As users see it: nothing for an edge case that does not count, and one more result for each finding."""
        if not self.findings:
            return [] if self.moot else [self]
        found = (
            structs.replace(
                self,
                **structs.asdict(each.outcome),
                args=each.args,
                reproduce=each.reproduce,
                edge=f"{self.edge}.{number}",
            )
            for number, each in enumerate(self.findings, 1)
        )
        return [structs.replace(self, findings=()), *found]
