"""An attempt is one reply of a language model, with how it was judged. This module keeps attempts on disk."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from opgauge.generate.llm import Stop
from opgauge.records.errors import OpgaugeError
from opgauge.records.files import replacing

FORMAT_VERSION = 1


class Evaluation(Struct, frozen=True, kw_only=True):
    """What the judge found when it ran an attempt's kernel on some cases."""

    passed: bool
    feedback: str
    # Geometric means over the cases.
    speedup: float | None = None
    over_floor: float | None = None


class Attempt(Struct, frozen=True, kw_only=True):
    """One request to the language model, its reply, and the evaluations of the kernel in that reply."""

    format: int = FORMAT_VERSION
    number: int
    model: str
    language: str
    # The ids of the cases that it was shown and judged on.
    cases: list[str]
    messages: list[dict[str, str]]
    reply: str
    is_cut_off: bool
    tokens: int
    # The evaluation on those cases, which is None until it has been judged.
    verdict: Evaluation | None = None
    # The evaluation on cases and a seed that the model never saw. This is never fed back.
    confirmation: Evaluation | None = None
    confirmation_seed: int | None = None
    # Whether those evaluations were made with --own-kernels. A command with the other setting makes them again.
    own_kernels: bool = False
    # Why the reply ended early, if it did. Older attempts have only `is_cut_off`.
    stop: Stop | None = None


class _Versioned(Struct):
    """The one field that every format of an attempt has, which is read before the rest."""

    format: int


class Attempts:
    """The attempts at one operator, in order. Each is a JSON file in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._by_number = {each.number: each for each in map(_read, folder.glob("[0-9]*.json"))}

    def __iter__(self) -> Iterator[Attempt]:
        return iter([self._by_number[number] for number in sorted(self._by_number)])

    def __len__(self) -> int:
        return len(self._by_number)

    def save(self, attempt: Attempt) -> None:
        with replacing(self.folder / f"{attempt.number:03}.json") as draft:
            draft.write_bytes(msgspec.json.format(msgspec.json.encode(attempt)))
        self._by_number[attempt.number] = attempt

    def save_code(self, attempt: Attempt, code: str, suffix: str) -> None:
        with replacing(self.folder / f"{attempt.number:03}{suffix}") as draft:
            draft.write_text(code, encoding="utf-8")


@contextmanager
def open_attempts(folder: Path) -> Iterator[Attempts]:
    """Locks the folder against a second command, which would pay for the same attempts."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "attempts.lock").open("a")
    except OSError as error:
        raise OpgaugeError(f"{folder}: cannot write there: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OpgaugeError(f"{folder}: another command is generating there") from None
        yield Attempts(folder)


def _read(path: Path) -> Attempt:
    try:
        content = path.read_text(encoding="utf-8-sig")
        if (version := msgspec.json.decode(content, type=_Versioned).format) > FORMAT_VERSION:
            raise OpgaugeError(f"{path}: format {version} needs a newer opgauge; this one reads up to {FORMAT_VERSION}")
        return msgspec.json.decode(content, type=Attempt)
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise OpgaugeError(f"{path}: not a readable attempt: {error}") from None
