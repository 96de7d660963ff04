"""This module writes a file or removes a folder, so that a failure never leaves half of one."""

import os
import shutil
import subprocess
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


def remove_tree(folder: Path) -> None:
    try:
        shutil.rmtree(folder, ignore_errors=True)
    except RecursionError:
        # A kernel can nest folders more deeply than Python can follow.
        subprocess.run(["rm", "-rf", "--", folder], check=False)
