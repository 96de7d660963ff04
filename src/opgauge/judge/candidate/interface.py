"""This is the boundary between the judge and the kernel under test.

On the judge's side are the inputs, the oracle, the comparison and the verdict. On the candidate's side is all that must
run beside the kernel's code: the dispatcher watch, its global state, the thread check and the patch check. Only
tensors and plain data cross, so that a candidate can be a confined child.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from opgauge.definitions.operators import Defined
from opgauge.judge.inputs.inputs import Call
from opgauge.ops.operator import Operator
from opgauge.runtimes.runtime import Reading


@dataclass(frozen=True, kw_only=True)
class StockWork:
    """The part of one call's work that ran in PyTorch's stock operators. The module `stock_work` measures it."""

    # From 0 to 1.
    share: float = 0.0
    # The operators' names, with the one that did the most first.
    operators: tuple[str, ...] = ()
    # Whether they computed the results, and the kernel's own code changed nothing.
    is_fallback: bool = False


class KernelError(Exception):
    """An exception from the kernel's code, as text. `kind` is what the judge needs to know of its type."""

    def __init__(self, message: str, kind: Literal["raised", "declined", "out of memory", "exit", "interrupt"]) -> None:
        super().__init__(message)
        self.kind = kind
        # What a watched call had done before it raised.
        self.stock_work: StockWork | None = None


class Patched(Exception):
    """This is raised if the kernel replaced a part of the judge, a timer or the operator. The message names it."""


@dataclass(frozen=True, kw_only=True)
class Observation:
    """What one watched call returned, and what it was seen to do."""

    returned: object
    # The host's time in the call.
    seconds: float
    # The operator under test or its alias, if the kernel called one.
    delegated_to: str | None = None
    # This is None for a built-in peer.
    stock_work: StockWork | None = None
    # Where work went on that changed the results after the call had returned.
    late_work: Literal["stream", "thread"] | None = None
    # Where this call left new work running, if the one before did too. A single call may well start a compiler's pool.
    left_running: Literal["stream", "thread"] | None = None
    # Whether it wrote beside a tensor that it had allocated.
    overran: bool = False


class Sampler(Protocol):
    """A sampler takes timed samples of one function."""

    @property
    def caveat(self) -> str | None:
        """Set once its times mean less than the runtime's timer promises."""

    def peak_bytes(self, call: Call) -> int | None:
        """Makes one call, and gives the most memory that it held beyond its inputs."""

    def sample(self, arguments: Callable[[], Call]) -> Reading:
        """Times one call. If the reading does not count, the caller asks for another."""


class Witnessed(NamedTuple):
    """How long some calls took by the judge's own clock, and what each returned."""

    seconds: float
    outputs: list[object]


@runtime_checkable
class Witness(Protocol):
    """A sampler is also a witness if the judge's clock is out of its kernel's reach."""

    # After how many of its samples the device went on working, although the kernel had been stopped.
    busy_samples: int

    def witness(self, calls: list[Call]) -> Witnessed:
        """Makes the calls one after another. The kernel cannot see their inputs before the clock has started."""


class BoundKernel(Protocol):
    """A candidate that is ready to be called as one operator."""

    # For a package, the variant that its latest watched call chose.
    variant: str | None

    def call(self, call: Call, poison: int) -> Observation:
        """Calls it under watch. Memory that it allocates is filled with the byte `poison`."""

    def call_unwatched(self, call: Call) -> object:
        """Gives what it returned."""

    def sampler(self) -> Sampler: ...


class Candidate(Protocol):
    """A candidate is one kernel, for the life of a worker. Whatever runs the kernel's code may raise KernelError."""

    def load(self, defined: Defined | None = None) -> float:
        """Builds or imports the kernel, and its module for a definition, unless that is done. Gives the seconds."""

    def require(self, op: str) -> None:
        """Raises Unjudgeable if it is a peer that lacks the operator."""

    def bind(self, operator: Operator) -> BoundKernel: ...

    def close(self) -> None: ...

    def patch_check(self, op: str) -> AbstractContextManager[None]:
        """Ends by raising Patched if the kernel patched something meanwhile, whatever else was raised."""
