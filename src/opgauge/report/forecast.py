"""This module says, before any job is judged, whether a run will be long and which flag would shorten it."""

from collections.abc import Sequence

from opgauge.records.job import Job
from opgauge.report.text import counted, size

LONG_S = 120
# These rates are rough, so they only decide whether to warn, and no time is promised.
SECONDS_A_JOB = 0.04
SECONDS_A_GENERATED_CALL = 0.01
# These are added on CUDA, where Triton compiles for many generated calls and a definition draws inputs for each sample.
SECONDS_A_TRITON_CALL = 0.04
SECONDS_A_TIMED_DEFINITION = 0.6
# Except on CUDA, the float64 answer is worked out on the CPU, which makes a large case slow.
BYTES_A_SECOND = 20e6
SMALL_CASE_BYTES = 8_000_000


def long_run_notice(jobs: Sequence[Job], device: str) -> str | None:
    """A notice for jobs that are likely to take minutes, with the remedy for the largest part of that time."""
    plain = [job for job in jobs if job.search is None]
    generated = sum(job.search.calls for job in jobs if job.search)
    searching_s, judging_s = generated * SECONDS_A_GENERATED_CALL, len(plain) * SECONDS_A_JOB
    if device == "cuda":
        in_triton = {kernel for kernel in {job.kernel for job in jobs} if kernel.mentions_triton}
        searching_s += SECONDS_A_TRITON_CALL * sum(job.weight for job in jobs if job.search and job.kernel in in_triton)
        timed = (job for job in plain if job.edge is None and job.settings.timing)
        judging_s += SECONDS_A_TIMED_DEFINITION * sum(job.case.definition is not None for job in timed)
    sizes = [job.case.nbytes for job in plain if job.edge is None and device != "cuda"]
    large = [each for each in sizes if each > SMALL_CASE_BYTES]
    costs = {
        f"its cases of over 8 MB hold {size(sum(large))}, and are checked on the CPU. "
        "--max-bytes 8MB leaves them out": sum(large) / BYTES_A_SECOND,
        f"the search has {counted(generated, 'call')} to judge. A smaller --search, such as 32, shortens it": (
            searching_s
        ),
        f"it has {counted(len(plain), 'job')}. --sample 200 takes a sample of the cases, and --ops chooses "
        "operators": judging_s + (sum(sizes) - sum(large)) / BYTES_A_SECOND,
    }
    if sum(costs.values()) < LONG_S:
        return None
    cause = max(costs, key=costs.__getitem__)
    return f"this run may take many minutes, since {cause}. Ctrl-C loses nothing: the same command resumes the run"
