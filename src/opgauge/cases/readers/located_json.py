"""This module decodes JSON into objects that know their line, so that a message can point at a bad case.

It uses `json`, since msgspec takes neither the NaN that Python programs write nor a value amid a copied page's text.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from opgauge.records.errors import CaseFileError

_STRING_OR_BRACE = re.compile(r'"(?:[^"\\]++|\\.)*+"|[{}]')


class LocatedObject(dict[str, Any]):
    """A JSON object, with the line of its file on which it opens."""

    line: int


def decode_located(text: str, start: int, line: int) -> tuple[Any, int]:
    """The value that begins at offset `start`, which is on this `line`, and the offset of its end."""
    objects: list[LocatedObject] = []

    def keep(pairs: list[tuple[str, Any]]) -> LocatedObject:
        objects.append(LocatedObject(pairs))
        objects[-1].line = line
        return objects[-1]

    try:
        value, end = json.JSONDecoder(object_pairs_hook=keep).raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise CaseFileError(f"not valid JSON: {error.msg}", place=f"line {error.lineno}") from None
    except (RecursionError, ValueError):
        raise CaseFileError("the JSON is nested too deeply, or holds an endless number", place=f"line {line}") from None
    if text.find("\n", start, end) >= 0:
        for located, opening_line in zip(objects, _opening_lines(text, start, end, line), strict=True):
            located.line = opening_line
    return value, end


def _opening_lines(text: str, start: int, end: int, line: int) -> Iterator[int]:
    """The line on which each object opens. They come in the order in which they close, as they do from the decoder."""
    still_open = []
    for token in _STRING_OR_BRACE.finditer(text, start, end):
        if token[0] == "{":
            line += text.count("\n", start, token.start())
            start = token.start()
            still_open.append(line)
        elif token[0] == "}":
            yield still_open.pop()
