"""The `opgauge` command: arguments in, text out."""

from opgauge.cli.commands import main

__all__ = ["main"]
