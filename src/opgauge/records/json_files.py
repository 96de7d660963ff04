"""Reads JSON files into validated records, with errors that name the file and the place in it."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from opgauge.records.errors import OpgaugeError

_Record = TypeVar("_Record")

MAX_FILE_BYTES = 256 * 2**20


def read_text(file: Path) -> str:
    try:
        if (size := file.stat().st_size) > MAX_FILE_BYTES:
            raise OpgaugeError(f"{file}: the file has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}")
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise OpgaugeError(f"{file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise OpgaugeError(f"{file}, line {line}: not UTF-8 text: save it as UTF-8") from None


def parse_json(text: str, file: Path, first_line: int = 1) -> Any:
    """It takes `NaN` and `Infinity` too, since Python writes them."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise OpgaugeError(f"{file}, {place}: not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError):
        raise OpgaugeError(f"{file}, line {first_line}: the JSON is nested too deeply, or has a huge number") from None


def has_keys(file: Path, keys: frozenset[str], *, if_damaged: bool = False) -> bool:
    """Whether a file holds an object with all of these keys, or all but one, which its reader will then ask for.

    A file that does not parse counts if it has all of the words, or with `if_damaged`.
    """
    if file.stat().st_size > MAX_FILE_BYTES:
        return False
    # Without its NULs a UTF-16 file is recognised too, and then gets its message.
    content = file.read_bytes().replace(b"\0", b"")
    if (words := sum(f'"{key}"'.encode() in content for key in keys)) < len(keys) - 1 and not if_damaged:
        return False
    try:
        data = json.loads(content)
    except (RecursionError, ValueError):
        return if_damaged or words == len(keys)
    return isinstance(data, dict) and len(keys - data.keys()) <= 1


def validated(data: Any, kind: type[_Record], place: str | Path) -> _Record:
    try:
        record = msgspec.convert(data, kind)
        # It must be fit to send to a worker.
        msgspec.msgpack.encode(record)
    except msgspec.ValidationError as error:
        raise OpgaugeError(f"{place}: {_with_key(str(error), data, kind)}") from None
    except (UnicodeEncodeError, OverflowError):
        raise OpgaugeError(f"{place}: it has a string that is not Unicode, or an integer beyond 64 bits") from None
    return record


def _with_key(message: str, data: Any, kind: type) -> str:
    """msgspec writes `[...]` for a key of a map. This finds the entry that gives the same error by itself."""
    if (found := re.search(r"`\$\.(\w+)\[\.\.\.\]", message)) is not None:
        with suppress(AttributeError, KeyError):
            for key, value in data[found[1]].items():
                try:
                    msgspec.convert(data | {found[1]: {key: value}}, kind)
                except msgspec.ValidationError as error:
                    if str(error) == message:
                        return message.replace("[...]", f".{key}", 1)
    return message
