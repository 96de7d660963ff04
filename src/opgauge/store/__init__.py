"""This package reads and writes run folders, which hold a run's cases and results."""

from opgauge.store.database import (
    RunWriter,
    count_unfinished,
    is_run,
    read_cases,
    read_kernel_names,
    read_results,
    read_results_by_digest,
    without_samples,
)

__all__ = [
    "RunWriter",
    "count_unfinished",
    "is_run",
    "read_cases",
    "read_kernel_names",
    "read_results",
    "read_results_by_digest",
    "without_samples",
]
