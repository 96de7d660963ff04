"""Filters choose among cases, by operator, model, preset, id or size, or as a random sample."""

import hashlib
import heapq
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError

_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?)\s*(?:([kmgt])(i)?)?b?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Filters:
    """The conditions that a case must all meet to be chosen. `topn`, then `sample`, choose among those that do."""

    ops: str | Sequence[str] = ()
    models: str | Sequence[str] = ()
    preset: str | None = None
    case: str | Sequence[str] = ()
    max_bytes: int | str | None = None
    topn: int | None = None
    sample: int | None = None
    seed: int = 0

    def apply(self, cases: Sequence[Case]) -> list[Case]:
        for name, number in (("topn", self.topn), ("sample", self.sample)):
            if number is not None and number < 1:
                raise OpgaugeError(f"{name} must be at least 1, not {number}")
        ops, models, ids = _words(self.ops), _words(self.models), tuple(_words(self.case))
        limit = parse_size(self.max_bytes) if isinstance(self.max_bytes, str) else self.max_bytes
        chosen = [
            case
            for case in cases
            if (not ops or _contains(case.op, ops))
            and (not models or any(_contains(model, models) for model in case.models))
            and (not ids or case.id.startswith(ids))
            and (self.preset is None or (case.preset or "").lower() == self.preset.lower())
            and (limit is None or case.nbytes <= limit)
        ]
        if self.topn is not None:
            chosen = _keep(chosen, _largest(chosen, self.topn))
        if self.sample is not None:
            chosen = _keep(chosen, heapq.nsmallest(self.sample, chosen, key=self._sample_key))
        return chosen

    def admits_op(self, op: str) -> bool:
        return not (ops := _words(self.ops)) or _contains(op, ops)

    def _sample_key(self, case: Case) -> bytes:
        """Ranks a case by its id and not its position, so that every format and file order gives the same sample."""
        return hashlib.sha256(f"{self.seed} {case.id}".encode()).digest()


def parse_size(text: str) -> int:
    """`8MB` is 8,000,000 bytes and `8MiB` is 8,388,608."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise OpgaugeError(f"{text!r} is not a size, such as 8MB, 512KiB or 4096")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return round(float(match[1]) * float((1024 if match[3] else 1000) ** power))


def _words(value: str | Sequence[str]) -> list[str]:
    joined = value if isinstance(value, str) else ",".join(value)
    return [word.strip().lower() for word in joined.split(",") if word.strip()]


def _contains(name: str, words: list[str]) -> bool:
    return any(word in name.lower() for word in words)


def _largest(cases: list[Case], count: int) -> list[Case]:
    by_operator = defaultdict(list)
    for case in cases:
        by_operator[case.op].append(case)
    return [
        case
        for group in by_operator.values()
        for case in heapq.nlargest(count, group, key=lambda case: (case.nbytes, case.id))
    ]


def _keep(cases: list[Case], wanted: list[Case]) -> list[Case]:
    ids = {case.id for case in wanted}
    return [case for case in cases if case.id in ids]
