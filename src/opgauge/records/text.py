"""These helpers make text from outside, such as a file's name or a compiler's message, fit to be stored."""

import re
import shlex
import signal
from collections.abc import Iterable
from pathlib import Path

# A crash's message quotes up to this much of what was printed, and as much of the stack.
QUOTED_CHARACTERS = 600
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


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    hint = ", as the system does when memory runs out," if -code == signal.SIGKILL else ""
    return f"was killed by {name}{hint}"


def crash_output(text: str) -> str:
    """The end of what a process printed, and the kernel's part of its stack."""
    # A fault's dump goes on through the judge's own frames and every loaded extension.
    printed, fault, dump = text.partition("Fatal Python error")
    frames = dump.split(f'  File "{Path(__file__).parents[1] / "judge"}')[0].split("Extension modules")[0]
    return (printed[-QUOTED_CHARACTERS:] + fault + frames[:QUOTED_CHARACTERS]).strip()
