"""Is an operator kernel right, and is it faster, on the shapes that real models use?

The names in `__all__`, here and in `opgauge.wgsl`, are the whole public API. See docs/reference/python.md.
"""

__all__ = [
    "Case",
    "Judge",
    "OpgaugeError",
    "Result",
    "Submission",
    "check",
    "disable",
    "enable",
    "load_cases",
    "load_results",
    "run",
    "trace",
    "tune",
]

# This file runs before the command can catch Ctrl-C. So it imports nothing, not even `typing`, until a name is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from opgauge.api import (
        Case,
        Judge,
        OpgaugeError,
        Result,
        Submission,
        check,
        disable,
        enable,
        load_cases,
        load_results,
        run,
        trace,
        tune,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'opgauge' has no attribute {name!r}")
        from opgauge import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
