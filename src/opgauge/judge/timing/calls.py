"""This module gives timed calls their inputs, and checks what each of a kernel's timed calls did with them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

import torch

from opgauge.judge.accuracy.compare import all_same_bits
from opgauge.judge.checks import Wrong
from opgauge.judge.inputs.guards import are_intact
from opgauge.judge.inputs.inputs import Call, Inputs
from opgauge.judge.reference.pieces import SplitReference
from opgauge.judge.reference.reference import Effects, Reference
from opgauge.judge.timing.screen import Screen, form_of
from opgauge.judge.timing.shelf import Answer, Shelf
from opgauge.records.result import Element
from opgauge.runtimes.runtime import Work

SideName = Literal["kernel", "baseline"]

# Inputs with this few elements in all may be drawn twice by chance, so they are remembered.
FEW_ELEMENTS = 32
# After this many repeats in a row, their domains are taken to have no new values left.
MOST_REPEATS = 50


class TimedCalls(Protocol):
    """The source of the inputs of a measurement's calls, which is also told what each call did.

    Both sides get their inputs at the same addresses, since an address can change a time by several percent.
    """

    @property
    def has_failed(self) -> bool: ...

    def begin(self, side: SideName) -> None:
        """Comes before each call."""

    def arguments(self) -> Call: ...

    def end(self, side: SideName, outputs: Work) -> None:
        """Comes after each call."""

    def finish(self) -> None:
        """Raises Wrong if any of the kernel's calls was."""


class UncheckedCalls:
    """The timed calls of a built-in peer, which all get the same values and are not checked."""

    has_failed = False

    def __init__(self, reference: Reference) -> None:
        self._inputs, self._changes_inputs = reference.inputs, bool(reference.changing)
        self._call: Call | None = None

    def begin(self, side: SideName) -> None:
        """The values stay the same."""

    def arguments(self) -> Call:
        if self._call is None or self._changes_inputs:
            self._call = self._inputs.guarded_copy(reusing=self._call)
        return self._call

    def end(self, side: SideName, outputs: Work) -> None:
        """A peer is not suspected of changing its ways."""

    def finish(self) -> None:
        """No call has been checked."""


@dataclass(frozen=True)
class _Failure:
    """A wrong call's failed check. The exception itself would keep that call's tensors alive."""

    check: str
    message: str
    worst: Element | None


