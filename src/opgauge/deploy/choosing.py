"""Decides which kernel gets which calls: from a tuned run, from a run's results alone, or with no run at all."""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from msgspec import structs

from opgauge.definitions import model_calls
from opgauge.definitions.finding import with_model_calls
from opgauge.deploy.dispatcher import aten_names, loses_its_gradient
from opgauge.deploy.evidence import CHANGED, Evidence
from opgauge.deploy.placement import Placement
from opgauge.kernels.selection import KernelSet
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.records.kernel import Kernel
from opgauge.runtimes import hardware_name
from opgauge.store import read_cases
from opgauge.store.tuning import CALLS_FOLDER, Choice, Tuning

log = logging.getLogger(__name__)

LOST_GRADIENT = "PyTorch differentiates this operator through its parts, so a kernel would lose its gradient"


class Chooser:
    """Chooses among `kernels` for one device. `ops` are parts of the names of the only operators to consider."""

    def __init__(self, kernels: str | os.PathLike[str], device: str, ops: Sequence[str]) -> None:
        self._kernels, self._device, self._ops = kernels, device, ops
        # By operator and kernel, why each that was found is not installed.
        self.left_out: dict[tuple[str, str], str] = {}

    def unjudged(self) -> dict[str, Kernel]:
        """Each operator's one kernel."""
        chosen = {}
        for op, usable in self._aten_kernels().items():
            usable = [kernel for kernel in usable if not kernel.is_compiled] or usable
            if len(usable) > 1:
                names = ", ".join(kernel.name for kernel in usable)
                raise OpgaugeError(f"{op} has several kernels ({names}): give a run to choose by, or one file")
            chosen[op] = usable[0]
        return chosen

    def winners(self, run: Path) -> list[Placement]:
        """Each case goes to the quickest of the kernels that won it."""
        evidence, placements = self._evidence(run), []
        for op, kernels in self._aten_kernels().items():
            wins = {}
            for kernel in kernels:
                if objection := evidence.objection(op, kernel):
                    self.left_out[op, kernel.name] = objection
                    continue
                if tolerance := evidence.needed_tolerance(op, kernel):
                    log.warning("%s is approximate: it passed %s only under --tolerance %g", kernel.name, op, tolerance)
                wins[kernel] = evidence.wins(op, kernel)
            best = {args: kernel for _, args, kernel in _dearest_first(wins)}
            placements += [Placement(op, each, [args for args in best if best[args] is each]) for each in wins]
        return placements

    def tuned(self, run: Path, tuning: Tuning) -> list[Placement]:
        """What `tune` chose, as far as its evidence still holds."""
        if tuning.stock_s is None:
            raise OpgaugeError(f"{run}: `tune` has not finished there; run it again, and it will resume")
        for trial in tuning.trials:
            if not any((each.op, each.kernel) == (trial.choice.op, trial.choice.kernel) for each in tuning.choices):
                outcome = "no quicker" if trial.outcome == "kept" else trial.outcome
                self.left_out[trial.choice.op, trial.choice.kernel] = _OUTCOMES[outcome]
        choices = [each for each in tuning.choices if self._is_wanted(each.op)]
        here = f"{hardware_name(self._device)} ({self._device})", f"PyTorch {torch.__version__}"
        for now, then in zip(here, (f"{tuning.hardware} ({tuning.device})", f"PyTorch {tuning.torch}"), strict=True):
            if now != then:
                self._leave_out(choices, f"it was tuned on {then}, not on {now}")
                return []
        placements = []
        evidence, cases = (self._evidence(run), read_cases(run)) if choices else (None, [])
        for choice in choices:
            try:
                assert evidence is not None
                placements.append(self._placement(choice, run, evidence, cases))
            except OpgaugeError as error:
                self._leave_out([choice], str(error))
        return placements

    def _placement(self, choice: Choice, run: Path, evidence: Evidence, cases: list[Case]) -> Placement:
        own: list[Case] = []
        if choice.definition is not None:
            try:
                definition = with_model_calls(run / CALLS_FOLDER / f"{choice.op}{model_calls.SUFFIX}")
            except OSError as error:
                raise OpgaugeError(f"{error.filename}: {error.strerror}") from None
            if definition.digest != choice.definition:
                raise OpgaugeError("its definition has changed since the run")
            known = (each for each in cases if each.definition and each.definition.digest == definition.digest)
            own = [structs.replace(each, definition=definition) for each in known]
        # Kernels that have moved since the run can be named again.
        source = choice.source if "library" in (self._kernels, choice.source) else self._kernels
        found = KernelSet(source, cases=own).assign([choice.op], self._device).get(choice.op, [])
        if (kernel := next((each for each in found if each.digest == choice.digest), None)) is None:
            is_there = any(each.name == choice.kernel.rpartition("/")[2] for each in found)
            raise OpgaugeError(CHANGED if is_there else f"it is no longer in {source}")
        if failure := evidence.failure(choice.op, kernel, {each.id for each in own} if own else None):
            raise OpgaugeError(failure)
        return Placement.of(choice, kernel, own)

    def _leave_out(self, choices: Iterable[Choice], reason: str) -> None:
        for each in choices:
            self.left_out[each.op, each.kernel] = reason
            log.warning("%s is left out: %s", each.kernel, reason)

    def _evidence(self, run: Path) -> Evidence:
        return Evidence(run, self._device, hardware_name(self._device), str(torch.__version__))

    def _is_wanted(self, op: str) -> bool:
        return not self._ops or any(part.lower() in op.lower() for part in self._ops)

    def _aten_kernels(self) -> dict[str, list[Kernel]]:
        kernel_set, known = KernelSet(self._kernels), aten_names()
        assigned = {op: each for op, each in kernel_set.assign(known, self._device).items() if self._is_wanted(op)}
        if unused := kernel_set.unused_folders(known):
            log.warning("not enabled, since no ATen operator has their names: %s", unused)
        if not assigned:
            raise OpgaugeError(
                f"nothing to enable: {self._kernels} has no {self._device} kernel for such an ATen operator"
            )
        for op in [op for op in assigned if loses_its_gradient(op, self._device)]:
            self.left_out |= {(op, kernel.name): LOST_GRADIENT for kernel in assigned.pop(op)}
        return assigned


_OUTCOMES = {
    "no quicker": "it made the step no quicker",
    "changes the results": "it changed the step's results",
    "fails": "the step failed with it",
}


def _dearest_first(wins: dict[Kernel, dict[str, float]]) -> list[tuple[float, str, Kernel]]:
    found = [(cost_s, args, kernel) for kernel, costs in wins.items() for args, cost_s in costs.items()]
    return sorted(found, key=lambda each: -each[0])
