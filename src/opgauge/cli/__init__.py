"""This package is the `opgauge` command.

Importing it imports nothing else, so that `main` is there to catch a Ctrl-C that comes while the rest is loading.
"""

import sys

__all__ = ["main"]

EXIT_ERROR = 2
EXIT_INTERRUPTED = 130


def main(args: list[str] | None = None, *, standalone_mode: bool = True) -> int:
    """Runs one command line, by default this process's own, and exits with its status.

    Without `standalone_mode` it returns the status, and leaves the caller's streams and signal handlers alone.
    """
    try:
        from opgauge.cli.interrupts import Interrupts

        interrupts = Interrupts()
        if standalone_mode:
            interrupts.install()
        from opgauge.cli.ending import run_command_line, run_with_guarded_streams

        run = run_with_guarded_streams if standalone_mode else run_command_line
        status = run(sys.argv[1:] if args is None else args, interrupts)
    except KeyboardInterrupt:
        status = EXIT_INTERRUPTED
    except Exception as error:
        # The installation is broken. Python would exit with 1, which means that a kernel failed.
        sys.excepthook(type(error), error, error.__traceback__)
        status = EXIT_ERROR
    if standalone_mode:
        sys.exit(status)
    return status
