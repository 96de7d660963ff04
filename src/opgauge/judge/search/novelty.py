"""Tells whether a generated call asks for something that no recorded case does, which a kernel need not support."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from opgauge.judge.search.base import Base
from opgauge.judge.search.draft import Draft, Slot
from opgauge.records.argument_text import parse_arguments
from opgauge.records.arguments import TensorSpec


class Recorded:
    """The forms of an operator's recorded calls: their dtypes, their ranks, and their arguments other than sizes."""

    def __init__(self, base: Base, outlines: Sequence[str]) -> None:
        self._base, self._outlines = base, outlines
        self._forms: set[str] | None = None

    def has_form_of(self, draft: Draft) -> bool:
        if self._forms is None:
            drafts = [Draft.of(self._base.operator, self._base.recorded)]
            for outline in self._outlines:
                with suppress(ValueError):
                    drafts.append(Draft.of(self._base.operator, parse_arguments(outline)))
            self._forms = set(map(self._form, drafts))
        return self._form(draft) in self._forms

    def _form(self, draft: Draft) -> str:
        names = dict.fromkeys([*draft.operator.parameters, *draft.given])
        return repr([_form(draft[Slot(name)]) for name in names if name not in self._base.size_parameters])


def _form(value: Any) -> Any:
    if type(value) is TensorSpec:
        return value.dtype, len(value.shape)
    if isinstance(value, list):
        # A list of tensors may have any length.
        items = list(map(_form, value))
        return sorted(set(map(repr, items))) if any(type(each) is TensorSpec for each in value) else items
    return value
