"""These helpers make text from outside, such as a file's name or a compiler's message, fit to be stored."""

import re
import shlex
from collections.abc import Iterable

# This is how Python holds a byte of a file's name that is not UTF-8.
_RAW_BYTE = re.compile("[\udc80-\udcff]")


def shell_command(words: Iterable[str]) -> str:
    """The same as `shlex.join`, but always valid text: a path's bytes that are not UTF-8 are left to `printf`."""
    return _RAW_BYTE.sub(lambda byte: f"""'"$(printf '\\{ord(byte[0]) & 0xFF:o}')"'""", shlex.join(words))


def valid_text(text: str) -> str:
    """The text with each lone surrogate spelled out, as in `\\udce9`, so that it can be encoded.

    Python makes those of a file name's bytes that are not UTF-8, and of a JSON escape such as `\\ud800`.
    """
    return text.encode(errors="backslashreplace").decode()


def ends_of(text: str, kept: int) -> str:
    """Shortens a text to `kept` characters by cutting out its middle, since a message has its cause at one end."""
    half = kept // 2
    return text if len(text) <= kept else f"{text[:half]} ... {text[len(text) - half :]}"
