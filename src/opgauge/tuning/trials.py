"""Tries each candidate in the real step, on top of those that were kept, and keeps it if the step gets quicker."""

from collections.abc import Callable, Iterator, Sequence

from opgauge.deploy.deployment import Deployment
from opgauge.deploy.loading import Loader
from opgauge.records.text import ends_of
from opgauge.store.tuning import Trial
from opgauge.tuning.agreement import Agreement
from opgauge.tuning.candidates import Candidate
from opgauge.tuning.overlaps import Overlaps
from opgauge.tuning.timing import Comparison, SetUp, StepTimer

MESSAGE_CHARACTERS = 300
COVERED = "the kernels for larger definitions take all of its calls"


class Trials:
    """`stock` is the set-up without any kernel, which has been warmed up."""

    def __init__(
        self, timer: StepTimer, agreement: Callable[[], Agreement], loader: Loader, stock: SetUp, overlaps: Overlaps
    ) -> None:
        self._timer, self._agreement, self._loader, self._stock = timer, agreement, loader, stock
        self._overlaps = overlaps
        self.kept: list[Candidate] = []
        # The set-up with all that is kept. After a resumed trial it is not made until it is needed.
        self._best: SetUp | None = stock

    def run(
        self, candidates: Sequence[Candidate], earlier: Sequence[Trial], announce: Callable[[Candidate, int, int], None]
    ) -> Iterator[Trial]:
        """An earlier trial stands for as long as it and all before it are of the same choices."""
        for at, candidate in enumerate(candidates):
            if at < len(earlier) and earlier[at].choice == candidate.choice:
                trial = earlier[at]
                self._best = None if trial.outcome == "kept" else self._best
            elif not self._overlaps.calls_left(candidate.choice, (each.choice for each in self.kept)):
                trial, earlier = Trial(choice=candidate.choice, outcome="no quicker", detail=COVERED), ()
            else:
                announce(candidate, at + 1, len(candidates))
                trial, earlier = self._trial(candidate), ()
            if trial.outcome == "kept":
                self.kept.append(candidate)
            yield trial

    @property
    def best(self) -> SetUp:
        if self._best is None:
            self._best = Deployment([each.placement for each in self.kept], self._loader).installed
            with self._best():
                self._timer.warmed_up()
        return self._best

    def confirm(self) -> Comparison:
        """Times all that is kept beside stock PyTorch. This is a new measurement, so a lucky trial does not last."""
        return self._timer.compare(self._stock, self.best)

    def _trial(self, candidate: Candidate) -> Trial:
        choice, before, agreement = candidate.choice, self.best, self._agreement()
        try:
            deployment = Deployment([each.placement for each in (*self.kept, candidate)], self._loader)
            with deployment.installed():
                if difference := agreement.difference():
                    return Trial(choice=choice, outcome="changes the results", detail=difference)
                if not deployment.counts[choice.op][choice.kernel, ""]:
                    limit = deployment.limits.get((choice.op, choice.kernel), "in the step")
                    return Trial(choice=choice, outcome="no quicker", detail=f"it gets no call {limit}")
                self._timer.warmed_up()
                # CUDA graphs have taken over by now.
                if difference := agreement.difference():
                    return Trial(choice=choice, outcome="changes the results", detail=difference)
            before_s, after_s, is_quicker = self._timer.compare(before, deployment.installed)
        except Exception as error:
            cause = " ".join(f"{type(error).__name__}: {error}".split())
            return Trial(choice=choice, outcome="fails", detail=ends_of(cause, MESSAGE_CHARACTERS))
        if is_quicker:
            self._best = deployment.installed
        return Trial(choice=choice, outcome="kept" if is_quicker else "no quicker", before_s=before_s, after_s=after_s)
