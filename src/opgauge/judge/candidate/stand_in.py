"""The stand-in is a candidate that runs the baseline in a kernel's place, to show whether a skip needs the kernel."""

from contextlib import AbstractContextManager, nullcontext

from opgauge.judge.candidate.interface import Observation, Sampler
from opgauge.judge.inputs.inputs import Call
from opgauge.judge.timing.sampler import FunctionSampler
from opgauge.ops.operator import Operator
from opgauge.runtimes.runtime import Runtime


class StandIn:
    """A candidate that loads nothing, so its worker stays fresh."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def load(self, defined: object = None) -> float:
        return 0.0

    def require(self, op: str) -> None:
        """Every operator has a baseline."""

    def bind(self, operator: Operator) -> "_BoundBaseline":
        return _BoundBaseline(operator, self._runtime)

    def close(self) -> None:
        """There is nothing to unload."""

    def patch_check(self, op: str) -> AbstractContextManager[None]:
        return nullcontext()


class _BoundBaseline:
    """One operator's baseline, called as a kernel would be but without a watch."""

    variant: str | None = None

    def __init__(self, operator: Operator, runtime: Runtime) -> None:
        self._baseline, self._runtime = operator.baseline, runtime

    def call(self, call: Call, poison: int) -> Observation:
        return Observation(returned=self.call_unwatched(call), seconds=0.0)

    def call_unwatched(self, call: Call) -> object:
        return call.run(self._baseline)

    def sampler(self) -> Sampler:
        return FunctionSampler(self._baseline, self._runtime)
