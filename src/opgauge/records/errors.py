"""These are the exceptions for bad input, which the command turns into exit status 2, and for unjudgeable cases."""


class OpgaugeError(Exception):
    """An error that is the user's to fix: bad usage or bad input. Its message names the cause."""


class CaseFileError(OpgaugeError):
    """An error in a case file. `place` is where in the file, such as "line 3" or "row 7", if that is known."""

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
    """This is raised for a case that cannot be judged, through no fault of the kernel. Its result is `skipped`."""


class BrokenDefinition(Unjudgeable):
    """This is raised when a definition's own code fails. Its message names the file and the line."""


class UnmetNeed(Unjudgeable):
    """This is raised when a kernel declares a need that is not met, such as for a package that is not installed."""


class MisdeclaredOutputs(UnmetNeed, BrokenDefinition):
    """This is raised for a kernel that fills a definition's declared outputs, if its reference gives other ones."""


class NotApplicable(Unjudgeable):
    """This is raised for a derived edge case that the baseline itself fails, and that therefore does not count."""


class ChildEnded(Exception):
    """This is raised when a confined child has died or been killed. `printed` is the end of its output."""

    def __init__(self, ending: str, printed: str = "") -> None:
        super().__init__(f"the kernel's process {ending}")
        self.printed = printed
