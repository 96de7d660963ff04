"""The report is one HTML file that needs nothing else. It holds its data packed, and only shows them as text."""

import base64
import gzip
import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Any

import msgspec

from opgauge.records.case import Case
from opgauge.records.files import replacing
from opgauge.records.result import Result
from opgauge.records.text import ends_of
from opgauge.report.scores import Scorer, scorers
from opgauge.report.totals import case_totals

_HERE = Path(__file__).parent
# The run folder has the rest. Spelled-out values or a compiler's output can take tens of kilobytes.
LONGEST_TEXT = 1500
_TIMES = (
    "kernel_s",
    "baseline_s",
    "kernel_host_s",
    "speedup",
    "speedup_low",
    "speedup_high",
    "over_floor",
    "tflop_per_s",
)


def write_page(path: Path, title: str, cases: Sequence[Case], results: Sequence[Result]) -> None:
    """Writes the report. With no results, it shows the cases alone."""
    data = msgspec.json.encode(_data(title, cases, results))
    script = "".join((_HERE / name).read_text(encoding="utf-8") for name in ("parts.js", "roofline.js", "page.js"))
    page = Template((_HERE / "page.html").read_text(encoding="utf-8")).substitute(
        data=base64.b64encode(gzip.compress(data, 6, mtime=0)).decode(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with replacing(path) as draft:
        draft.write_text(page, encoding="utf-8")


def _data(title: str, cases: Sequence[Case], results: Sequence[Result]) -> dict[str, Any]:
    models = {model: at for at, model in enumerate(sorted({model for case in cases for model in case.models}))}
    positions = {case.id: at for at, case in enumerate(cases)}
    is_mixed = len({result.hardware for result in results}) > 1
    data = {
        "title": title,
        "models": list(models),
        "cases": [
            [case.id, case.op, _short(case.args), case.count, case.nbytes, [models[each] for each in case.models]]
            for case in cases
        ],
        "results": [
            _result(result, cases[positions[result.case_id]], positions[result.case_id])
            | ({"hardware": result.hardware} if is_mixed else {})
            for result in results
        ],
    }
    if not results:
        return data | {"byOperator": case_totals(cases, "operator"), "byModel": case_totals(cases, "model")}
    return data | {"scores": [_scores(scorer, cases) for scorer in scorers(results, cases)]}


def _scores(scorer: Scorer, cases: Sequence[Case]) -> dict[str, Any]:
    results, left = scorer.results, _left_to_save(cases, scorer.results)
    operators = [
        msgspec.structs.asdict(score) | {"left_s": left.get((score.name, score.kernel))}
        for score in scorer.by_operator()
    ]
    timings = [result.timing for result in results if result.timing]
    return {
        "environments": sorted({f"{each.hardware}: {each.environment.get('timer', each.device)}" for each in results}),
        "overall": scorer.overall(),
        "byOperator": operators,
        "byModel": scorer.by_model(),
        "bandwidth": max((each.nbytes / each.memory_s for each in timings if each.memory_s), default=0),
        "matrixRate": max(
            (each.flops / each.compute_s for each in timings if each.flops and each.compute_s), default=0
        ),
    }


def _result(result: Result, case: Case, position: int) -> dict[str, Any]:
    record: dict[str, Any] = {"case": position, "kernel": result.kernel, "status": result.status}
    record |= {
        "edge": result.edge,
        "check": result.check,
        "args": None if result.args == case.args else _short(result.args),
    }
    record["message"] = _short(result.message or "; ".join(result.warnings.values()))
    record["reproduce"] = result.reproduce if result.failed else None
    if timing := result.timing:
        record |= {name: float(f"{value:.4g}") for name in _TIMES if (value := getattr(timing, name))}
        record |= {"rank": result.rank, "peak": timing.kernel_peak_bytes, "baseline_peak": timing.baseline_peak_bytes}
        record |= {"verdict": timing.verdict, "bound": timing.bound}
        record["intensity"] = float(f"{timing.flops / timing.nbytes:.3g}") if timing.flops and timing.nbytes else None
    return {name: value for name, value in record.items() if value not in (None, "")}


def _left_to_save(cases: Sequence[Case], results: Sequence[Result]) -> dict[tuple[str, str | None], float]:
    """The time between the floor and the quicker of kernel and baseline, summed over the recorded calls."""
    counts = {case.id: case.count for case in cases}
    left: dict[tuple[str, str | None], float] = defaultdict(float)
    for result in results:
        if (timing := result.timing) and timing.nbytes:
            best_s = min(timing.kernel_s, timing.baseline_s or timing.kernel_s)
            left[result.op, result.kernel] += counts[result.case_id] * max(best_s - timing.floor_s, 0)
    return left


def _short(text: str) -> str:
    return ends_of(text, LONGEST_TEXT)
