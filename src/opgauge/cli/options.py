"""These are the options that several commands share."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from typing import Any

import click

from opgauge.cases import Filters
from opgauge.definitions.sources import read_sources
from opgauge.records.kernel import DEVICES
from opgauge.records.policy import COMMAND, OPTIONAL_FAILURES
from opgauge.records.result import Status
from opgauge.report.listings import FORMATS
from opgauge.runs.jobs import USUAL_SEARCH
from opgauge.workers.options import DEFAULT_TIMEOUT_S, WorkerOptions

format_option = click.option("--format", type=click.Choice(FORMATS, case_sensitive=False), default="table")
search_option = click.option(
    "--search", type=int, metavar="N", help=f"Generated calls for each kernel. [default: {USUAL_SEARCH}]"
)
own_kernels_option = click.option(
    "--own-kernels", is_flag=True, help="Call a kernel delegated if its work runs in PyTorch's stock operators."
)

_SELECTION = [
    click.option("--ops", multiple=True, metavar="A,B", help="Operators whose name contains one of these."),
    click.option("--models", multiple=True, metavar="A,B", help="Models whose name contains one of these."),
    click.option("--preset", metavar="NAME", help="Cases of this bench.json preset."),
    click.option("--case", multiple=True, metavar="ID", help="The case with this id, or its beginning."),
    click.option("--max-bytes", metavar="SIZE", help="Cases up to this size, such as 8MB."),
    click.option("--topn", type=int, metavar="N", help="Each operator's N largest cases."),
    click.option("--sample", type=int, metavar="N", help="N cases in all, drawn by --seed."),
    click.option("--seed", type=int, default=0, metavar="N", help="Seeds the sample and the inputs."),
    click.option("--synthetic", is_flag=True, help="Include the data set's synthetic rows."),
]
_WORKER_OPTIONS = [
    click.option("--device", type=click.Choice(DEVICES, case_sensitive=False), help="[default: the best there is]"),
    click.option("--timeout", default=DEFAULT_TIMEOUT_S, metavar="SECONDS", help="For an import, and for each call."),
    click.option("--workers", type=int, metavar="N", help="On each device. [default: several on CUDA, else 1]"),
    click.option("--ray", metavar="ADDRESS|local", help="Use a Ray cluster's devices, or start a private cluster."),
    click.option("--warm-cache", is_flag=True, help="Do not flush the GPU's L2 before each timed call."),
]


def non_negative(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise click.BadParameter("it must be a number, 0 or more")
    return value


def _statuses(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> list[Status]:
    choice = click.Choice(OPTIONAL_FAILURES, case_sensitive=False)
    words = (word for each in given for word in each.replace(",", " ").split())
    return [choice.convert(word, option, context) for word in words]


def _percentage(context: click.Context, option: click.Parameter, given: str | None) -> float:
    if given is None:
        return 0.0
    with suppress(ValueError):
        number = float(given.strip().removesuffix("%"))
        if 0 < number < 1 and "%" not in given:
            raise click.BadParameter(f"{given} could be a share or a percentage; write {100 * number:g}% or {given}%")
        if 0 <= number <= 100:
            return number
    raise click.BadParameter(f"{given!r} is not a percentage from 0 to 100, such as 90 or 90%")


def with_policy(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that make the exit status stricter, and calls the command with `policy` in place of them."""

    @wraps(command)
    def deciding(fail_on: list[Status], min_coverage: float, **options: Any) -> None:
        command(policy=replace(COMMAND.also_failing_on(fail_on), least_coverage=min_coverage), **options)

    fail_on = click.option(
        "--fail-on",
        multiple=True,
        callback=_statuses,
        metavar=",".join(OPTIONAL_FAILURES),
        help="Exit with 1 for these statuses too. Declined and skipped count on recorded cases only.",
    )
    min_coverage = click.option(
        "--min-coverage",
        callback=_percentage,
        metavar="PERCENT",
        help="Exit with 1 unless a kernel passed this share of the selected cases.",
    )
    return _with_options(deciding, [fail_on, min_coverage])


def with_cases(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the filter options, and calls the command with `cases` and `seed` in place of them and `sources`."""

    @wraps(command)
    def selecting(sources: tuple[str, ...], synthetic: bool, **options: Any) -> None:
        filters = Filters(**{name: options.pop(name) for name in Filters.__dataclass_fields__})
        command(cases=read_sources(sources, synthetic=synthetic, filters=filters), seed=filters.seed, **options)

    return _with_options(selecting, _SELECTION)


def with_worker_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that say where and how to judge, and calls the command with `worker_options` and `ray`."""

    @wraps(command)
    def placing(device: str | None, timeout: float, workers: int | None, warm_cache: bool, **options: Any) -> None:
        command(
            worker_options=WorkerOptions(device=device, timeout=timeout, workers=workers, warm_cache=warm_cache),
            **options,
        )

    return _with_options(placing, _WORKER_OPTIONS)


def _with_options(command: Callable[..., None], options: Sequence[Callable[[Any], Any]]) -> Callable[..., None]:
    for option in reversed(options):
        command = option(command)
    return command
