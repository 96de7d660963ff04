"""The public functions and classes, which `opgauge` itself offers under the same names."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opgauge.cases import Filters
from opgauge.definitions.sources import read_sources
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.records.result import Result, raise_if_broken
from opgauge.runs.execute import DEFAULT_OUT, Options, execute
from opgauge.runs.jobs import Scope
from opgauge.store import read_results
from opgauge.warm import Judge, Submission
from opgauge.workers.options import DEFAULT_TIMEOUT_S, WorkerOptions

if TYPE_CHECKING:
    from opgauge.deploy.session import Session
    from opgauge.store.tuning import Tuning
    from opgauge.tracing.recording import Recording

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


def check(kernel: Callable[..., Any], reference: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Submission:
    """Judges a function or a module against its PyTorch reference, on these arguments and on calls near them.

    If an argument requires a gradient, the backward pass is judged too. This imports torch.
    """
    from opgauge import checking
    from opgauge.definitions.loaded import Example

    return checking.check(kernel, reference, Example(args, kwargs))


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
    """The distinct cases of files, definitions, folders and bundled suites; with no source, the starter suite's."""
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
    return read_sources(sources or ["starter"], synthetic=synthetic, filters=filters)


def run(
    cases: Iterable[Case],
    *,
    kernels: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = "library",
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
    ray: str | None = None,
    search: int | None = None,
    tolerance: float = 1.0,
    own_kernels: bool = False,
    all_variants: bool = False,
    sweep: bool = False,
    sandbox: bool = False,
    timer: str | None = None,
    cuda_graph: bool = False,
) -> list[Result]:
    """Judges the kernels on the cases, resuming the run folder `out`. Returns one result for each job."""
    options = Options(
        kernels=[kernels] if isinstance(kernels, str | os.PathLike) else kernels,
        out=out,
        scope=Scope(
            seed=seed,
            timing=timing,
            edge=edge,
            other_dtypes=other_dtypes,
            huge=huge,
            search=search,
            tolerance=tolerance,
            own_kernels=own_kernels,
            all_variants=all_variants,
            sweep=sweep,
        ),
        worker_options=WorkerOptions(
            device=device,
            workers=workers,
            timeout=timeout,
            warm_cache=warm_cache,
            sandbox=sandbox,
            timer=timer,
            cuda_graph=cuda_graph,
        ),
        rerun=rerun,
        ray=ray,
    )
    summary = execute(cases, options, samples=True)
    raise_if_broken(summary.results)
    return summary.results


def load_results(run: str | os.PathLike[str], *, superseded: bool = False) -> list[Result]:
    """The results in a run folder, even while the run goes on."""
    return read_results(Path(run), superseded=superseded)


def tune(
    step: Callable[[], object],
    *,
    out: str | os.PathLike[str] = DEFAULT_OUT,
    kernels: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    definitions: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    device: str | None = None,
    search: int | None = None,
    rerun: bool = False,
) -> "Tuning":
    """Finds the kernels that make `step` quicker, among the library's and `kernels`, for `enable(run=out)`.

    `step` runs one step of a model on a fixed batch, and returns its loss or outputs. This imports torch, and
    leaves the process slower, so train in a new one.
    """
    from opgauge.tuning.tune import Request, tune

    def listed(given: Any) -> list[Any]:
        return [given] if isinstance(given, str | os.PathLike) else list(given)

    request = Request(
        out=Path(out),
        kernels=listed(kernels),
        definitions=listed(definitions),
        device=device,
        search=search,
        rerun=rerun,
    )
    tuning, summary = tune(step, request)
    print(summary, "Train in a new process, since tuning leaves this one slower.", sep="\n", flush=True)
    return tuning


def enable(
    kernels: str | os.PathLike[str] = "library",
    *,
    run: str | os.PathLike[str] | None = None,
    device: str | None = None,
    ops: str | Sequence[str] = (),
) -> "Session":
    """Puts kernels into every model of this process, until `disable` or the end of a `with` block. This imports torch.

    With a `run` that `tune` made, its choice is applied. With another run, each kernel that passed there gets the
    calls that it won. Without a run, every kernel gets every call, which may well be slower: use `tune`.
    """
    from opgauge.deploy.session import open_session

    return open_session(kernels, run, device, ops.split(",") if isinstance(ops, str) else ops)


def disable() -> None:
    """Takes out whatever `enable` put in."""
    from opgauge.deploy.session import close_session

    close_session()


def trace(model: str = "model") -> "Recording":
    """A context manager that records the operator calls inside it, as cases of this `model`. This imports torch."""
    from opgauge.tracing.recording import Recording

    return Recording(model)
