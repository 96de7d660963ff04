"""What one `run` command covered."""

from collections.abc import Sequence

from msgspec import Struct

from opgauge.records.case import Case
from opgauge.records.result import Result


class Summary(Struct, frozen=True, kw_only=True):
    results: list[Result]
    # All that were asked for, with a kernel or not.
    cases: Sequence[Case]
    ops_with_kernel: set[str]
    folder: str
    # How many of the results were in the folder already.
    resumed: int
    # Derived edge cases that did not count.
    moot: int
    # Whether the library was judged on a CPU, where its kernels are only PyTorch references.
    has_references: bool = False
