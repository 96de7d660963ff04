"""Feedback is one kernel's results in a few lines, for a language model or for a failed test's message."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from opgauge.records.definition import BACKWARD, GRADIENTS
from opgauge.records.result import Result, Timing
from opgauge.records.text import ends_of
from opgauge.report.causes import trouble_groups, unsupported
from opgauge.report.text import counted, duration, escape_controls, size

USUAL_CHARACTERS = 2000
LEAST_CHARACTERS = 200
PROBLEMS_SHOWN = 3
SLOWEST_SHOWN = 3
ARGUMENT_CHARACTERS = 240
_GRADIENTS = re.compile(rf"'{GRADIENTS}': \['.*?'\](, )?")
_ADDRESS = re.compile(r"0x[0-9a-f]{8,}")


def feedback_text(results: Sequence[Result], most_characters: int) -> str:
    if most_characters < LEAST_CHARACTERS:
        raise ValueError(f"feedback needs at least {LEAST_CHARACTERS} characters")
    statuses = Counter(result.status for result in results).most_common()
    head = f"{counted(len(results), 'case')}: {', '.join(f'{count} {status}' for status, count in statuses)}."
    examples = [group.example for group in trouble_groups(results)]
    failures = [result for result in examples if result.failed]
    problems = (failures or examples)[: min(PROBLEMS_SHOWN, most_characters // LEAST_CHARACTERS)]
    declines = [f"It declines when {conditions}." for _, _, conditions in unsupported(results)]
    speeds = [] if failures else [*_speeds(results), *declines]
    room = (most_characters - len(head) - min(len("\n".join(speeds)), most_characters // 2)) // max(len(problems), 1)
    text = escape_controls("\n".join([head, *(_problem(result, room - 2) for result in problems), *speeds]))
    return _shortened(text, most_characters)


def _problem(result: Result, room: int) -> str:
    check = f" ({result.check})" if result.check else ""
    edge = f", edge case {result.edge}," if result.edge and not result.condition else ""
    owner = "" if result.kernel == "candidate" else f"{result.kernel}: "
    args = _shortened(_shown(result.args), min(ARGUMENT_CHARACTERS, room // 3))
    head = f"{owner}{result.status}{check}{edge} on {result.op}{args}: "
    return head + _shortened(_ADDRESS.sub("0x", result.message), room - len(head))


def _speeds(results: Sequence[Result]) -> Iterator[str]:
    timed = [(result, result.timing) for result in results if result.timing]
    for backward in dict.fromkeys(_pass_of(result) for result, _ in timed):
        yield from _speedup_and_memory([timing for result, timing in timed if _pass_of(result) == backward], backward)
    distances = sorted(((each.over_floor, at) for at, (_, each) in enumerate(timed) if each.over_floor), reverse=True)
    if distances:
        mean = geometric_mean(distance for distance, _ in distances)
        yield f"It takes {mean:.2f}x the floor, the least time that the hardware allows. Furthest from it:"
    for distance, at in distances[:SLOWEST_SHOWN]:
        result, timing = timed[at]
        baseline = f", baseline {duration(timing.baseline_s)}" if timing.baseline_s else ""
        times = f"{duration(timing.kernel_s)}{baseline}, {timing.bound}-bound"
        yield f"  {distance:.2f}x ({times}) on {_pass_of(result)}{_shortened(_shown(result.args), ARGUMENT_CHARACTERS)}"
    yield from dict.fromkeys(
        f"Warning: {each.warnings['constant']}." for each in results if "constant" in each.warnings
    )
    if tolerated := sum("accuracy" in result.warnings for result in results):
        yield f"{counted(tolerated, 'case')} passed only because the baseline misses the error bound too."


def _speedup_and_memory(timings: Sequence[Timing], backward: str) -> Iterator[str]:
    where = " in the backward pass" if backward else ""
    if speedups := [timing.speedup for timing in timings if timing.speedup]:
        verdicts = Counter(timing.verdict for timing in timings if timing.verdict).most_common()
        listed = ", ".join(f"{count} {verdict}" for verdict, count in verdicts)
        yield f"Speedup over the baseline{where}: {geometric_mean(speedups):.2f}x ({listed})."
    if (largest := max(timings, key=lambda timing: timing.baseline_peak_bytes or 0)).baseline_peak_bytes:
        own, baseline = size(largest.kernel_peak_bytes), size(largest.baseline_peak_bytes)
        yield f"Peak memory{' over both passes' if backward else ''}: {own}, and the baseline's is {baseline}."


def _pass_of(result: Result) -> str:
    return "the backward pass of " if result.op.endswith(BACKWARD) and result.op.count(".") == 1 else ""


def _shown(args: str) -> str:
    """Without the note of which tensors require a gradient, which their author knows."""
    return _GRADIENTS.sub("", args)


def _shortened(text: str, room: int) -> str:
    """Shortens a text to `room` characters, the dots included."""
    return text if len(text) <= room else ends_of(text, max(room - len(" ... "), 0))
