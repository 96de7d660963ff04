"""A trace is a log of one model's calls: `Operator: NAME`, then lines of `cnt: N, ARGS`. This module reads it."""

import re
from collections.abc import Iterator
from pathlib import Path

from opgauge.cases.merging.rows import Row, operator_name
from opgauge.records.errors import CaseFileError

_HEADER = re.compile(r"operator\s*:(.*)", re.IGNORECASE)
_CALL = re.compile(r"cnt\s*:\s*([0-9]{1,19})\s*[,;\t]\s*(.*)", re.IGNORECASE)
_TRACE_LINE = re.compile(r"^[^\S\n]*(operator|cnt)[^\S\n]*:", re.IGNORECASE | re.MULTILINE)
_FAMILIES = {"hf_train": "HuggingFace/", "timm_train": "TIMM/", "torchbench_train": "TorchBench/"}


def is_trace(text: str) -> bool:
    return _TRACE_LINE.search(text) is not None


def read_trace(text: str, path: Path) -> Iterator[Row]:
    model = _FAMILIES.get(path.absolute().parent.name, "") + path.stem.removesuffix("_training")
    op = None
    for number, raw in enumerate(text.split("\n"), 1):
        line, place = raw.strip(), f"line {number}"
        if call := _CALL.fullmatch(line):
            if op is None:
                raise CaseFileError("a case comes before any `Operator:` line", place=place)
            yield Row(place, op, call[2], model, int(call[1]))
        elif header := _HEADER.fullmatch(line):
            try:
                op = operator_name(header[1])
            except ValueError as error:
                raise CaseFileError(str(error), place=place) from None
        elif line and not line.startswith("#"):
            is_title = op is None and "((" not in line and not is_trace(line)
            if not is_title:
                cause = f"expected `Operator: NAME` or `cnt: COUNT, ARGS`, found {line[:80]!r}"
                raise CaseFileError(cause, place=place)
