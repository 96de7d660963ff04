"""The part of a run's summary that sets several kernels side by side."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from opgauge.records.result import Result
from opgauge.report.text import counted, duration, filled_table, ratio, size

CASES_SHOWN = 12


def ranking_lines(results: Sequence[Result]) -> Iterator[str]:
    """The kernels in their order on each case, and how often each came first. Nothing if no case had several."""
    by_case: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        if result.rank is not None:
            by_case[result.case_id].append(result)
    if not by_case:
        return
    rows = [["operator", "case", "rank", "kernel", "time", "speedup", "peak memory", "arguments"]]
    for rivals in list(by_case.values())[:CASES_SHOWN]:
        for place, each in enumerate(
            sorted(rivals, key=lambda each: (each.rank, each.timing and each.timing.kernel_s))
        ):
            assert each.timing is not None
            op, case, args = (each.op, each.case_id[:8], each.args) if place == 0 else ("", "", "")
            figures = duration(each.timing.kernel_s), ratio(each.timing.speedup), size(each.timing.kernel_peak_bytes)
            rows.append(
                [op, case, str(each.rank), each.kernel, *figures, textwrap.shorten(args, 80, placeholder=" ...")]
            )
    yield from filled_table(rows, left=("operator", "case", "kernel", "arguments"))
    if len(by_case) > CASES_SHOWN:
        yield f"Not shown: {counted(len(by_case) - CASES_SHOWN, 'more case')}; `opgauge results` gives every rank."
    firsts = Counter(each.kernel for rivals in by_case.values() for each in rivals if each.rank == 1)
    listed = ", ".join(f"{kernel} on {number:,}" for kernel, number in firsts.most_common(CASES_SHOWN))
    yield f"First or tied for first, of {counted(len(by_case), 'case')}: {listed}."
