"""This module records the operator calls of a Python script as it runs."""

import runpy
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from opgauge.tracing.recording import Recording


def record_script(path: Path, arguments: Sequence[str], label: str) -> tuple[Recording, str | None]:
    """Returns the recording, and how the script failed, if it did. What it called until then is kept."""
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.absolute().parent))
    recording, failure = Recording(label), None
    with recording, redirect_stdout(sys.stderr):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except SystemExit as ending:
            failure = f"exited with {ending.code}" if ending.code else None
        except KeyboardInterrupt:
            failure = "was interrupted"
        except Exception as error:
            traceback.print_exc()
            failure = f"raised {type(error).__name__}"
    return recording, failure
