"""This module runs a Python script, so that its calls can be recorded."""

import runpy
import sys
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path

from opgauge.tracing.recording import Recording


def record_script(path: Path, arguments: Sequence[str], label: str) -> tuple[Recording, str | None]:
    """Returns the recording, and how the script failed, if it did. What it called until then is kept."""
    recording = Recording(label)
    return recording, run_script(path, arguments, recording)


def run_script(path: Path, arguments: Sequence[str], watching: AbstractContextManager[object]) -> str | None:
    """Runs it inside `watching`, and returns how it failed, if it did."""
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.absolute().parent))
    failure = None
    with watching, redirect_stdout(sys.stderr):
        try:
            runpy.run_path(str(path.absolute()), run_name="__main__")
        except SystemExit as ending:
            failure = f"exited with {ending.code}" if ending.code else None
        except KeyboardInterrupt:
            failure = "was interrupted"
        except Exception as error:
            traceback.print_exc()
            failure = f"raised {type(error).__name__}"
    return failure
