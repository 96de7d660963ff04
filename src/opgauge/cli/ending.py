"""This module runs a command line, and turns every way in which it can end into a message and an exit status."""

import sys
import traceback
from enum import IntEnum
from pathlib import Path

import click

from opgauge.cli import EXIT_ERROR, EXIT_INTERRUPTED
from opgauge.cli.interrupts import Interrupts
from opgauge.cli.streams import guard_streams, show_log, tell
from opgauge.records.errors import OpgaugeError


class _OwnStatus(IntEnum):
    """An exit status that can be told from a library's: click and rich call `sys.exit(1)` on troubles of their own."""

    KERNEL_FAILED = 1


# A command ends with `sys.exit(EXIT_FAILED)` if a kernel failed. Nothing else leads to status 1.
EXIT_FAILED = _OwnStatus.KERNEL_FAILED
# What a shell reports for any program that writes to a pipe whose reader has gone.
EXIT_PIPE_CLOSED = 141

_RESUMABLE_COMMANDS = ("run", "generate")


def run_with_guarded_streams(args: list[str], interrupts: Interrupts) -> int:
    """The same as `run_command_line`, but the status also tells if anything that was printed has been lost."""
    out, err = guard_streams()
    status = run_command_line(args, interrupts)
    sys.stdout.flush()
    sys.stderr.flush()
    failures = [failure for failure in (out.failure, err.failure) if failure]
    if out.failure and not isinstance(out.failure, BrokenPipeError):
        tell(f"cannot write to stdout: {out.failure.strerror}")
    if not failures or status in (EXIT_ERROR, EXIT_INTERRUPTED):
        return status
    return EXIT_PIPE_CLOSED if all(isinstance(failure, BrokenPipeError) for failure in failures) else EXIT_ERROR


def run_command_line(args: list[str], interrupts: Interrupts) -> int:
    """Returns the exit status, having said on stderr what went wrong."""
    show_log()
    try:
        # The commands take their exit status from this module, so they cannot be imported at its top.
        from opgauge.cli.commands import main

        with interrupts.unwinding():
            main(args, prog_name="opgauge", standalone_mode=False)
    except SystemExit as ending:
        if ending.code is EXIT_FAILED or not ending.code:
            return int(ending.code or 0)
        tell(f"stopped early, by {_described(ending)}")
        return EXIT_ERROR
    except (Exception, KeyboardInterrupt) as error:
        if interrupts.was_pressed or any(isinstance(each, KeyboardInterrupt) for each in (error, error.__cause__)):
            _explain_interrupt(error, args)
            return EXIT_INTERRUPTED
        _explain(error)
        return EXIT_ERROR
    return 0


def _explain_interrupt(error: BaseException, args: list[str]) -> None:
    resumes = " The same command resumes the run." if args and args[0] in _RESUMABLE_COMMANDS else ""
    tell(str(error) if isinstance(error, OpgaugeError) else f"interrupted.{resumes}")


def _explain(error: BaseException) -> None:
    match error:
        case OpgaugeError():
            tell(str(error))
        case click.ClickException():
            error.show()
        case click.Abort(__cause__=BaseException() as cause):
            _explain(cause)
        case UnicodeEncodeError(encoding="utf-8"):
            name = error.object[max(error.start - 200, 0) : error.end + 200]
            tell(f"a path or a name is not UTF-8 text; rename it: {name!r}")
        case OSError(strerror=str(cause)):
            tell(f"{error.filename}: {cause}" if error.filename else cause)
        case MemoryError():
            tell("out of memory")
        case _:
            if sys.flags.dev_mode:
                traceback.print_exception(error)
            tell(f"unexpected {_described(error)}. This may be a bug; PYTHONDEVMODE=1 shows the calls that led to it")


def _described(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}: {error}"
