"""The commands `new` and `generate` start a kernel, and `digest` makes a WebGPU package ready to publish.

The first two import torch when they run, for the operators' schemas.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import click
from click.core import ParameterSource

from opgauge.cases import Filters
from opgauge.cases.packages import package_folders
from opgauge.cli.ending import EXIT_FAILED
from opgauge.cli.options import own_kernels_option, search_option, with_worker_options
from opgauge.cli.streams import tell
from opgauge.generate.llm import PROVIDERS, Budget, LLMClient
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError, missing_extra
from opgauge.records.text import shell_command
from opgauge.report.text import escape_controls, filled_table, ratio
from opgauge.scaffold.digests import write_metadata
from opgauge.scaffold.languages import LANGUAGES
from opgauge.scaffold.targets import cases_by_operator
from opgauge.workers.options import WorkerOptions

_targets_argument = click.argument("targets", nargs=-1, required=True, metavar="OP|SOURCE...")
_language_option = click.option(
    "--language", type=click.Choice(list(LANGUAGES), case_sensitive=False), default="triton"
)


@click.command("new")
@_targets_argument
@_language_option
@click.option("--package", is_flag=True, help="Start a WebGPU package in Hugging Face's format, for an ONNX operator.")
@click.option("--out", type=click.Path(path_type=Path), default="kernels", metavar="DIR", help="The kernel directory.")
def new_command(targets: tuple[str, ...], language: str, package: bool, out: Path) -> None:
    """Start a kernel: its signature, its most-used cases and a skeleton.

    Name operators, such as `silu`, `add.Tensor` or `MatMul`; or a SOURCE, for all of its operators; or both, for
    those operators with its cases.
    """
    if package:
        is_chosen = click.get_current_context().get_parameter_source("language") is not ParameterSource.DEFAULT
        if is_chosen and language != "wgsl":
            raise click.UsageError(f"a --package is written in wgsl, not in {language}")
        _start_packages(targets, out)
        return
    found = cases_by_operator(targets)
    from opgauge.scaffold.signature import signature_of
    from opgauge.scaffold.skeleton import CASES_FILE, write_folder

    signatures, errors = {}, []
    for op, cases in found.items():
        try:
            signatures[op] = signature_of(op, cases)
        except OpgaugeError as error:
            errors.append(str(error))
    for op, signature in signatures.items():
        file = write_folder(out, op, signature, found[op], language)
        click.echo(escape_controls(str(file)))
    if errors:
        raise OpgaugeError("\n".join(errors))
    if any(found.values()):
        # A definition's cases are code, so they stay where they are.
        sources = list(dict.fromkeys(cases[0].source for cases in found.values() if cases and cases[0].definition))
        if any(cases and cases[0].definition is None for cases in found.values()):
            sources.append(str(file.with_name(CASES_FILE) if len(found) == 1 else out))
        device = ["--device", "webgpu"] if language == "wgsl" else []
        tell(f"judge it with: {shell_command(['opgauge', 'run', *sources, '--kernels', str(out), *device])}")
    else:
        tell("no case of it is bundled; `opgauge trace` records some")


def _start_packages(targets: tuple[str, ...], out: Path) -> None:
    if find_spec("onnx") is None:
        raise OpgaugeError(missing_extra("--package", "webgpu"))
    if not (found := cases_by_operator(targets, only_onnx=True)):
        raise OpgaugeError(f"{', '.join(targets)}: no case of an ONNX operator, and only those can have a package")
    from opgauge.scaffold.package import write_package

    folders, errors = [], []
    for op, cases in found.items():
        try:
            folders.append(write_package(out, op, cases))
            click.echo(escape_controls(str(folders[-1])))
        except OpgaugeError as error:
            errors.append(str(error))
    if errors:
        raise OpgaugeError("\n".join(errors))
    judged = str(folders[0] if len(folders) == 1 else out)
    tell(f"judge it with: {shell_command(['opgauge', 'run', judged, '--kernels', judged, '--device', 'webgpu'])}")


@click.command("digest")
@click.argument("packages", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path), metavar="PACKAGE...")
def digest_command(packages: tuple[Path, ...]) -> None:
    """Write a WebGPU package's metadata.json, with the digests that Hugging Face's loader checks."""
    for path in packages:
        if not (folders := package_folders(path)):
            raise OpgaugeError(f"{path}: no WebGPU package; expected build/webgpu/manifest.json")
        for folder in folders:
            click.echo(escape_controls(str(write_metadata(folder))))


@click.command("generate")
@_targets_argument
@click.option("--model", required=True, metavar="NAME", help="As its provider names it.")
@click.option("--provider", type=click.Choice(PROVIDERS, case_sensitive=False), help="[default: by the model's name]")
@click.option("--base-url", metavar="URL", help="Another server that speaks the provider's API.")
@_language_option
@click.option("--attempts", type=click.IntRange(1), default=Budget.attempts, metavar="N", help="For each operator.")
@click.option(
    "--tokens", type=click.IntRange(1), default=Budget.tokens, metavar="N", help="For each operator, in and out."
)
@click.option(
    "--reply-tokens", type=click.IntRange(256), default=Budget.reply_tokens, metavar="N", help="For each reply."
)
@click.option("--max-bytes", metavar="SIZE", help="Cases up to this size, such as 8MB.")
@click.option("--out", type=click.Path(path_type=Path), default="generated_kernels", metavar="DIR", help="Is resumed.")
@search_option
@own_kernels_option
@click.option(
    "--sandbox/--no-sandbox", default=None, help="Confine generated code, or fail. [default: where that is possible]"
)
@with_worker_options
def generate_command(
    targets: tuple[str, ...],
    model: str,
    provider: str | None,
    base_url: str | None,
    language: str,
    max_bytes: str | None,
    out: Path,
    worker_options: WorkerOptions,
    ray: str | None,
    search: int | None,
    own_kernels: bool,
    sandbox: bool | None,
    **budget: int,
) -> None:
    """Have a language model write kernels.

    Targets are as for `new`. The key comes from ANTHROPIC_API_KEY, ANTHROPIC_AUTH_TOKEN or OPENAI_API_KEY.
    Exits with 1 if an operator is left without a confirmed kernel.
    """
    found: dict[str, list[Case]] = {
        op: Filters(max_bytes=max_bytes).apply(cases) for op, cases in cases_by_operator(targets).items()
    }
    if bare := [op for op, cases in found.items() if not cases]:
        if len(bare) == len(found):
            raise OpgaugeError(f"nothing to generate: there is no such case of {', '.join(bare[:5])}")
        tell(f"left out, for want of a case: {', '.join(bare)}")
    llm = LLMClient(provider or ("anthropic" if model.lower().startswith("claude") else "openai"), model, base_url)
    from opgauge.generate.kernels import generate_kernels

    wanted = {op: cases for op, cases in found.items() if cases}
    summaries = list(
        generate_kernels(
            wanted,
            llm,
            language=language,
            budget=Budget(**budget),
            out=out,
            worker_options=worker_options,
            ray=ray,
            search=search,
            own_kernels=own_kernels,
            sandbox=sandbox,
            tell=tell,
        )
    )
    rows = [["operator", "attempts", "tokens", "unseen cases", "speedup", "over floor", "kernel"]]
    for each in summaries:
        confirmed = each.winner and each.winner.confirmation
        speeds = [ratio(confirmed.speedup), ratio(confirmed.over_floor)] if confirmed else ["", ""]
        rows.append(
            [each.op, str(each.attempts), f"{each.tokens:,}", str(each.held_out), *speeds, str(each.file or "none")]
        )
    if not summaries:
        raise OpgaugeError("nothing was judged")
    click.echo("\n".join(filled_table(rows, left=("operator", "kernel"))))
    if sum(each.winner is not None for each in summaries) < len(wanted):
        sys.exit(EXIT_FAILED)
