"""This module turns a submission that has ended into the body of its answer."""

from statistics import geometric_mean

import msgspec
from msgspec import structs

from opgauge.records.result import Result
from opgauge.report.feedback import USUAL_CHARACTERS, feedback_text
from opgauge.report.listings import result_record
from opgauge.service.paths import PathFilter


def encoded_answer(results: list[Result], passed: bool, paths: PathFilter) -> bytes:
    """The JSON of an `Answer`."""
    # Feedback shortens messages, and half a path would be harder to recognise.
    results = [
        structs.replace(each, message=paths.apply(each.message), warnings=paths.apply(each.warnings))
        for each in results
    ]
    speedups = [each.timing.speedup for each in results if each.edge is None and each.timing and each.timing.speedup]
    rows = [{name: value for name, value in result_record(each).items() if name != "reproduce"} for each in results]
    answer = {
        "passed": passed,
        "speedup": geometric_mean(speedups) if passed and speedups else None,
        "feedback": feedback_text(results, USUAL_CHARACTERS),
        "results": rows,
    }
    return msgspec.json.encode(paths.apply(answer))
