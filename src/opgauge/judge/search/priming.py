"""Calls that come just before a generated one, to catch a kernel that caches a plan under too coarse a key."""

from collections.abc import Iterator

from opgauge.judge.candidate.interface import Candidate, Patched
from opgauge.judge.inputs.inputs import Inputs
from opgauge.judge.progress import Progress
from opgauge.judge.search.draft import Draft, Slot
from opgauge.ops import find_operator
from opgauge.ops.operator import Operator
from opgauge.records.argument_text import parse_arguments
from opgauge.records.arguments import Arguments
from opgauge.records.errors import ChildEnded
from opgauge.records.job import Job, Phase
from opgauge.runtimes.runtime import POISON_BYTES, Runtime


def prime(
    job: Job, call: Arguments, operator: Operator, candidate: Candidate, runtime: Runtime, progress: Progress
) -> None:
    """What the kernel makes of these calls does not count, since the baseline has not been asked about them."""
    for primer in _primers(
        operator, call, parse_arguments(job.case.args).without_distributions(), by_itself=job.search is None
    ):
        with progress.during(Phase.KERNEL):
            try:
                operator = find_operator(job.case.op, primer, runtime.name)
                candidate.bind(operator).call(Inputs(operator, 0, runtime.device).guarded_copy(), POISON_BYTES[0])
            except (ChildEnded, Patched):
                raise
            except Exception:
                continue


def _primers(operator: Operator, call: Arguments, recorded: Arguments, *, by_itself: bool) -> Iterator[Arguments]:
    """The same call with the recorded scalars. One that is judged `by_itself` has no history, so it gets a contiguous
    version too, which in a search some earlier call would have been."""
    draft, usual = Draft.of(operator, call), Draft.of(operator, recorded)
    scalars = {
        name: usual[Slot(name)]
        for name, value in draft.given.items()
        if type(value) is float and type(usual[Slot(name)]) in (int, float) and 0 < abs(usual[Slot(name)] - value) < 0.5
    }
    if scalars:
        primer = draft.copy()
        primer.given |= scalars
        yield primer.arguments()
    if by_itself and (strided := [slot for slot, spec in draft.drawn().items() if spec.stride is not None]):
        for slot in strided:
            draft.update_tensor(slot, stride=None)
        yield draft.arguments()
