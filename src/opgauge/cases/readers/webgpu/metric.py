"""A metric is a formula in bench.json, such as `2 * 4 * numel(shapes.x)` for the bytes that a case moves."""

import re
from collections.abc import Mapping
from typing import Any

# People write `.5` and `2.`, but Jinja wants a digit on each side of the point.
_NUMBER_WITH_POINT = re.compile(r"(?<![\w.)\]])(?=\.?\d)(\d*)\.(\d*)")


def evaluate_metric(text: str, shapes: Mapping[str, list[int]], attrs: Mapping[str, Any]) -> float:
    """Raises ValueError, with the cause, for what it cannot work out."""
    from opgauge.expressions import as_number, evaluate

    expression = _NUMBER_WITH_POINT.sub(lambda number: f"{number[1] or 0}.{number[2] or 0}", text)
    try:
        return as_number(evaluate(expression, {"shapes": shapes, "attrs": attrs}))
    except ValueError as error:
        raise ValueError(f"metric {text[:80]!r}: {error}") from None
