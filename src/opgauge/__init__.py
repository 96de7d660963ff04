"""Is an operator kernel right, and is it faster, on the shapes that real models use?

The names in `__all__`, here and in `opgauge.wgsl`, are the whole public API. See docs/python.md.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from opgauge.cases import Filters, read_sources
from opgauge.model.case import Case
from opgauge.model.errors import OpgaugeError
from opgauge.model.result import Result
from opgauge.runs.execute import DEFAULT_OUT, DEFAULT_TIMEOUT_S, Options, execute
from opgauge.store import read_results

__all__ = ["Case", "OpgaugeError", "Result", "load_cases", "load_results", "run"]


def load_cases(
    *sources: str | os.PathLike[str],
    ops: str | Sequence[str] = (),
    models: str | Sequence[str] = (),
    preset: str | None = None,
    case: str | Sequence[str] = (),
    max_bytes: int | str | None = None,
    topn: int | None = None,
    sample: int | None = None,
    seed: int = 0,
    synthetic: bool = False,
) -> list[Case]:
    """The distinct cases of files, folders and bundled suites; with no source, the starter suite's."""
    filters = Filters(
        ops=ops,
        models=models,
        preset=preset,
        case=case,
        max_bytes=max_bytes,
        topn=topn,
        sample=sample,
        seed=seed,
    )
    return filters.apply(read_sources(sources or ["starter"], synthetic=synthetic))


def run(
    cases: Iterable[Case],
    *,
    kernels: str | os.PathLike[str] = "library",
    device: str | None = None,
    out: str | os.PathLike[str] = DEFAULT_OUT,
    timeout: float = DEFAULT_TIMEOUT_S,
    seed: int = 0,
    timing: bool = True,
    workers: int | None = None,
    rerun: bool = False,
    edge: bool | str = True,
    other_dtypes: bool = False,
    huge: bool = False,
    warm_cache: bool = False,
) -> list[Result]:
    """Judges the kernels on the cases, resuming the run folder `out`. Returns one result for each job."""
    chosen = list(cases)
    if not all(isinstance(case, Case) for case in chosen):
        raise TypeError("run takes cases, as load_cases returns them")
    options = Options(
        kernels=kernels,
        device=device,
        out=out,
        timeout=timeout,
        seed=seed,
        timing=timing,
        workers=workers,
        rerun=rerun,
        edge=edge,
        other_dtypes=other_dtypes,
        huge=huge,
        warm_cache=warm_cache,
    )
    return execute(chosen, options, samples=True).results


def load_results(run: str | os.PathLike[str], *, superseded: bool = False) -> list[Result]:
    """The results in a run folder, even while the run goes on."""
    return read_results(Path(run), superseded=superseded)
