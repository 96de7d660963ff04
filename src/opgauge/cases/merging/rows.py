"""A row is one mention of a case in a file. Rows from any format merge into distinct cases."""

import re
from functools import lru_cache

from msgspec import Struct

from opgauge.cases.merging.canonical import canonical_arguments
from opgauge.cases.merging.size import stated_output_bytes
from opgauge.records.arguments import MAX_INTEGER
from opgauge.records.case import Case, Expected, TunableSpace, case_id, merged_spaces
from opgauge.records.errors import CaseFileError
from opgauge.records.text import valid_text

_OPERATOR = re.compile(r"[A-Za-z_]\w*(\.\w+)+", re.ASCII)
# PyTorch has renamed this operator and kept its arguments, so both names mean the same cases.
_RENAMED = {"aten.sum.SymInt": "aten.sum.dim_IntList"}


class CaseMetadata(Struct, frozen=True):
    """What a file such as bench.json says of a case besides its arguments. Most fields are those of `Case`."""

    name: str | None = None
    preset: str | None = None
    primary: bool = False
    metric_bytes: int | None = None
    metric_flops: int | None = None
    expected: tuple[Expected, ...] = ()
    tunable_space: TunableSpace = ()
    # The text that the first release read for this case, which its id is still made from.
    first_args: str | None = None


_NO_METADATA = CaseMetadata()


class Row(Struct, frozen=True):
    """One mention of a case, as its file spells it. `place` is where it stands, such as "line 3"."""

    place: str
    op: str
    args: str
    model: str | None = None
    count: int | None = None
    synthetic: bool = False
    metadata: CaseMetadata | None = None


@lru_cache(maxsize=4096)
def operator_name(text: str) -> str:
    """The canonical name, as in `aten.relu.default`. Raises ValueError for what is no name."""
    name = text.strip().removeprefix("torch.ops.").replace("::", ".")
    if not _OPERATOR.fullmatch(name):
        raise ValueError(f"{text[:80]!r} is not an operator's name, such as aten.add.Tensor")
    namespace, _, rest = name.partition(".")
    if namespace.lower() == "aten":
        name = f"aten.{rest}" if "." in rest else f"aten.{rest}.default"
    return _RENAMED.get(name, name)


class _Tally(Struct):
    """What the rows of one case add up to so far."""

    op: str
    args: str
    nbytes: int
    source: str
    metadata: CaseMetadata | None = None
    calls: dict[str, int | None] = {}
    # The calls in rows that name no model.
    total: int | None = None
    synthetic: bool = True
    tunable_space: TunableSpace = ()

    def add(self, row: Row) -> None:
        self.metadata = self.metadata or row.metadata
        if row.metadata:
            self.tunable_space = merged_spaces(self.tunable_space, row.metadata.tunable_space)
        self.synthetic &= row.synthetic
        model = row.model and valid_text(row.model)
        if model and row.count is not None:
            self.calls[model] = (self.calls.get(model) or 0) + row.count
        elif model:
            self.calls.setdefault(model)
        elif row.count is not None:
            self.total = (self.total or 0) + row.count

    def case(self, identity: str) -> Case:
        # A model that is named without a count made the call at least once.
        calls = {model: 1 if count is None else min(count, MAX_INTEGER) for model, count in self.calls.items()}
        # The data set's totals count the same calls as the traces do, so the two are not added.
        count = max(sum(calls.values()), self.total or 0) if calls or self.total is not None else 1
        metadata = self.metadata or _NO_METADATA
        return Case(
            id=case_id(self.op, identity),
            op=self.op,
            args=self.args,
            count=min(count, MAX_INTEGER),
            nbytes=min(self.nbytes, MAX_INTEGER),
            calls=tuple(sorted(calls.items())),
            source=self.source,
            name=metadata.name and valid_text(metadata.name),
            preset=metadata.preset and valid_text(metadata.preset),
            primary=metadata.primary,
            metric_bytes=metadata.metric_bytes,
            metric_flops=metadata.metric_flops,
            expected=metadata.expected,
            tunable_space=self.tunable_space,
            synthetic=self.synthetic,
        )


class CaseCollector:
    """A collector takes rows from any number of files, and gives their distinct cases in order of first mention."""

    def __init__(self) -> None:
        self._by_case: dict[tuple[str, str], _Tally] = {}
        self._by_spelling: dict[tuple[str, str], _Tally] = {}

    def add(self, row: Row, source: str) -> None:
        spelling = (row.op, row.args)
        if spelling not in self._by_spelling:
            try:
                op, (args, input_bytes) = operator_name(row.op), canonical_arguments(row.args)
                tally = _Tally(op, args, max(input_bytes, stated_output_bytes(op, args)), source)
            except ValueError as error:
                raise CaseFileError(str(error), place=row.place) from None
            self._by_spelling[spelling] = self._by_case.setdefault((op, tally.args), tally)
        self._by_spelling[spelling].add(row)

    def cases(self) -> list[Case]:
        # The first release took some distinct cases for one. Only one of those can keep its id.
        taken, cases = set(self._by_case), []
        for tally in self._by_case.values():
            first_args = tally.metadata and tally.metadata.first_args
            identity = first_args if first_args and (tally.op, first_args) not in taken else tally.args
            taken.add((tally.op, identity))
            cases.append(tally.case(identity))
        return cases
