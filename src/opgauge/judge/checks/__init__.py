"""The checks that a kernel's calls must pass."""

from opgauge.judge.checks.checker import Checker, Wrong

__all__ = ["Checker", "Wrong"]
