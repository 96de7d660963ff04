"""`opgauge kernelbench` exports a run of KernelBench's tasks in that benchmark's own terms."""

import json
from pathlib import Path

import click

from opgauge.records.files import replacing
from opgauge.report.kernelbench import FAST_P, eval_results, fast_p, samples_by_task
from opgauge.report.text import counted, escape_controls
from opgauge.store import read_cases, read_results


@click.command("kernelbench")
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--level", type=int, metavar="N", help="The level to export, if the run has several.")
@click.option("--out", type=click.Path(path_type=Path), metavar="FILE", help="[default: eval_results.json in RUN]")
def kernelbench_command(run: Path, level: int | None, out: Path | None) -> None:
    """Write a run's results as KernelBench's eval_results.json, and print its fast_p."""
    tasks, out = samples_by_task(read_cases(run), read_results(run), level), out or run / "eval_results.json"
    with replacing(out) as draft:
        draft.write_text(json.dumps(eval_results(tasks), indent=2) + "\n", encoding="utf-8")
    solved = sum(bool(samples) for samples in tasks.values())
    click.echo(escape_controls(f"{counted(len(tasks), 'task')}, {solved:,} with a solution, in {out}"))
    for p in FAST_P:
        click.echo(f"fast_{p:g}: {fast_p(tasks, p):.3f}")
