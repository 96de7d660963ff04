"""These functions observe the public surface. The recorder and the tests share them, so both look the same way."""

import base64
import csv
import gzip
import hashlib
import inspect
import io
import json
import os
import re
import shutil
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import click
from scripted_server import serving

import opgauge
from opgauge import wgsl
from opgauge.cli import main

PROJECT = Path(__file__).parent / "project"
RECORDED = Path(__file__).parent / "recorded"
# These stand in the recorded files for the folder and the processor of the machine that made them.
RECORDED_FOLDER = "/project"
RECORDED_HARDWARE = "Recorded CPU"

SUITES = ("starter", "modern", "opinfo")
# Each is run in a copy of the project, which also holds the run folders `before` and `after`.
ROW_COMMANDS = {
    "cases": ["cases", "cases"],
    "cases by operator": ["cases", "cases", "--by", "operator"],
    "cases by model": ["cases", "cases", "--by", "model"],
    "cases filtered": ["cases", "cases", "--ops", "RELU,neg", "--models", "small", "--max-bytes", "24", "--topn", "3"],
    "cases sampled": ["cases", "cases", "--sample", "3", "--seed", "5"],
    "results": ["results", "after"],
    "results superseded": ["results", "after", "--superseded"],
    "results with samples": ["results", "before", "--samples"],
    "scores": ["scores", "after"],
    "scores by model": ["scores", "after", "--by", "model", "--p", "1.5"],
    "compare": ["compare", "before", "after"],
    "sql cases": ["sql", "SELECT * FROM cases ORDER BY id", "after"],
    "sql results": ["sql", "SELECT * FROM results ORDER BY case_id, edge", "after"],
}
PYTHON_CALLABLES = [
    *(f"opgauge.{name}" for name in ("load_cases", "run", "load_results", "enable", "disable", "trace", "Judge")),
    *(f"opgauge.Judge.{name}" for name in ("submit", "close")),
    *(f"opgauge.Submission.{name}" for name in ("results", "passed", "feedback")),
    *(f"opgauge.wgsl.{name}" for name in ("constant", "dispatch", "empty", "limits", "zeros")),
]
CASE_ATTRIBUTES = ("id", "op", "args", "models", "count", "calls", "nbytes", "name", "preset", "primary")
RESULT_ATTRIBUTES = (
    *("case_id", "op", "args", "kernel", "edge", "status", "failed", "check", "message", "warnings", "reproduce"),
    *("seed", "device", "hardware", "environment"),
)
WORST_ATTRIBUTES = ("tensor", "index", "actual", "expected", "allowance")
TIMING_ATTRIBUTES = (
    *("kernel_s", "baseline_s", "floor_s", "speedup", "speedup_low", "speedup_high", "verdict", "over_floor"),
    *("kernel_host_s", "baseline_host_s", "compile_s", "launches_nothing", "nbytes", "flops", "gb_per_s"),
    *("tflop_per_s", "memory_s", "compute_s", "bound", "samples"),
)


class Finished(NamedTuple):
    """This is how a command ended, and what it printed."""

    exit_code: int
    stdout: str
    stderr: str


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text(encoding="utf-8"))


def copy_project(folder):
    return shutil.copytree(PROJECT, folder, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)


def command(*arguments, env=None):
    """Runs the command in this process, which spares a start of Python for each."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), mock.patch.dict(os.environ, env or {}):
        try:
            status = main(list(map(str, arguments)), standalone_mode=False)
        except SystemExit as ending:
            status = ending.code
        except click.ClickException as error:
            status = error.exit_code
    return Finished(status or 0, out.getvalue(), err.getvalue())


def json_rows(*arguments):
    done = command(*arguments, "--format", "jsonl")
    assert done.stdout, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def csv_rows(*arguments):
    return list(csv.DictReader(io.StringIO(command(*arguments, "--format", "csv").stdout)))


def as_json(value):
    return json.loads(json.dumps(value, default=str))


def command_line():
    """Describes each command's parameters, by flag or by position."""
    # The module that holds click's group is private, so the group is caught as the command starts it.
    with mock.patch.object(click.Group, "main", autospec=True, return_value=None) as start:
        command()
    group = start.call_args.args[0]
    context = click.Context(group, **group.context_settings)
    return {name: _parameters(group.get_command(context, name), context) for name in group.list_commands(context)}


