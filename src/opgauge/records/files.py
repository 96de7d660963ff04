"""This module writes a user's file in one step, so that a failure never leaves half of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from opgauge.records.errors import OpgaugeError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives the path of a draft to write. It takes the file's place only once it is whole."""
    draft = path.absolute().parent / f".{path.name}.{os.getpid()}"
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        raise OpgaugeError(f"{path}: cannot write it: {error.strerror or error}") from None
    except UnicodeError:
        raise OpgaugeError(f"{path}: cannot write it: a name is not valid text") from None
    finally:
        with suppress(OSError):
            draft.unlink()
