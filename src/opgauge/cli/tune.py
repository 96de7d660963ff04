"""`opgauge tune` finds the kernels that make the step of a script quicker."""

from pathlib import Path
from typing import Any

import click

from opgauge.cli.options import search_option
from opgauge.runs.execute import DEFAULT_OUT


@click.command("tune")
@click.argument("script", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("script_arguments", nargs=-1, metavar="[-- ARGUMENT...]")
@click.option(
    "--out",
    default=DEFAULT_OUT,
    type=click.Path(path_type=Path),
    metavar="RUN",
    help="The run folder; one that exists is resumed.",
)
@click.option("--kernels", multiple=True, metavar="DIR|FILE", help="Your own kernels, to try beside the library's.")
@click.option(
    "--definitions", multiple=True, metavar="DIR|FILE", help="Your own definitions, to look for beside `fused`."
)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="[default: the step's]")
@search_option
@click.option("--rerun", is_flag=True, help="Judge and try again what the run folder already holds.")
def tune_command(script: Path, script_arguments: tuple[str, ...], **request: Any) -> None:
    """Find the kernels that make a model quicker, for opgauge.enable(run=RUN).

    SCRIPT defines `step`, a function of no arguments. That runs one step on a fixed batch, and returns its loss or
    its outputs.
    """
    from opgauge.tuning.script import tune_script
    from opgauge.tuning.tune import Request

    # The script may change the folder that it works in.
    request["out"] = request["out"].absolute()
    for name in ("kernels", "definitions"):
        request[name] = [str(Path(each).absolute()) if Path(each).exists() else each for each in request[name]]
    tune_script(script, script_arguments, Request(**request))
