"""JSON whose objects know their line, so that a message can point at a bad case."""

import json
import json.decoder
import json.scanner
from typing import Any


class LocatedObject(dict[str, Any]):
    line = 1


def decode_located(text: str, start: int) -> tuple[Any, int]:
    """The value that begins at `start`, and the offset of its end. Text around it is left alone."""
    offset, line = 0, 1

    def parse_object(position: tuple[str, int], *rest: Any) -> tuple[LocatedObject, int]:
        nonlocal offset, line
        line += text.count("\n", offset, position[1])
        offset = position[1]
        located = LocatedObject()
        located.line = line
        fields, end = json.decoder.JSONObject(position, *rest)  # type: ignore[attr-defined]
        located.update(fields)
        return located, end

    # Only the standard library's Python scanner lets a caller see offsets.
    decoder: Any = json.JSONDecoder()
    decoder.parse_object = parse_object
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    value, end = decoder.raw_decode(text, start)
    return value, end
