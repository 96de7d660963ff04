"""This module gives argument text its canonical spelling, quickly enough for a whole corpus.

Parsing every case whole takes several times as long. The corpus's 18,208 cases are made of only
7,201 distinct tensors and 2,433 patterns of text around them, so each of those is worked out once.
"""

import re
from contextlib import suppress
from functools import lru_cache

from opgauge.records.argument_text import MAX_CHARACTERS, parse_arguments, tensor_spec
from opgauge.records.arguments import Arguments, Dtype

_NUMBER = "(?:[1-9][0-9]*|0)"
_RECORDED_TENSOR = re.compile(
    rf"T\(\[((?:{_NUMBER}(?:, {_NUMBER})*)?)\], ({'|'.join(dtype.name for dtype in Dtype)})"
    rf"(?:, stride=\(({_NUMBER}(?:(?:, {_NUMBER})+|,))\))?\)"
)
_PLACEHOLDER = "T([], b8)"


def canonical_arguments(text: str) -> tuple[str, int]:
    """The same as `str(parse_arguments(text))`, and the bytes of the tensors in it."""
    parts = _RECORDED_TENSOR.findall(text) if len(text) <= MAX_CHARACTERS else []
    if len(parts) == text.count("T") - text.count("True") and "#" not in text and "\\" not in text:
        # Any error is raised again below, where it can quote the text as it was written.
        with suppress(ValueError):
            if template := _template(_RECORDED_TENSOR.sub(_PLACEHOLDER, text)):
                texts, sizes = zip(*(_tensor(*part) for part in parts), strict=True)
                return template % texts, sum(sizes)
    arguments = parse_arguments(text)
    return str(arguments), sum(tensor.nbytes for tensor in arguments.tensors())


@lru_cache(maxsize=16384)
def _tensor(shape: str, dtype: str, stride: str) -> tuple[str, int]:
    sizes, steps = ([int(number) for number in text.split(",") if number] for text in (shape, stride))
    spec = tensor_spec(sizes, dtype, steps or None)
    return str(spec), spec.nbytes


@lru_cache(maxsize=4096)
def _template(pattern: str) -> str | None:
    """The pattern's canonical text, with `%s` for each placeholder.

    It is None unless every placeholder is a positional tensor, since keywords get reordered and strings are text.
    """
    arguments = parse_arguments(pattern)
    if len(list(Arguments(arguments.positional, {}).tensors())) != pattern.count(_PLACEHOLDER):
        return None
    text = str(arguments)
    if text.count(_PLACEHOLDER) != pattern.count(_PLACEHOLDER):
        return None
    return text.replace("%", "%%").replace(_PLACEHOLDER, "%s")
