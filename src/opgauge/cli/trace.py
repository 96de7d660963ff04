"""`opgauge trace` records the operator calls of a script or a model as a case file, or its modules as definitions."""

import os
import re
from pathlib import Path
from typing import Any

import click

from opgauge.cases.writing import check_writable, write_case_file
from opgauge.records.arguments import MAX_INTEGER
from opgauge.records.errors import OpgaugeError
from opgauge.report.text import counted, escape_controls


def _named_sizes(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, int]:
    found = [match for text in texts if (match := re.fullmatch(r"\s*(.+?)\s*=\s*(\d{1,18})\s*", text))]
    if len(found) < len(texts):
        raise click.BadParameter("expected NAME=N, such as height=224")
    return {match[1]: int(match[2]) for match in found}


@click.command("trace")
@click.argument("target")
@click.argument("script_arguments", nargs=-1, metavar="[-- ARGUMENT...]")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="PATH",
    help="A file, whose suffix is its format, or a folder for --modules. [default: NAME.jsonl, or NAME-modules]",
)
@click.option(
    "--modules",
    multiple=True,
    metavar="WORDS",
    help="Write a definition for each module whose class's name holds one of these, such as RMSNorm,MLP.",
)
@click.option("--name", metavar="NAME", help="The model's name in the cases. [default: from TARGET]")
@click.option(
    "--mode",
    type=click.Choice(["train", "infer", "decode"]),
    default="train",
    help="For a model by name. `decode` is also for an ONNX file with a cache.",
)
@click.option(
    "--batch", type=click.IntRange(1, MAX_INTEGER), default=1, metavar="N", help="Also an ONNX file's open first size."
)
@click.option(
    "--length",
    type=click.IntRange(1, MAX_INTEGER),
    default=512,
    metavar="N",
    help="Tokens, and an ONNX file's other open sizes.",
)
@click.option(
    "--size", "sizes", multiple=True, metavar="NAME=N", callback=_named_sizes, help="An open size of an ONNX file."
)
@click.option(
    "--dtype", type=click.Choice(["bfloat16", "float16", "float32"]), default="bfloat16", help="For a model by name."
)
def trace_command(
    target: str,
    script_arguments: tuple[str, ...],
    out: Path | None,
    modules: tuple[str, ...],
    name: str | None,
    sizes: dict[str, int],
    **workload: Any,
) -> None:
    """Record a model's operators as cases, or its modules as definitions.

    TARGET is script.py, model.onnx, transformers:NAME or timm:NAME. A model by name needs no weights and no GPU.
    """
    library, _, model = target.partition(":")
    is_named, path, failure = library in ("transformers", "timm") and bool(model), Path(target), None
    if not is_named and not (path.is_file() and path.suffix.lower() in (".py", ".onnx")):
        raise OpgaugeError(f"{target}: expected a .py or .onnx file that exists, transformers:NAME or timm:NAME")
    if script_arguments and (is_named or path.suffix.lower() != ".py"):
        raise click.UsageError("only a script takes arguments")
    if sizes and (is_named or path.suffix.lower() != ".onnx"):
        raise click.UsageError("--size is only for an ONNX file")
    name = name or (Path(model).name if is_named else path.stem)
    if modules:
        folder = (out or Path(f"{name.replace('/', '_')}-modules")).absolute()
        _trace_modules(target, script_arguments, modules, name, folder, workload if is_named else None)
        return
    out = (out or Path(f"{name.replace('/', '_')}.jsonl")).absolute()
    check_writable(out)
    if is_named:
        from opgauge.tracing.models import Workload, record_model

        cases = record_model(library, model, Workload(**workload), name).cases
    elif path.suffix.lower() == ".onnx":
        from opgauge.cases.readers.onnx_model import read_onnx_model

        batch, length, decodes = workload["batch"], workload["length"], workload["mode"] == "decode"
        cases, failure = read_onnx_model(path, name, batch=batch, length=length, decodes=decodes, sizes=sizes)
        failure = failure and f"{target}: {failure}"
    else:
        from opgauge.tracing.script import record_script

        recording, failure = record_script(path, script_arguments, name)
        cases, failure = recording.cases, failure and f"{target} {failure}, so the recording ends there"
    if failure and (not cases or out.exists()):
        # An earlier, whole recording is worth more than part of one.
        out = out.with_stem(f"{out.stem}-partial")
    if cases or not failure:
        write_case_file(cases, out)
        operators = counted(len({case.op for case in cases}), "operator")
        click.echo(escape_controls(f"{counted(len(cases), 'case')} of {operators} in {out}"), err=True)
    if failure:
        raise OpgaugeError(failure)


def _trace_modules(
    target: str,
    script_arguments: tuple[str, ...],
    modules: tuple[str, ...],
    name: str,
    folder: Path,
    workload: dict[str, Any] | None,
) -> None:
    """`workload` is None for a file."""
    if not (patterns := [each.strip() for each in ",".join(modules).split(",") if each.strip()]):
        raise click.UsageError("--modules needs part of a class's name, such as RMSNorm")
    if workload is None and Path(target).suffix.lower() != ".py":
        raise click.UsageError("an ONNX file has no modules")
    if os.path.lexists(folder) and not os.path.isdir(folder):  # noqa: PTH112
        raise OpgaugeError(f"{folder}: --modules writes into a folder, and this is not one")
    from opgauge.tracing.models import Workload, run_model
    from opgauge.tracing.modules.recording import ModuleRecording
    from opgauge.tracing.modules.writing import write_definitions
    from opgauge.tracing.script import run_script

    recording, failure = ModuleRecording(patterns), None
    with recording.constructions.noting():
        if workload is None:
            failure = run_script(Path(target), script_arguments, recording.watching())
        else:
            library, _, model = target.partition(":")
            run_model(library, model, Workload(**workload), recording.watching())
    if recording.recorded or not failure:
        files = write_definitions(recording, name, folder)
        stems = ", ".join(file.stem for file in files)
        click.echo(escape_controls(f"{counted(len(files), 'definition')} in {folder}: {stems}"), err=True)
    if failure:
        raise OpgaugeError(f"{target} {failure}, so the recording ends there")
