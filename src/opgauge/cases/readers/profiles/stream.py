"""This module reads the items of a long JSON list one at a time, since a profile can be far larger than memory.

It gives `json` one item at a time. ijson does the same, but takes over twice as long and refuses a NaN.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from opgauge.records.errors import CaseFileError

MAX_CHARACTERS = 16 * 2**30
MAX_EVENT_CHARACTERS = 16 * 2**20
_CHUNK = 2**20
_SEPARATOR = re.compile(r"[\s,]*")


class EventStream:
    """The events of a list whose opening bracket has been read. `count` is how many it has given so far."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._characters = 0
        self.count = 0

    def __iter__(self) -> Iterator[Any]:
        # The profiler does not escape control characters in the names that users give.
        decode = json.JSONDecoder(strict=False).raw_decode
        text, position = "", 0
        while True:
            start = _SEPARATOR.match(text, position).end()  # type: ignore[union-attr]
            if text.startswith("]", start):
                break
            try:
                event, position = decode(text, start)
            except json.JSONDecodeError as error:
                # Most often the event just goes on in the next chunk.
                text, position = text[position:] + self._more(len(text) - position, error.msg), 0
            else:
                self.count += 1
                yield event
        # A gzip file's checksum is at its end.
        while self._read():
            pass

    def _more(self, waiting: int, fault: str) -> str:
        place = f"after event {self.count:,}"
        if waiting > MAX_EVENT_CHARACTERS:
            cause = f"the profile is damaged ({fault}), or an event has over {MAX_EVENT_CHARACTERS:,} characters"
            raise CaseFileError(cause, place=place)
        if not (chunk := self._read()):
            cause = f"the profile is cut short or damaged ({fault}); let the profiler finish, or copy the file again"
            raise CaseFileError(cause, place=place)
        return chunk

    def _read(self) -> str:
        chunk = self._file.read(_CHUNK)
        self._characters += len(chunk)
        if self._characters > MAX_CHARACTERS:
            raise CaseFileError(f"the profile has over {MAX_CHARACTERS:,} characters; record fewer steps")
        return chunk
