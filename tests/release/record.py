"""This script made the files in `recorded/`, by running the release on the project.

From `tests/`, with the release checked out in RELEASE:  PYTHONPATH=RELEASE/src python -m release.record
Times differ from one recording to the next, so record again only to hold something more.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, closing
from pathlib import Path

from scripted_server import relu_reply, serving

import opgauge
from release import surface
from release.surface import RECORDED, RECORDED_FOLDER, RECORDED_HARDWARE, command

STATUSES = {"passed", "wrong", "error", "crashed", "timeout", "delegated", "declined", "skipped"}


def make_runs():
    """Makes `before` with a right relu, then goes on in a copy of it, `after`, with the faulty one."""
    relu = Path("kernels/relu/relu_implementation_v1.py")
    faulty, run = relu.read_text(), ["run", "cases", "--kernels", "kernels", "--device", "cpu"]
    relu.write_text("def relu_kernel_impl(x):\n    return x.clamp_min(0)\n")
    assert command(*run, "--ops", "relu", "--topn", 3, "--no-edge", "--out", "before").exit_code == 0
    shutil.copytree("before", "after")
    relu.write_text(faulty)
    assert command(*run, "--no-edge", "--timeout", 5, "--out", "after").exit_code == 1
    assert command(*run, "--ops", "pow", "--out", "after").exit_code == 0
    assert {result.status for result in opgauge.load_results("after")} == STATUSES


def dump(run):
    with closing(sqlite3.connect(Path(run, "results.db"))) as database:
        pragmas = [
            f"PRAGMA {name} = {database.execute(f'PRAGMA {name}').fetchone()[0]};"
            for name in ("application_id", "user_version")
        ]
        return "\n".join([*pragmas, *database.iterdump(), ""])


def make_attempts():
    """Makes four judged attempts, and a fifth that was paid for just before the command was killed."""
    right = relu_reply("return x.clamp_min(0) + 0 + 0")
    done, _ = surface.generate(4, ["I cannot.", [right[:60]], relu_reply("return x.abs()"), right])
    assert done.exit_code == 0, done.stderr
    with serving([relu_reply("return x.clamp_min(0) - 1")]) as (env, _):
        arguments = [sys.executable, "-m", "opgauge", *surface.generate_arguments(5)]
        with subprocess.Popen(arguments, env=os.environ | env) as process:
            while process.poll() is None and not Path("generated_kernels/relu/attempts/005.json").exists():
                time.sleep(0.001)
            process.kill()
    files = surface.generated_files()
    assert json.loads(files["generated_kernels/relu/attempts/005.json"])["verdict"] is None
    return files


def observations():
    rows = {
        name: {"jsonl": surface.json_rows(*arguments), "csv": surface.csv_rows(*arguments)}
        for name, arguments in surface.ROW_COMMANDS.items()
    }
    command("report", "after")
    with chdir(shutil.copytree("cases", "backendbench")):
        backendbench = surface.backendbench()
    return {
        "command_line": surface.command_line(),
        "python": {
            "names": surface.public_names(),
            "signatures": {name: surface.signature(name) for name in surface.PYTHON_CALLABLES},
            "cases": [surface.attributes(case, surface.CASE_ATTRIBUTES) for case in opgauge.load_cases("cases")],
            "results": [surface.result_attributes(result) for result in opgauge.load_results("after")],
        },
        "suites": {suite: surface.suite_ids(suite) for suite in surface.SUITES},
        "rows": rows,
        "sql_columns": {table: surface.sql_columns(table) for table in ("cases", "results")},
        "report": surface.report_values(Path("after/report.html")),
        "backendbench": backendbench,
        "attempts": make_attempts(),
    }


def lines_of(value, depth=0):
    """Writes JSON with one record on each line, so that a change shows in a diff."""
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    is_record = depth > 1 and isinstance(value, dict) and not all(isinstance(each, dict | list) for each in members)
    if not members or is_record:
        return json.dumps(value)
    if isinstance(value, dict):
        return "{\n" + ",\n".join(f"{json.dumps(key)}: {lines_of(value[key], depth + 1)}" for key in value) + "\n}"
    return "[\n" + ",\n".join(lines_of(each, depth + 1) for each in value) + "\n]"


def main():
    with tempfile.TemporaryDirectory() as folder, chdir(surface.copy_project(folder)):
        make_runs()
        hardware = opgauge.load_results("after")[0].hardware
        files = {f"{run}.sql": dump(run) for run in ("before", "after")}
        files |= {f"{name}.json": f"{lines_of(value)}\n" for name, value in observations().items()}
    for name, text in files.items():
        neutral = text.replace(folder, RECORDED_FOLDER).replace(hardware, RECORDED_HARDWARE)
        (RECORDED / name).write_text(neutral, encoding="utf-8")


if __name__ == "__main__":
    main()