class CheckedCalls:
    """The timed calls of a user's kernel, each of which gets new values and is checked.

    The oracle is too slow to ask each time. So a call of the kernel and the baseline's call next to it form a pair with
    the same inputs, and the screen compares their answers. Only a call that it picks goes to `examine`, which raises
    Wrong if the oracle disagrees with it. If a kernel's call has no timed partner, the baseline is run untimed.

    So that checking favours neither side, the same work follows every call of either, and the measurement lets each
    go first in half of the pairs. `first` is a call of the kernel that has passed all the checks.

    A case that is judged in pieces has no room to keep an answer, so each of its kernel's calls goes to `examine`.
    """

    # Whether its inputs may be views of one longer tensor, which takes more memory and fewer launches.
    gives_views = False

    def __init__(
        self, reference: Reference, first: Effects, examine: Callable[[Inputs, Effects], None], tolerance: float
    ) -> None:
        self.output_count = len(first.outputs)
        self._operator, self._examine = reference.operator, examine
        self._is_split = isinstance(reference, SplitReference)
        self._screen = Screen(reference, tolerance)
        self._changing, self._usual_form = reference.changing, form_of(first)
        kept = list(reference.defined_outputs if reference.is_random else reference.outputs)
        self._shelves = {side: Shelf(kept, reference.changing) for side in ("kernel", "baseline")}
        self._unseen = _unseen_inputs(reference.inputs, self.gives_views)
        self._inputs: Inputs | None = None
        self._upcoming: Inputs | None = None
        self._call: Call | None = None
        # The answer of a pair's first call, until its second is made.
        self._unpaired: dict[SideName, Answer] = {}
        self._kernel_calls = 0
        # Those that were wrong, by their numbers from 1.
        self._failures: dict[int, _Failure] = {}

    @property
    def has_failed(self) -> bool:
        return bool(self._failures)

    def unseen_inputs(self) -> Inputs:
        return next(self._unseen)

    def begin(self, side: SideName) -> None:
        if not self._unpaired or side in self._unpaired:
            self._pair_untimed()
            # The last ones are freed first.
            self._inputs = None
            self._inputs, self._upcoming = self._upcoming or self.unseen_inputs(), None
        else:
            # The screen runs between pairs and this within one, so that both calls find the host's caches alike.
            self._upcoming = self.unseen_inputs()

    def arguments(self) -> Call:
        assert self._inputs is not None
        self._release_outputs()
        self._call = self._inputs.guarded_copy(reusing=self._call)
        return self._call

    def end(self, side: SideName, outputs: Work) -> None:
        assert self._call is not None
        self._kernel_calls += side == "kernel"
        self._check(side, Effects.of(self._call, outputs()))

    def _check(self, side: SideName, effects: Effects) -> None:
        assert self._inputs is not None
        form, fixed = form_of(effects), self._inputs.beside_originals(effects.call, self._changing)
        is_usual = fixed is not None and all_same_bits(fixed) and form == self._usual_form
        if self._is_split or (side == "kernel" and not is_usual):
            self._unpaired.clear()
            if side == "kernel" and self._is_right(effects):
                self._usual_form = form
            return
        self._unpaired[side] = self._shelves[side].take(effects)
        if "kernel" in self._unpaired and "baseline" in self._unpaired:
            self._compare(self._unpaired.pop("kernel"), self._unpaired.pop("baseline"))

    def finish(self) -> None:
        self._pair_untimed()
        if self._failures:
            raise self._verdict()
        self._require_intact_guards()
        self._call = self._inputs = self._upcoming = None
        self._shelves.clear()

    def check_apart(self, inputs: Inputs, call: Call, returned: object) -> None:
        """Checks a call of the kernel that was made outside the rounds, on a copy of other inputs."""
        self._pair_untimed()
        self._require_intact_guards()
        self._shelves["kernel"].release()
        self._inputs, self._call = inputs, call
        self.end("kernel", lambda: returned)
        self._pair_untimed()

    def _release_outputs(self) -> None:
        for shelf in self._shelves.values():
            shelf.release()

    def _require_intact_guards(self) -> None:
        """Nothing mends a guard, so one look covers every call that had these."""
        assert self._inputs is not None
        if self._call is None or are_intact(self._call.guards):
            return
        for guard, original in zip(self._call.guards, self._inputs.originals, strict=True):
            if not guard.is_intact():
                raise Wrong("out_of_bounds", f"memory beside argument `{original.label}` was written in a timed call")

    def _pair_untimed(self) -> None:
        kernel = self._unpaired.get("kernel")
        self._unpaired.clear()
        if kernel is not None:
            assert self._inputs is not None
            call = self._inputs.copy()
            effects = Effects.of(call, call.run(self._operator.baseline))
            self._compare(kernel, Answer(effects, {at: call.storages[at] for at in self._changing}))

    def _compare(self, kernel: Answer, baseline: Answer) -> None:
        if (position := self._screen.output_with_stray_nan(kernel, baseline)) is not None:
            label = self._operator.output_label(position, len(baseline.effects.outputs))
            self._note(_Failure("values", f"{label} holds NaN, and the baseline's does not", None))
        elif not self._screen.passes(kernel, baseline) and self._is_right(kernel.restored()):
            self._screen.widen(kernel, baseline)

    def _is_right(self, effects: Effects) -> bool:
        assert self._inputs is not None
        try:
            self._examine(self._inputs, effects)
        except Wrong as wrong:
            self._note(_Failure(wrong.check, str(wrong), wrong.worst))
            if wrong.check == "out_of_bounds":
                # Later calls get new guards, or they would all be counted as wrong.
                self._call = None
            return False
        return True

    def _note(self, failure: _Failure) -> None:
        self._failures[self._kernel_calls] = failure

    def _verdict(self) -> Wrong:
        """A race spoils a call here and there. A kernel that has stopped computing is wrong from some call on."""
        wrong, calls, first = len(self._failures), self._kernel_calls, min(self._failures)
        failure = self._failures[first]
        has_stopped = wrong == calls - first + 1 and 2 * wrong > calls
        is_about_results = failure.check == "values" or (failure.check == "mutation" and bool(self._changing))
        message = (
            f"its first calls were right, but it was wrong in {wrong} of {calls} timed calls; "
            f"in call {first} of those, {failure.message}"
        )
        return Wrong("caching" if has_stopped and is_about_results else failure.check, message, failure.worst)


def _unseen_inputs(first: Inputs, as_views: bool) -> Iterator[Inputs]:
    """Inputs that the kernel has not had yet, for as long as their domains hold any."""
    turns = first.turns(as_views=as_views)
    if sum(len(each.storage) for each in first.originals if not each.spec.is_fixed) <= FEW_ELEMENTS:
        seen, repeats = {_content(first), _content(first.redrawn())}, 0
        while repeats < MOST_REPEATS:
            content = _content(inputs := next(turns))
            repeats = repeats + 1 if content in seen else 0
            if not repeats:
                seen.add(content)
                yield inputs
    yield from turns


def _content(inputs: Inputs) -> bytes:
    drawn = (each.storage for each in inputs.originals if not each.spec.is_fixed and len(each.storage))
    return b"".join(bytes(storage.view(torch.uint8).tolist()) for storage in drawn)
