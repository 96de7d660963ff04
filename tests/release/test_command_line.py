"""Every command keeps its flags, its defaults and its exit statuses."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from release.surface import command, command_line, json_rows, recorded

COMMANDS = recorded("command_line")
QUICK = ["--device", "cpu", "--no-timing", "--no-edge"]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_takes_all_that_it_took_with_the_same_defaults(name, monkeypatch):
    monkeypatch.delenv("LOG_LEVEL", raising=False)
    parameters = command_line()[name]
    for flag, old in COMMANDS[name].items():
        new = parameters[flag]
        for fixed in ("default", "values", "number", "environment variable"):
            assert new[fixed] == old[fixed], (flag, fixed)
        assert new["repeatable"] or not old["repeatable"], flag
        assert new["minimum"] is None or (old["minimum"] is not None and new["minimum"] <= old["minimum"]), flag
        if new["choices"] is not None:
            assert old["choices"] and set(old["choices"]) <= set(new["choices"]), flag
            assert new["any letter case"] or not old["any letter case"], flag
    required = {flag for flag, each in parameters.items() if each["required"]}
    assert required <= {flag for flag, each in COMMANDS[name].items() if each["required"]}


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("-h", 0),
        ("--help", 0),
        ("--version", 0),
        ("run -h", 0),
        ("cases cases", 0),
        ("cases cases --ops absent", 0),
        ("cases cases --out cases.csv", 0),
        ("results after", 0),
        ("scores after", 0),
        ("report cases", 0),
        ("compare after after", 0),
        ("compare before after", 1),
        ("absent", 2),
        ("cases absent.txt", 2),
        ("cases cases --absent", 2),
        ("results cases", 2),
        ("results after --samples", 2),
        ("scores after --p -1", 2),
        ("sql SELEKT after", 2),
        ("report before after", 2),
        ("trace absent.py", 2),
        ("run cases --kernels absent", 2),
        ("run cases --kernels kernels --ops tanh", 2),
        ("run cases --kernels kernels --edge ties --no-edge", 2),
        ("backendbench --backend directory --ops-directory absent", 2),
    ],
)
def test_exit_status(old_runs, line, status):
    done = command(*line.split())
    assert done.exit_code == status, done


def test_by_default_a_run_judges_the_library_on_the_starter_suite(project):
    done = command("run", "--ops", "threshold_backward", "--max-bytes", "1MB", "--sample", 1, *QUICK)
    assert done.exit_code == 0, done
    (row,) = json_rows("results", "opgauge-run")
    assert (row["kernel"], row["status"]) == ("threshold_backward_implementation_torch", "passed")
    assert row["case_id"] in {case["id"] for case in json_rows("cases", "starter")}


def test_a_run_that_judges_nothing_exits_with_2(project):
    assert command("run", "cases", "--kernels", "kernels", "--ops", "no_such", *QUICK).exit_code == 2
    assert [row["status"] for row in json_rows("results", "opgauge-run")] == ["skipped"]


def test_an_interrupted_run_exits_with_130(project):
    started = project / "started"
    Path("kernels/neg/neg_implementation_v1.py").write_text(
        f"import time\nopen({str(started)!r}, 'w').close()\ntime.sleep(600)"
    )
    line = [sys.executable, "-m", "opgauge", "run", "cases", "--kernels", "kernels/neg", *QUICK]
    # A test runner that was started in the background ignores Ctrl-C, and its children would too.
    with subprocess.Popen(line, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        while process.poll() is None and not started.exists():
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130


def test_new_starts_a_kernel_where_it_did(project):
    done = command("new", "tanh", "cases", "--language", "pytorch")
    assert (done.exit_code, done.stdout) == (0, "kernels/tanh/tanh_implementation_v1.py\n")
    assert "def tanh_kernel_impl(" in Path(done.stdout.strip()).read_text()
