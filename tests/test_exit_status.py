"""However the command ends, it prints no traceback, and status 1 only ever means that a kernel failed."""

import os
import signal
import subprocess
import sys

import pytest
from support import COMMAND, json_rows, opgauge, relu_trace, write_kernel


def in_shell(arguments, redirection, cwd):
    line = ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND, *arguments.split()]
    return subprocess.run(line, cwd=cwd, capture_output=True, text=True)


def after(prelude, *arguments):
    """Runs the command as its console script does, once `prelude` has laid a trap."""
    script = (
        "import os, signal, sys, time\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"{prelude}\nfrom opgauge.cli import main\nsys.exit(main())"
    )
    return subprocess.run(
        [sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True, timeout=120
    )


def while_listing(body):
    trap = f"import opgauge.cli.cases\ndef trap(*_):\n    {body}\nopgauge.cli.cases.write_cases = trap"
    return after(trap, "cases", "starter", "--ops", "cat")


needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")  # noqa: PTH110
FULL_STDOUT = pytest.param(">/dev/full", "No space left on device", marks=needs_full_device)


@pytest.fixture(scope="module")
def failed_run(tmp_path_factory):
    """The kernel is wrong, and both streams are closed while it is judged."""
    folder = tmp_path_factory.mktemp("failed")
    relu_trace(folder, 2)
    write_kernel(folder / "k", "return x + 1")
    return folder, in_shell("run model.txt --kernels k --device cpu --no-edge --out run", "<&- >&- 2>&-", folder)


def test_a_run_that_cannot_print_still_stores_its_results(failed_run):
    folder, done = failed_run
    assert done.returncode == 2
    assert [row["status"] for row in json_rows("results", folder / "run")] == ["wrong", "wrong"]


@pytest.mark.parametrize(("redirection", "cause"), [FULL_STDOUT, (">&-", "Bad file descriptor")])
@pytest.mark.parametrize(
    "arguments", ["--help", "--version", "cases starter", "results run --format csv", "scores run", "report run"]
)
def test_stdout_that_cannot_be_written(failed_run, arguments, redirection, cause):
    done = in_shell(arguments, redirection, failed_run[0])
    assert (done.returncode, done.stderr) == (2, f"opgauge: cannot write to stdout: {cause}\n")


@pytest.mark.parametrize("redirection", [pytest.param("2>/dev/full", marks=needs_full_device), "2>&-"])
@pytest.mark.parametrize("arguments", ["cases absent.txt", "cases --no-such-flag", "compare run run"])
def test_stderr_that_cannot_be_written(failed_run, arguments, redirection):
    done = in_shell(arguments, redirection, failed_run[0])
    assert (done.returncode, done.stdout) == (2, "")


def test_a_closed_stream_that_is_not_needed_does_no_harm(tmp_path):
    relu_trace(tmp_path, 2)
    assert in_shell("cases model.txt --out a.csv", ">&- 2>&-", tmp_path).returncode == 0
    assert len(json_rows("cases", tmp_path / "a.csv")) == 2


@pytest.mark.parametrize("arguments", [["--help"], ["cases", "starter"]])
def test_a_pipe_whose_reader_has_gone_ends_quietly(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, *arguments], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (128 + signal.SIGPIPE, b"")


def test_nothing_is_imported_before_ctrl_c_can_be_caught():
    script = "import sys; old = set(sys.modules); import opgauge.cli; print(*sorted(set(sys.modules) - old))"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["opgauge", "opgauge.cli"]


@pytest.mark.parametrize("module", ["opgauge.cli.ending", "click", "msgspec._core", "psutil", "duckdb", "numpy"])
def test_ctrl_c_during_an_import(module):
    trap = f"lambda event, about: event == 'import' and about[0] == {module!r} and signal.raise_signal(signal.SIGINT)"
    done = after(f"sys.addaudithook({trap})", "sql", "SELECT 1", "starter")
    assert (done.returncode, done.stdout, done.stderr.strip() in ("", "opgauge: interrupted.")) == (130, "", True)


@pytest.mark.parametrize(
    "body",
    [
        "signal.raise_signal(signal.SIGINT)",
        "try: signal.raise_signal(signal.SIGINT)\n    except KeyboardInterrupt: raise ImportError from None",
        "type('Finalised', (), {'__del__': lambda _: signal.raise_signal(signal.SIGINT)})(); time.sleep(100)",
    ],
)
def test_ctrl_c_that_a_library_disguises_or_swallows(body):
    done = while_listing(body)
    assert (done.returncode, done.stderr.strip()) == (130, "opgauge: interrupted.")


def test_ctrl_c_stops_an_endless_query():
    trap = (
        "import threading, opgauge.report.sql\n"
        "press = threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT))\n"
        "opgauge.report.sql._result_rows = lambda _: press.start() or []"
    )
    done = after(trap, "sql", f"SELECT count(*) FROM range({10**15})", "starter")
    assert (done.returncode, done.stderr.strip()) == (130, "opgauge: interrupted.")


def test_ctrl_c_while_python_shuts_down():
    done = after("import atexit; atexit.register(signal.raise_signal, signal.SIGINT)", "--version")
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("1 / 0", "unexpected ZeroDivisionError"),
        ("raise EOFError('cut short')", "cut short"),
        ("import click; raise click.Abort", "Abort"),
        ("import click; raise click.ClickException('refused')", "refused"),
        ("raise BrokenPipeError(32, 'Broken pipe')", "stopped early"),
        ("open('/absent/file')", "/absent/file: No such file"),
        ("raise MemoryError", "out of memory"),
        ("sys.exit(1)", "stopped early"),
    ],
)
def test_no_other_trouble_looks_like_a_failed_kernel(body, words):
    done = while_listing(body)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr


@pytest.mark.parametrize("arguments", [[], ["absent"], ["run", "--seed", "x"], ["results"]])
def test_bad_usage(arguments):
    done = opgauge(*arguments)
    assert (done.returncode, "Usage: opgauge" in done.stderr) == (2, True)
