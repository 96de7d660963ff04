"""A metric is a formula in bench.json, such as `2 * 4 * numel(shapes.x)` for the bytes that a case moves."""

import re
from collections.abc import Mapping
from typing import Any

from opgauge.cases.readers.webgpu.schema import CaseEntry
from opgauge.cases.readers.webgpu.tensors import plain_value
from opgauge.records.arguments import DTYPES, MAX_INTEGER

# People write `.5` and `2.`, but Jinja wants a digit on each side of the point.
_NUMBER_WITH_POINT = re.compile(r"(?<![\w.)\]])(?=\.?\d)(\d*)\.(\d*)")


def stated_work(case: CaseEntry, kind: str, attrs: Mapping[str, Any], unsupported: set[str]) -> int | None:
    """Returns the value of the case's first metric of this kind. One that has none is added to `unsupported`."""
    formula = next((str(each.value) for each in case.bench.metrics if each.type.strip().lower() == kind), None)
    if formula is None:
        return None
    ports = case.outputs | case.inputs
    shapes = {name: port.shape for name, port in ports.items()}
    names = {
        "args": {name: plain_value(v) if type(v) is str else v for name, v in (case.vars | case.args).items()},
        "ranks": {name: len(shape) for name, shape in shapes.items()},
        "tensorDtypes": {name: port.dtype for name, port in ports.items()},
        "dtypeBytes": lambda name: DTYPES[name].itemsize,
    }
    try:
        if 0 <= (work := round(evaluate_metric(formula, shapes, attrs, **names))) <= MAX_INTEGER:
            return work
        unsupported.add(f"a {kind} metric that comes to {work}")
    except ValueError as error:
        unsupported.add(str(error))
    return None


def evaluate_metric(text: str, shapes: Mapping[str, list[int]], attrs: Mapping[str, Any], **names: Any) -> float:
    """Raises ValueError, with the cause, for what it cannot work out."""
    from opgauge.expressions import as_number, evaluate

    expression = _NUMBER_WITH_POINT.sub(lambda number: f"{number[1] or 0}.{number[2] or 0}", text)
    try:
        return as_number(evaluate(expression, {"shapes": shapes, "attrs": attrs, **names}))
    except ValueError as error:
        raise ValueError(f"metric {text[:80]!r}: {error}") from None
