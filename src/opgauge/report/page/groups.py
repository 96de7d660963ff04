"""This module groups the results that need a reader's attention by cause, each with its smallest call."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opgauge.cases.shapes import tensors_of
from opgauge.records.arguments import DTYPES
from opgauge.records.result import Result

# What differs between two messages of one cause: shapes, dtypes and numbers. A line number tells causes apart.
_PARTICULARS = re.compile(
    rf"(line \d+)|[\[(][-\d, ]*[\])]|\b(?:{'|'.join(DTYPES)})\b|0x[\da-f]+|-?\d[\d,.]*(?:e[-+]?\d+)?", re.IGNORECASE
)


class Group(NamedTuple):
    """The positions of results that share a cause, with the smallest call first. Passes share a kind of `warning`."""

    members: list[int]
    warning: str | None


def groups_of(results: Sequence[Result]) -> list[Group]:
    """The largest groups come first."""
    found: dict[tuple[object, ...], Group] = {}
    wrong = {_fault(each) for each in results if each.status == "wrong" and each.edge is None}
    for at, result in enumerate(results):
        for warning, cause in _causes(result, is_base_wrong=_fault(result) in wrong):
            key = result.hardware, result.op, result.kernel, result.status, result.check, warning, cause
            found.setdefault(key, Group([], warning)).members.append(at)
    for group in found.values():
        group.members.sort(key=lambda at: _size(results[at]))
    return sorted(found.values(), key=lambda group: -len(group.members))


def bare_message(result: Result) -> str:
    """The message, without the condition that the search puts before it."""
    return result.message.split(f"{result.condition}: ", 1)[-1] if result.condition else result.message


def _fault(result: Result) -> tuple[str | None, ...]:
    return result.hardware, result.case_id, result.kernel, result.check


def _causes(result: Result, *, is_base_wrong: bool) -> Iterator[tuple[str | None, str | None]]:
    if result.status == "passed":
        yield from ((warning, None) for warning in result.warnings)
    elif result.status == "wrong":
        # If the recorded case fails the same check, what the search changed in it is not the cause.
        yield None, None if is_base_wrong else result.cause
    else:
        yield None, _PARTICULARS.sub(lambda match: match[1] or "", bare_message(result).partition("\n")[0])


def _size(result: Result) -> tuple[int, bool, int]:
    elements = sum(math.prod(shape) for shape, _ in tensors_of(result.args))
    return elements, result.edge is not None, len(result.args)
