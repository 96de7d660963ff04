"""Run folders. docs/runs.md describes the format."""

from opgauge.store.database import RunWriter, is_run, read_cases, read_results, read_results_by_digest, without_samples

__all__ = ["RunWriter", "is_run", "read_cases", "read_results", "read_results_by_digest", "without_samples"]
