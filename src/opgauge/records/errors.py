"""Errors that are the user's to fix. The command line turns them into exit status 2."""


class OpgaugeError(Exception):
    """Bad usage or bad input. The message names the cause."""


class CaseFileError(OpgaugeError):
    """A case file that cannot be read. `place` is "line 3" or "row 7", where one is to blame."""

    def __init__(self, cause: str, *, place: str = "", file: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.place = place
        self.file = file

    def __str__(self) -> str:
        return ", ".join(filter(None, [self.file, self.place])) + f": {self.cause}"


def missing_extra(what: str, extra: str) -> str:
    return f"{what} needs opgauge's `{extra}` extra: in a clone of opgauge, run pip install '.[{extra}]'"


class Unjudgeable(Exception):
    """A case that cannot be judged, through no fault of the kernel. Its result is `skipped`."""


class NotApplicable(Unjudgeable):
    """A derived edge case that the baseline itself does not pass, and that therefore does not count."""