def _parameters(subcommand, context):
    # Parsing an empty line gives the defaults that the command really gets, even those that a callback makes.
    defaults = subcommand.make_context(subcommand.name, [], context, resilient_parsing=True).params
    arguments = [each for each in subcommand.params if isinstance(each, click.Argument)]
    described = {}
    for parameter in subcommand.params:
        default, kind = defaults.get(parameter.name), parameter.type
        if isinstance(default, tuple | list) and len(default) <= 1:
            # A flag may become repeatable, and then has its old default in a tuple.
            default = default[0] if default else None
        description = {
            "default": None if parameter.required else default,
            "values": 0 if getattr(parameter, "is_flag", False) else parameter.nargs,
            "number": next((name for name in ("integer", "float") if kind.name.startswith(name)), None),
            "environment variable": parameter.envvar,
            "required": parameter.required,
            "repeatable": parameter.multiple,
            "minimum": getattr(kind, "min", None),
            "choices": getattr(kind, "choices", None),
            "any letter case": not getattr(kind, "case_sensitive", True),
        }
        if parameter in arguments:
            described[f"argument {arguments.index(parameter) + 1}"] = description
        else:
            described |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], description)
    return as_json(described)


def public_names():
    return {"opgauge": list(opgauge.__all__), "opgauge.wgsl": list(wgsl.__all__)}


def signature(dotted_name):
    found = opgauge
    for name in dotted_name.split(".")[1:]:
        found = getattr(found, name)
    return [
        {"name": each.name, "kind": each.kind.name} | ({} if each.default is each.empty else {"default": each.default})
        for each in inspect.signature(found).parameters.values()
    ]


def attributes(record, names):
    return record and as_json({name: getattr(record, name) for name in names})


def result_attributes(result):
    return attributes(result, RESULT_ATTRIBUTES) | {
        "worst": attributes(result.worst, WORST_ATTRIBUTES),
        "timing": attributes(result.timing, TIMING_ATTRIBUTES),
    }


def suite_ids(suite):
    ids = sorted(case.id for case in opgauge.load_cases(suite))
    return {"cases": len(ids), "sha256": hashlib.sha256(" ".join(ids).encode()).hexdigest()}


def sql_columns(table):
    return {row["column_name"]: row["column_type"] for row in json_rows("sql", f"DESCRIBE {table}", "after")}


def report_values(page):
    """Lists the distinct texts and numbers that a report carries. Their arrangement is the page's own affair."""

    def leaves(value):
        if isinstance(value, dict | list):
            for each in value.values() if isinstance(value, dict) else value:
                yield from leaves(each)
        else:
            yield f"{value:.4g}" if isinstance(value, float) else str(value)

    packed = re.search(r'id="data">([^<]+)', page.read_text(encoding="utf-8"))[1]
    return sorted(set(leaves(json.loads(gzip.decompress(base64.b64decode(packed))))))


def backendbench():
    """Judges a right kernel and a wrong one in the current folder, and gives what BackendBench's users read."""
    Path("adds.txt").write_text(
        "Operator: aten.add.Tensor\ncnt: 1, ((T([8], f32), T([8], f32)), {})\n"
        "Operator: aten.abs.default\ncnt: 1, ((T([8], f32),), {})\n"
    )
    # This is the older layout, in which `add` stands for every overload.
    for name, function in (("add", "(x, y): return x - -y"), ("abs", "(x): return x - 100")):
        Path("generated_kernels", name).mkdir(parents=True)
        Path("generated_kernels", name, f"{name}_implementation_v1.py").write_text(f"def {name}_kernel_impl{function}")
    flags = ["--suite", "torchbench", "--alternative-torchbench-data-path", "adds.txt", "--backend", "directory"]
    done, folder = command("backendbench", *flags), Path("generated_kernels")
    assert done.stdout, done.stderr
    return {
        "exit status": done.exit_code,
        "score lines": done.stdout.splitlines(),
        "full_results.json": json.loads((folder / "full_results.json").read_text()),
        "failed_tests.json": json.loads((folder / "failed_tests.json").read_text()),
        "operator_summary.csv": list(csv.DictReader((folder / "operator_summary.csv").read_text().splitlines())),
        "OVERALL_SUMMARY.md": (folder / "OVERALL_SUMMARY.md").read_text().splitlines(),
    }


def generate_arguments(attempts):
    """Writes the cases into the current folder, and gives the command line."""
    calls = "".join(f"cnt: 1, ((T([{size}], f32),), {{}})\n" for size in (30, 40))
    Path("relus.txt").write_text(f"Operator: aten.relu.default\n{calls}")
    flags = ["--model", "local-model", "--language", "pytorch", "--device", "cpu", "--attempts", str(attempts)]
    return ["generate", "relus.txt", *flags]


def generate(attempts, replies):
    """Gives how the command ended, and the requests that the language model got."""
    with serving(list(replies)) as (env, requests):
        return command(*generate_arguments(attempts), env=env), requests


def generated_files():
    files = (path for path in sorted(Path("generated_kernels").rglob("*")) if path.suffix in (".py", ".json"))
    return {path.as_posix(): path.read_text(encoding="utf-8") for path in files}
