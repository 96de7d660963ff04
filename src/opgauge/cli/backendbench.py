"""`opgauge backendbench` takes BackendBench's flags and carries them out as an ordinary run."""

import logging
import sys
import tempfile
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path

import click

from opgauge.backendbench.files import write_files
from opgauge.backendbench.scores import by_operator, score_lines
from opgauge.backendbench.suites import FACTO_NOTICE, OFFICIAL_COLUMN, OVERHEAD_COLUMN, SUITES, suite_cases, suite_scope
from opgauge.cases import Filters
from opgauge.cli.options import non_negative
from opgauge.cli.streams import tell
from opgauge.generate.llm import Budget, LLMClient
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.records.result import Result
from opgauge.records.text import shell_command
from opgauge.runs.execute import DEFAULT_OUT, Options, execute
from opgauge.runs.jobs import listed_cases
from opgauge.scaffold import targets
from opgauge.workers.options import DEFAULT_TIMEOUT_S, WorkerOptions

log = logging.getLogger(__name__)

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


@click.command("backendbench")
@click.option("--suite", type=click.Choice(SUITES), default="smoke")
@click.option("--backend", type=click.Choice(["aten", "directory", "flag_gems", "llm"]), default="aten")
@click.option("--ops", default="", metavar="A,B", help="Operators whose name contains one of these.")
@click.option("--topn", "--topn-inputs", type=int, metavar="N", help="Each operator's N largest cases.")
@click.option("--ops-directory", type=click.Path(path_type=Path), default="generated_kernels")
@click.option("--log-dir", type=click.Path(path_type=Path), help="[default: the kernel directory, or a new folder]")
@click.option("--disable-output-logs", is_flag=True, help="Write no files.")
@click.option("--log-level", type=click.Choice(_LEVELS, case_sensitive=False), default="INFO", envvar="LOG_LEVEL")
@click.option("--num-workers", type=int, metavar="N", help="On each device.")
@click.option("--daemon/--no-daemon", expose_value=False, help="No effect: a kernel may always start processes.")
@click.option("--check-overhead-dominated-ops", is_flag=True, help="Only the cases that the data set marks so.")
@click.option("--official-cases", is_flag=True, help="Only the cases that BackendBench itself scores.")
@click.option("--p", type=float, default=1.0, callback=non_negative, help="The speedup that perf@p asks for.")
@click.option("--alternative-torchbench-data-path", "data_path", metavar="SOURCE", help="In place of the Hub's cases.")
@click.option("--dsl", type=click.Choice(["triton", "pytorch", "cutedsl", "helion"]), default="triton")
@click.option("--llm-attempts", type=click.IntRange(1), default=Budget.attempts, metavar="N")
@click.option("--llm-model", default="claude-sonnet-5-6", metavar="NAME", help="One of Anthropic's.")
def backendbench_command(
    suite: str,
    backend: str,
    ops: str,
    topn: int | None,
    ops_directory: Path,
    log_dir: Path | None,
    disable_output_logs: bool,
    log_level: str,
    num_workers: int | None,
    check_overhead_dominated_ops: bool,
    official_cases: bool,
    p: float,
    data_path: str | None,
    dsl: str,
    llm_attempts: int,
    llm_model: str,
) -> None:
    """Take BackendBench's flags, print its scores and write its files, with opgauge's verdicts.

    As there, failing kernels leave the exit status 0.
    """
    from opgauge.report.progress import progress_bar

    logging.getLogger("opgauge").setLevel(log_level)
    if suite == "facto":
        tell(FACTO_NOTICE)
    columns = [OVERHEAD_COLUMN] * check_overhead_dominated_ops + [OFFICIAL_COLUMN] * official_cases
    cases = listed_cases(Filters(topn=topn).apply(suite_cases(suite, data_path, columns, ops)))
    worker_options = WorkerOptions(device=None, workers=num_workers, timeout=DEFAULT_TIMEOUT_S, warm_cache=False)
    scope = suite_scope(suite)
    kernels: str | Path = ops_directory if backend == "directory" else backend
    if log_dir is None:
        log_dir = (
            ops_directory if backend == "directory" else Path(f"backendbench_output_{datetime.now():%Y%m%d_%H%M%S}")
        )
    attempted: dict[str, bool] = {}
    if backend == "llm":
        kernels = ops_directory / "generated" / dsl
        attempted = _generate(cases, kernels, worker_options, dsl, llm_attempts, llm_model)

    results: list[Result] = []
    with ExitStack() as stack:
        out = stack.enter_context(tempfile.TemporaryDirectory()) if disable_output_logs else log_dir / DEFAULT_OUT
        if backend != "llm" or any(attempted.values()):
            progress = stack.enter_context(progress_bar()) if log.isEnabledFor(logging.INFO) else lambda *_: None
            results = execute(
                cases, Options(kernels=[kernels], out=out, scope=scope, worker_options=worker_options), progress
            ).results
    if not (operators := by_operator(results, attempted)):
        raise OpgaugeError(f"nothing was judged{f': {results[0].message}' if results else ''}")
    skipped = sum(result.status == "skipped" for result in results)
    if unscored := len(results) - skipped - sum(len(each.results) for each in operators):
        log.warning(
            "only each operator's first kernel is scored; the others' %d results are in the run folder", unscored
        )
    if skipped:
        log.warning("%d jobs could not be judged here, and are in no score", skipped)
    timings = [result.timing for each in operators for result in each.results if result.timing]
    if unclear := sum(timing.verdict == "unclear" for timing in timings):
        log.warning("%d of the %d speedups are too noisy to tell from 1, and count as 1.0", unclear, len(timings))
    lines = score_lines(operators, p)
    click.echo("\n".join(lines))
    if not disable_output_logs:
        # If it cannot be made, writing says so.
        with suppress(OSError):
            log_dir.mkdir(parents=True, exist_ok=True)
        command = shell_command(["opgauge", *sys.argv[1:]])
        write_files(log_dir, operators, is_timed=scope.timing, command=command, scores=lines)
        log.info("the files are in %s; for more, run: opgauge report %s", log_dir, shell_command([str(out)]))


def _generate(
    cases: list[Case], out: Path, worker_options: WorkerOptions, language: str, attempts: int, model: str
) -> dict[str, bool]:
    """Has a language model write the kernels. Returns whether each operator got one."""
    from opgauge.generate.kernels import generate_kernels

    summaries = generate_kernels(
        targets.by_operator(cases),
        LLMClient("anthropic", model, None),
        language=language,
        budget=Budget(attempts=attempts),
        out=out,
        worker_options=worker_options,
        ray=None,
        own_kernels=False,
        tell=tell,
    )
    return {summary.op: summary.winner is not None for summary in summaries}
