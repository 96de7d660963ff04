"""This module draws a run's progress bar on stderr."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

# In a log file a bar cannot redraw itself, so it is printed again this often.
LOG_EVERY_S = 20


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int, int], None]]:
    console = Console(stderr=True)
    columns = (TextColumn("judging"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # Each redraw takes a core from a kernel that is being timed on the CPU.
    bar = Progress(*columns, TextColumn("{task.description}"), console=console, refresh_per_second=2)
    task, logged = bar.add_task("", total=None), time.monotonic()

    def update(done: int, total: int, failed: int) -> None:
        nonlocal logged
        bar.update(task, completed=done, total=total, description=f"{failed} failed" if failed else "")
        bar.start()
        if not console.is_terminal and time.monotonic() - logged > LOG_EVERY_S:
            logged = time.monotonic()
            console.print(bar.get_renderable())

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()
