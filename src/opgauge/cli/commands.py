"""The click group that holds every command, and its main command, `opgauge run`."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click

from opgauge.cli.authoring import digest_command, generate_command, new_command
from opgauge.cli.backendbench import backendbench_command
from opgauge.cli.cases import cases_command
from opgauge.cli.ending import EXIT_FAILED
from opgauge.cli.explore import report_command, sql_command
from opgauge.cli.kernelbench import kernelbench_command
from opgauge.cli.options import own_kernels_option, search_option, with_cases, with_policy, with_worker_options
from opgauge.cli.results import compare_command, results_command, scores_command
from opgauge.cli.serve import serve_command
from opgauge.cli.streams import tell
from opgauge.cli.trace import trace_command
from opgauge.cli.tune import tune_command
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.records.job import Job
from opgauge.records.policy import Decision, Policy
from opgauge.records.result import raise_if_broken
from opgauge.records.timers import DEFAULT_TIMER, TIMERS
from opgauge.report.blocks import SUMMARY_FORMATS
from opgauge.report.forecast import long_run_notice
from opgauge.report.summary import summary_text, unmet_demands
from opgauge.runs.execute import DEFAULT_OUT, Options, execute
from opgauge.runs.jobs import Scope
from opgauge.workers.options import WorkerOptions


@click.group(
    commands=[
        *(cases_command, trace_command, new_command, generate_command, backendbench_command, kernelbench_command),
        *(digest_command, results_command, scores_command, compare_command, sql_command, report_command),
        *(serve_command, tune_command),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="opgauge")
def main() -> None:
    """Is an operator kernel right, and is it faster, on the shapes that real models use?"""


@main.command("run")
@click.argument("sources", nargs=-1, metavar="[SOURCE]...", callback=lambda _, __, given: given or ("starter",))
@click.option(
    "--kernels",
    default=["library"],
    multiple=True,
    metavar="DIR|FILE|PACKAGE|library|aten|compile|flag_gems|onnxruntime",
    help="What to judge. Give it again to judge several side by side.",
)
@with_worker_options
@click.option("--out", default=DEFAULT_OUT, metavar="RUN", help="The run folder; one that exists is resumed.")
@click.option("--no-timing", is_flag=True, help="Check only.")
@click.option(
    "--timer", type=click.Choice(list(TIMERS), case_sensitive=False), help=f"On CUDA. [default: {DEFAULT_TIMER}]"
)
@click.option("--cuda-graph", is_flag=True, help="Capture each call in a CUDA graph, and time and check its replays.")
@click.option("--no-edge", is_flag=True, help="Recorded cases only, without edge cases or the search.")
@click.option(
    "--edge", metavar="NAME", help="Only this edge case of each operator, or `search`, or one generated call."
)
@search_option
@click.option("--other-dtypes", is_flag=True, help="Add edge cases in float16, bfloat16 and float32.")
@click.option("--huge", is_flag=True, help="Add edge cases that address past 2^31 elements.")
@click.option("--tolerance", default=1.0, metavar="FACTOR", help="Scale the allowance for floating-point error.")
@own_kernels_option
@click.option("--all-variants", is_flag=True, help="Judge every eligible variant of a WebGPU package.")
@click.option("--sweep", is_flag=True, help="Try each setting in a case's tunableSpace on a WebGPU package.")
@click.option("--sandbox", is_flag=True, help="Run kernels in a confined process, for code that nobody has read.")
@click.option("--rerun", is_flag=True, help="Judge again what the run folder already holds.")
@click.option(
    "--format",
    type=click.Choice(SUMMARY_FORMATS, case_sensitive=False),
    default="text",
    help="The summary's format. Markdown is for a pull request.",
)
@with_policy
@with_cases
def run_command(
    cases: list[Case],
    worker_options: WorkerOptions,
    policy: Policy,
    seed: int,
    no_timing: bool,
    no_edge: bool,
    edge: str | None,
    other_dtypes: bool,
    huge: bool,
    search: int | None,
    tolerance: float,
    own_kernels: bool,
    all_variants: bool,
    sweep: bool,
    sandbox: bool,
    timer: str | None,
    cuda_graph: bool,
    format: str,
    **options: Any,
) -> None:
    """Judge kernels on cases.

    A SOURCE is a case file, a definition, a WebGPU package, a folder of them, or a bundled suite: `starter`, the
    default, `modern`, `fused`, `opinfo` or `onnx`.
    Exits with 0 if nothing failed, 1 if a kernel failed or fell short of --fail-on or --min-coverage,
    and 2 for bad input or nothing judged.
    """
    if edge and no_edge:
        raise click.UsageError("--edge and --no-edge contradict each other")
    if no_timing and (timer or cuda_graph):
        raise click.UsageError(f"{'--cuda-graph' if cuda_graph else '--timer'} and --no-timing contradict each other")
    if edge and policy.least_coverage:
        raise click.UsageError("--min-coverage counts recorded cases, and --edge judges none of them")
    # rich is slow to import, and listing cases does without it.
    from opgauge.report.progress import progress_bar

    scope = Scope(
        seed=seed,
        timing=not no_timing,
        edge=edge or not no_edge,
        other_dtypes=other_dtypes,
        huge=huge,
        search=search,
        tolerance=tolerance,
        own_kernels=own_kernels,
        all_variants=all_variants,
        sweep=sweep,
    )
    worker_options = replace(worker_options, sandbox=sandbox, timer=timer, cuda_graph=cuda_graph)
    settings = Options(scope=scope, worker_options=worker_options, on_start=_warn_if_long, **options)
    with progress_bar() as progress:
        summary = execute(cases, settings, progress)
    decision, unmet = policy.decide(summary.results), list(unmet_demands(summary, policy))
    click.echo(summary_text(summary, format, unmet))
    raise_if_broken(summary.results)
    if unmet or decision is Decision.FAILED:
        sys.exit(EXIT_FAILED)
    if decision is Decision.NOT_JUDGED and summary.moot and not summary.results:
        raise OpgaugeError(f"nothing was judged: the edge case `{edge}` applies to none of these cases")
    if decision is Decision.NOT_JUDGED:
        raise OpgaugeError("nothing was judged: every job was delegated, declined or skipped")


def _warn_if_long(jobs: Sequence[Job], device: str) -> None:
    if notice := long_run_notice(jobs, device):
        tell(notice)
