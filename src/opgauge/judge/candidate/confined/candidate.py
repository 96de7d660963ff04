"""This is the candidate whose kernel runs in a confined child."""

import itertools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from opgauge.definitions.operators import Defined
from opgauge.judge.candidate.confined import messages
from opgauge.judge.candidate.confined.arena import aligned
from opgauge.judge.candidate.confined.messages import Mode
from opgauge.judge.candidate.confined.sandbox import Invoked, Sandbox, stock_work_of
from opgauge.judge.candidate.interface import KernelError, Observation, Witnessed
from opgauge.judge.inputs.inputs import Call
from opgauge.ops.operator import Operator
from opgauge.records.errors import UnmetNeed
from opgauge.records.kernel import Kernel, Kind
from opgauge.runtimes.host_threads import wake_threads
from opgauge.runtimes.runtime import Reading

# After this many spoiled samples in a row, the next one counts whatever the child says.
MOST_SPOILED = 8


class ConfinedCandidate:
    """A kernel that is built, imported and called in a sandbox."""

    def __init__(self, kernel: Kernel, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        # The numbers of the bound kernels that are gone, which the child has yet to hear of.
        self.released: list[int] = []
        self._kernel, self._numbers = kernel, itertools.count()
        self._op, self._has_run = "", False
        self._definition: str | None = None
        self._loaded_for: tuple[str, str | None] | None = None

    def load(self, defined: Defined | None = None) -> float:
        definition = defined.loaded.definition if defined else None
        if self._loaded_for == (wanted := (self._op, definition.digest if definition else None)):
            return 0.0
        self.sandbox.runtime.has_user_kernel = True
        if definition is not None and definition.digest != self._definition:
            try:
                self.sandbox.order(messages.Define(definition))
            except KernelError as error:
                if self._has_run:
                    raise
                raise UnmetNeed(f"the definition does not load in the sandbox: {error}") from None
            self._definition = definition.digest
        kernel, has_run, self._has_run = self._kernel, self._has_run, True
        try:
            done = self.sandbox.order(messages.Load(None if has_run else kernel, self._op, defined is not None))
        except UnmetNeed as error:
            if has_run or kernel.kind is not Kind.JSON:
                raise KernelError(str(error), "raised") from None
            raise
        self._loaded_for = wanted
        return done.seconds

    def require(self, op: str) -> None:
        """The child does this as it loads the kernel."""

    def bind(self, operator: Operator) -> "_ConfinedKernel":
        """The child binds at the first call. Until then the job is in a phase for which no kernel is blamed."""
        bound = _ConfinedKernel(self, operator, number := next(self._numbers))
        weakref.finalize(bound, self.released.append, number)
        return bound

    def close(self) -> None:
        self.sandbox.child.close()

    @contextmanager
    def patch_check(self, op: str) -> Iterator[None]:
        self._op, orders = op, self.sandbox.orders
        try:
            yield
        finally:
            if self.sandbox.orders > orders and self.sandbox.child.is_alive:
                self.sandbox.order(messages.FindPatches())


class _ConfinedKernel:
    """A confined kernel that is bound to one operator. It is also its own sampler and witness."""

    variant: str | None = None

    def __init__(self, candidate: ConfinedCandidate, operator: Operator, number: int) -> None:
        self.caveat: str | None = None
        self.busy_samples = 0
        self._candidate, self._sandbox, self._number = candidate, candidate.sandbox, number
        case, asked = operator.chain.case.without_code() if operator.chain else None, operator.asked
        self._binding: messages.Binding | None = messages.Binding(
            operator.name, None if asked is None else str(asked), case
        )
        self._first: list[torch.Tensor] | None = None
        self._spoiled = 0
        # The most that a call has given. Before the first, it is a guess.
        self._output_bytes: int | None = None

    def call(self, call: Call, poison: int) -> Observation:
        invoked = self._invoke("watched", [call], poison)
        if self._first is None:
            self._first = invoked.memories[0]
        done = invoked.done
        return Observation(
            returned=invoked.outputs[0],
            seconds=done.seconds,
            delegated_to=done.delegated_to,
            stock_work=stock_work_of(done.stock),
            late_work=done.late_work,
            left_running=done.left_running,
            overran=done.overran,
        )

    def call_unwatched(self, call: Call) -> object:
        return self._invoke("unwatched", [call]).outputs[0]

    def sampler(self) -> "_ConfinedKernel":
        self._first = []
        return self

    def peak_bytes(self, call: Call) -> int | None:
        return self._invoke("peak", [call]).done.peak_bytes

    def sample(self, arguments: Callable[[], Call]) -> Reading:
        invoked = self._invoke("sample", [arguments()])
        self.busy_samples += self._sandbox.runtime.is_busy_elsewhere()
        wake_threads(self._sandbox.runtime)
        done, outputs = invoked.done, invoked.outputs[0]
        counts = (done.counts and not self._sandbox.was_paused) or self._spoiled >= MOST_SPOILED
        self.caveat, self._spoiled = done.caveat, 0 if counts else self._spoiled + 1
        return Reading(max(done.seconds, 1e-9), lambda: outputs, done.host_s, counts)

    def witness(self, calls: list[Call]) -> Witnessed:
        invoked = self._invoke("witnessed", calls)
        return Witnessed(invoked.seconds, list(invoked.outputs))

    def _invoke(self, mode: Mode, calls: list[Call], poison: int = 0) -> Invoked:
        released = [self._candidate.released.pop() for _ in range(len(self._candidate.released))]
        binding, self._binding = self._binding, None
        order = messages.Invoke(
            mode=mode,
            bound=self._number,
            binding=binding,
            poison=poison,
            threads=torch.get_num_threads(),
            released=released,
        )
        if self._output_bytes is None:
            self._output_bytes = max((aligned(each.nbytes) for each in calls[0].storages), default=0)
        invoked = self._sandbox.invoke(order, calls, self._output_bytes, self._first or [])
        for memories in invoked.memories:
            self._output_bytes = max(self._output_bytes, sum(aligned(len(each)) for each in memories))
        return invoked
