"""The part of a run's summary that says which variants of a package ran, and which setting won each case."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from opgauge.records.case import Case
from opgauge.records.kernel import PIN_MARK
from opgauge.records.result import Result
from opgauge.report.text import counted, duration, filled_table, ratio

PACKAGES_SHOWN = 12


def variant_lines(results: Sequence[Result]) -> Iterator[str]:
    """For each package, the variants that its manifest chose for the recorded cases."""
    chosen: dict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        if result.variant and result.edge is None and PIN_MARK not in result.kernel:
            chosen[result.kernel][result.variant] += 1
    for kernel, counts in list(chosen.items())[:PACKAGES_SHOWN]:
        yield f"{kernel} ran {', '.join(f'{name} on {count:,}' for name, count in counts.most_common())}."
    if len(chosen) > PACKAGES_SHOWN:
        yield f"Not shown: {counted(len(chosen) - PACKAGES_SHOWN, 'more package')}; `opgauge results` has each variant."


def winner_lines(results: Sequence[Result], cases: Sequence[Case]) -> Iterator[str]:
    """For each case on which a package was timed in several ways, the fastest way that failed no job."""
    rivals: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        if result.variant and result.edge is None:
            rivals[result.case_id, result.kernel.partition(PIN_MARK)[0]].append(result)
    names = {case.id: case.name for case in cases}
    rows = []
    for (case_id, package), own in rivals.items():
        times = {each.kernel: each.timing.kernel_s for each in own if each.timing and each.rank}
        if len(own) > 1 and times:
            best = next(each for each in own if each.kernel == min(times, key=times.__getitem__))
            tunables = [pin for pin in best.kernel.partition(PIN_MARK)[2].split(",") if "=" in pin]
            gain = times[package] / times[best.kernel] if package in times else None
            about = names.get(case_id) or textwrap.shorten(best.args, 60, placeholder=" ...")
            figures = str(len(own)), duration(times[best.kernel]), ratio(gain)
            rows.append([package, case_id[:8], best.variant or "", ", ".join(tunables) or "default", *figures, about])
    header = ["package", "case", "best variant", "best tunables", "tried", "time", "gain", "name"]
    if rows:
        yield from filled_table([header, *rows], left=(*header[:4], "name"))
