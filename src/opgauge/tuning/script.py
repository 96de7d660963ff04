"""Tunes the `step` of a Python script."""

import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from opgauge.records.errors import OpgaugeError
from opgauge.tuning.tune import Request, tune

_MODULE = "opgauge_tuned_script"


def tune_script(path: Path, arguments: Sequence[str], request: Request) -> None:
    """The script is imported, so a training loop under `if __name__ == "__main__"` does not run."""
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.absolute().parent))
    loader = importlib.machinery.SourceFileLoader(_MODULE, str(path.absolute()))
    spec = importlib.util.spec_from_loader(_MODULE, loader)
    assert spec is not None
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    with redirect_stdout(sys.stderr):
        try:
            loader.exec_module(module)
        except (Exception, SystemExit) as error:
            raise _reported(path, error) from None
        if not callable(step := getattr(module, "step", None)):
            raise OpgaugeError(f"{path}: it must define `step`, a function that runs one step of the model")
        try:
            _, summary = tune(step, request)
        except Exception as error:
            if any(each.filename == loader.path for each in traceback.extract_tb(error.__traceback__)):
                raise _reported(path, error) from None
            raise
    print(summary)


def _reported(path: Path, error: BaseException) -> OpgaugeError:
    traceback.print_exception(error)
    return OpgaugeError(f"{path} raised {type(error).__name__}")
