"""One batch of a search, which is one job: it judges its share of the generated calls, and explains what it finds."""

import itertools
import random
from collections.abc import Iterator
from contextlib import suppress

from msgspec import structs

from opgauge.judge.search.base import Base
from opgauge.judge.search.draft import Aspect, Change, Draft
from opgauge.judge.search.menu import Menu, menu_for
from opgauge.judge.search.novelty import Recorded
from opgauge.judge.search.plan import plan
from opgauge.judge.search.probe import Exhausted, Prober
from opgauge.judge.search.reach import reach_for
from opgauge.judge.search.shrink import Shrinker, Trouble
from opgauge.judge.search.sizes import largest_tensor
from opgauge.ops import find_operator
from opgauge.records.argument_text import parse_arguments
from opgauge.records.errors import NotApplicable, Unjudgeable
from opgauge.records.job import Job
from opgauge.records.kernel import Kernel
from opgauge.records.result import Finding, Outcome
from opgauge.runtimes.runtime import Runtime

# A kernel with this many faults in one batch has enough to mend.
MOST_FAILURES = 3
# Calls that the baseline refuses cost little, but a batch must end.
TRIES_FOR_EACH_CALL = 4
# Judging a random operator takes many draws, so each call counts as this many.
RANDOM_CALL = 8
# A module's weights do not shrink with its call, so a call counts once for each so many bytes of them.
WEIGHT_BYTES_OF_A_CALL = 2**23

# The latest base, since the next batch most likely has the same one.
_latest: dict[tuple[str, str, Kernel], tuple[Base, Menu]] = {}


def _prepared(job: Job, runtime: Runtime, prober: Prober) -> tuple[Base, Menu]:
    if (key := ((case := job.case).id, runtime.name, job.kernel)) not in _latest:
        recorded = parse_arguments(case.args).without_distributions()
        try:
            operator = find_operator(case.op, recorded, runtime.name)
        except Unjudgeable as error:
            raise NotApplicable(str(error)) from None
        base = Base(operator, recorded, reach_for(job.kernel), prober.accepts)
        if (usual := base.build([])) is not None and prober.declines(usual.arguments()):
            # A kernel may take only whole tiles, or only the recorded head size. It is searched where it works.
            with suppress(NotApplicable):
                base = Base(operator, recorded, base.reach, prober.accepts, prober.declines)
        menu = menu_for(base, runtime)
        _latest.clear()
        _latest[key] = base, menu
    return _latest[key]


class Batch:
    """Generates calls around one recorded case until its budget is spent.

    Once a cause is known, later calls leave it out. So one fault is shrunk once, and does not hide the next.
    """

    def __init__(self, job: Job, runtime: Runtime, prober: Prober) -> None:
        assert job.search is not None
        self._search, self._prober = job.search, prober
        self._base, self._menu = _prepared(job, runtime, prober)
        self._recorded = Recorded(self._base, job.search.outlines)
        self._seed, self._chance = job.settings.seed, random.Random(job.search.batch)
        self._found: list[tuple[Trouble, Finding]] = []
        self._passes: list[Outcome] = []

    def judge(self) -> tuple[Outcome, str | None]:
        """The gravest outcome with its call's arguments, or a pass. The other causes are among its `findings`."""
        with suppress(Exhausted):
            self._spend_budget()
        findings = sorted((finding for _, finding in self._found), key=lambda each: not each.outcome.failed)
        calls = len(self._passes) + len(findings)
        if findings and (findings[0].outcome.failed or not self._passes):
            first, *others = findings
            return structs.replace(first.outcome, findings=tuple(others), generated=calls), first.args
        if not self._passes:
            raise NotApplicable("the baseline gets none of the generated calls right")
        warnings = {kind: text for each in self._passes for kind, text in each.warnings.items()}
        passed = max(self._passes, key=lambda each: each.stock_share or 0)
        return structs.replace(passed, warnings=warnings, findings=tuple(findings), generated=calls), None

    def _spend_budget(self) -> None:
        search, spent = self._search, 0
        planned = plan(self._menu, self._seed, search.batch, search.batches, search.calls)
        for changes in itertools.islice(planned, TRIES_FOR_EACH_CALL * search.calls):
            spent += self._judge_call(changes)
            failures = [trouble for trouble, _ in self._found if trouble.outcome.failed]
            # Trouble that needs no change would be in every other call too.
            is_hopeless = any(not trouble.changes for trouble, _ in self._found)
            if spent >= search.calls or len(failures) >= MOST_FAILURES or is_hopeless:
                return

    def _judge_call(self, planned: list[Change]) -> int:
        """Judges the call, or the nearest one that is a fair test and that the kernel takes. Gives what that cost."""
        for changes in self._fallbacks(planned):
            draft = self._base.build(changes)
            if draft is None or not self._prober.is_new(draft) or (outcome := self._prober.outcome(draft)) is None:
                continue
            if outcome.status == "passed":
                self._passes.append(outcome)
            elif not self._explain(Trouble(tuple(changes), draft, outcome)).failed:
                continue
            return self._cost(draft)
        return 0

    def _cost(self, draft: Draft) -> int:
        if self._prober.was_random:
            return RANDOM_CALL
        chain = self._base.operator.chain
        weights = min(chain.weight_bytes // WEIGHT_BYTES_OF_A_CALL, RANDOM_CALL) if chain else 0
        return max(largest_tensor(draft) // self._base.reach.elements, weights, 1)

    def _fallbacks(self, planned: list[Change]) -> Iterator[list[Change]]:
        """The changes without the known causes, and then with one aspect fewer each time."""
        changes = self._without_known_causes(planned)
        while True:
            yield changes
            if (fewer := self._without_known_causes(changes)) == changes:
                if len(aspects := sorted({change.aspect for change in changes})) < 2:
                    return
                dropped = self._chance.choice(aspects)
                fewer = [change for change in changes if change.aspect is not dropped]
            changes = fewer

    def _without_known_causes(self, changes: list[Change]) -> list[Change]:
        for trouble, _ in self._found:
            if trouble.outcome.failed:
                # Other values of that argument, or other layouts, most likely meet the same fault.
                topics = [change.topic for change in trouble.changes]
                if topics and set(topics) <= {change.topic for change in changes}:
                    changes = [change for change in changes if change.topic != topics[-1]]
            elif trouble.changes and set(trouble.changes) <= set(changes):
                changes = [change for change in changes if change != trouble.changes[-1]]
        return changes

    def _explain(self, trouble: Trouble) -> Outcome:
        trouble, condition = Shrinker(self._base, self._menu, self._prober, trouble).shrink()
        outcome = trouble.outcome
        if outcome.status in ("error", "delegated") and not self._recorded.has_form_of(trouble.draft):
            # It refused loudly, or fell back to ATen, on something that no recorded case asks of it.
            outcome = Outcome(status="declined", message=outcome.message, stock_share=outcome.stock_share)
        topics = dict.fromkeys(change.topic for change in sorted(trouble.changes, key=lambda each: each.aspect))
        outcome = structs.replace(
            outcome,
            message=f"only {condition}: {outcome.message}" if trouble.changes else f"{condition}: {outcome.message}",
            condition=condition,
            cause=" and ".join(topics) or Aspect.SIZE.name.lower(),
        )
        if not any(condition == finding.outcome.condition for _, finding in self._found):
            trouble = Trouble(trouble.changes, trouble.draft, outcome)
            self._found.append((trouble, Finding(outcome=outcome, args=str(trouble.draft.arguments()))))
        return outcome
