"""A row is one mention of a case in a file. Rows from any format merge into distinct cases."""

import re
from functools import lru_cache

from msgspec import Struct

from opgauge.cases.merging.canonical import canonical_arguments
from opgauge.cases.merging.size import stated_output_bytes
from opgauge.records.case import Case, Expected, case_id
from opgauge.records.errors import CaseFileError

_OPERATOR = re.compile(r"[A-Za-z_]\w*(\.\w+)+", re.ASCII)
# The one dropped name whose arguments did not change with it.
_RENAMED = {"aten.sum.SymInt": "aten.sum.dim_IntList"}


class Benchmark(Struct, frozen=True):
    """What a benchmark or test file says of a case besides its arguments."""

    name: str | None = None
    preset: str | None = None
    primary: bool = False
    metric_bytes: int | None = None
    expected: tuple[Expected, ...] = ()


_NO_BENCHMARK = Benchmark()


class Row(Struct, frozen=True):
    place: str
    op: str
    args: str
    model: str | None = None
    count: int | None = None
    synthetic: bool = False
    benchmark: Benchmark | None = None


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
    op: str
    args: str
    nbytes: int
    source: str
    benchmark: Benchmark | None = None
    calls: dict[str, int | None] = {}
    total: int | None = None

    def add(self, row: Row) -> None:
        self.benchmark = self.benchmark or row.benchmark
        if row.model and row.count is not None:
            self.calls[row.model] = (self.calls.get(row.model) or 0) + row.count
        elif row.model:
            self.calls.setdefault(row.model)
        elif row.count is not None:
            self.total = (self.total or 0) + row.count

    def case(self) -> Case:
        # A model that is named without a count made the call at least once.
        calls = {model: 1 if count is None else count for model, count in self.calls.items()}
        # The data set's totals count the same calls as the traces do, so the two are not added.
        count = max(sum(calls.values()), self.total or 0) if calls or self.total is not None else 1
        benchmark = self.benchmark or _NO_BENCHMARK
        return Case(
            id=case_id(self.op, self.args),
            op=self.op,
            args=self.args,
            count=count,
            nbytes=self.nbytes,
            calls=tuple(sorted(calls.items())),
            source=self.source,
            name=benchmark.name,
            preset=benchmark.preset,
            primary=benchmark.primary,
            metric_bytes=benchmark.metric_bytes,
            expected=benchmark.expected,
        )


class CaseCollector:
    """Merges rows, in the order of their first mention."""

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
        return [tally.case() for tally in self._by_case.values()]
