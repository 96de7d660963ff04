"""Calls a kernel under watch, and checks what each call did."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from opgauge.judge.accuracy.compare import same_values
from opgauge.judge.candidate.dispatch_watch import DispatchWatch
from opgauge.judge.checks.checker import Checker, Wrong
from opgauge.judge.checks.randomness import check_distribution
from opgauge.judge.inputs.inputs import Call, Inputs
from opgauge.judge.reference.reference import Effects, Reference, make_reference, output_label
from opgauge.ops.operator import Operator
from opgauge.records.job import Phase
from opgauge.runtimes.runtime import POISON_BYTES, Runtime

# How long other threads get to show that they were still working.
THREADS_SETTLE_S = 0.05

# Enters a phase, and gives a way to say that it is still making progress.
Doing = Callable[[Phase], AbstractContextManager[Callable[[], None]]]


class CorrectnessCheck:
    """Its methods raise Wrong. `called` is the operator that the kernel handed its work to, if it did."""

    def __init__(
        self,
        kernel: Callable[..., Any],
        operator: Operator,
        runtime: Runtime,
        doing: Doing,
        own_threads: Callable[[], list[threading.Thread]],
    ) -> None:
        self._own_threads = own_threads
        self.warnings: dict[str, str] = {}
        self.called: str | None = None
        # The host's time in each watched call.
        self.call_times: list[float] = []
        self._kernel = kernel
        self._operator = operator
        self._runtime = runtime
        self._doing = doing

    def first_call(self, reference: Reference, note: Callable[[Reference, Effects], None]) -> Effects:
        """`note` sees what it did before any check can fail."""
        with self._doing(Phase.COMPARE):
            call = reference.inputs.guarded_copy()
        effects = self.watched_call(call, POISON_BYTES[0])
        note(reference, effects)
        self._check(reference, effects)
        if reference.is_random:
            self._check_draws(reference)
        return effects

    def second_call(self, inputs: Inputs, first: Effects) -> None:
        """New values at the same addresses, so that an answer kept from the first call is wrong."""
        with self._doing(Phase.COMPARE):
            reference = make_reference(self._operator, inputs.redrawn())
            call = reference.inputs.guarded_copy(reusing=first.call)
        effects = self.watched_call(call, POISON_BYTES[1])
        try:
            self._check(reference, effects, earlier=first)
        except Wrong as wrong:
            pairs = (
                [(effects.outputs[i], first.outputs[i]) for i in reference.outputs] if wrong.check == "values" else []
            )
            if pairs and all(now.numel() > 1 and same_values(now, then) for now, then in pairs):
                raise Wrong(
                    "caching", f"with new inputs it repeats its first answer, so {wrong}", wrong.worst
                ) from None
            raise

    def timed_call(self, inputs: Inputs, effects: Effects) -> None:
        with self._doing(Phase.COMPARE):
            reference = make_reference(self._operator, inputs)
        try:
            self._check(reference, effects)
        except Wrong as wrong:
            raise Wrong("caching", f"its first calls were right, but in a timed call {wrong}", wrong.worst) from None

    def watched_call(self, call: Call, poison: int) -> Effects:
        watch = DispatchWatch(self._operator.dispatcher_names, poison)
        with self._doing(Phase.KERNEL):
            with self._runtime.delaying_side_work() as side_work, watch:
                began = time.perf_counter()
                returned = self._run(call)
                self.call_times.append(time.perf_counter() - began)
            effects = Effects.of(call, returned)
            threads = self._own_threads()
            results = [each for each in (*effects.outputs, *call.storages) if _is_dense(each)]
            at_return = [each.clone() for each in results] if side_work or threads else results
            for thread in threads:
                thread.join(THREADS_SETTLE_S / len(threads))
        self.called = self.called or watch.called
        if at_return is not results and not all(map(same_values, at_return, results)):
            where = "another stream, which the caller's does not wait for" if side_work else "another thread"
            raise Wrong("hidden_work", f"its results changed after it returned: it left work running on {where}")
        if not all(guard.is_intact() for guard in watch.guards):
            raise Wrong("out_of_bounds", "memory beside a tensor that the kernel allocated was written")
        return effects

    def _check(self, reference: Reference, effects: Effects, earlier: Effects | None = None) -> None:
        checker = Checker(reference)
        with self._doing(Phase.COMPARE), torch.no_grad():
            checker.check(effects, earlier=earlier)
        self.warnings = checker.warnings | self.warnings

    def _check_draws(self, reference: Reference) -> None:
        def draw(run: Callable[[Call], object]) -> list[torch.Tensor]:
            heartbeat()
            call = reference.inputs.copy()
            outputs = Effects.of(call, run(call)).outputs
            return [outputs[position] for position in reference.defined_outputs]

        labels = [output_label(position, len(reference.baseline.outputs)) for position in reference.defined_outputs]
        with self._doing(Phase.KERNEL) as heartbeat:
            check_distribution(
                lambda: draw(self._run), lambda: draw(lambda call: call.run(reference.operator.baseline)), labels
            )

    def _run(self, call: Call) -> object:
        return self._runtime.stage(self._kernel, call.positional, call.keyword)()


def _is_dense(value: object) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta
