import resource
import signal
import subprocess

import psutil
import pytest
from support import COMMAND, DATA, is_gone, json_rows, opgauge, relu_trace, restore, wait_until, write_kernel

import opgauge as api


@pytest.mark.parametrize(("ending", "status"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)])
def test_the_same_command_resumes_with_nothing_lost_or_repeated(tmp_path, ending, status):
    body = """
        with open("calls", "a") as log:
            print(len(x), file=log)
        while len(x) == 4 and not os.path.exists("go on"):
            open("stuck", "w").close()
            time.sleep(0.05)
        return x.clamp_min(0)
    """
    write_kernel(tmp_path / "k", body)
    command = ["run", str(relu_trace(tmp_path, 6)), "--kernels", "k", "--device", "cpu", "--no-edge"]
    folder = tmp_path / "opgauge-run"
    # A test runner that was started in the background ignores Ctrl-C, and its children would too.
    with subprocess.Popen(
        [*COMMAND, *command], cwd=tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as parent:
        try:
            wait_until((tmp_path / "stuck").exists)
            during = json_rows("results", folder)
            rival = opgauge(*command, cwd=tmp_path)
            children = psutil.Process(parent.pid).children(recursive=True)
        finally:
            parent.send_signal(ending)
    assert parent.returncode == status
    assert [row["status"] for row in during] == ["passed"] * 3
    assert (rival.returncode, "another run" in rival.stderr) == (2, True)
    assert len(children) == 2
    wait_until(lambda: all(map(is_gone, children)), 10)

    (tmp_path / "calls").unlink()
    (tmp_path / "go on").touch()
    assert opgauge(*command, cwd=tmp_path).returncode == 0
    after = json_rows("results", folder)
    assert after[:3] == during
    assert [row["status"] for row in after] == ["passed"] * 6
    assert set((tmp_path / "calls").read_text().split()) == {"4", "5", "6"}


def test_an_edit_to_a_kernel_or_its_helper_is_judged_again(tmp_path):
    cases, folder = api.load_cases(relu_trace(tmp_path, 1)), tmp_path / "run"
    write_kernel(tmp_path / "k", "return x.clamp_min(helper.LOW)", prelude="import helper")
    seen = []
    for low in (9, 0, 9):
        (tmp_path / "k" / "helper.py").write_text(f"LOW = {low}")
        (result,) = api.run(cases, kernels=tmp_path / "k", device="cpu", out=folder, timing=False, edge=False)
        assert api.load_results(folder) == [result]
        seen.append(result.status)
    assert seen == ["wrong", "passed", "wrong"]
    assert [result.status for result in api.load_results(folder, superseded=True)] == ["wrong", "passed"]


def test_a_longer_timeout_retries_only_what_timed_out(tmp_path):
    slow = tmp_path / "slow"
    slow.touch()
    write_kernel(
        tmp_path / "k",
        f"time.sleep(99 * (len(x) == 2 and os.path.exists({str(slow)!r})))\nreturn x.clamp_min(0)",
    )

    def run(timeout):
        cases = api.load_cases(relu_trace(tmp_path, 2))
        return api.run(cases, kernels=tmp_path / "k", device="cpu", out=tmp_path / "run", timeout=timeout, edge=False)

    first = run(2)
    slow.unlink()
    second = run(60)
    assert [result.status for result in first + second] == ["passed", "timeout", "passed", "passed"]
    assert first[0] == second[0]


def test_a_full_disk_leaves_the_results_whole_and_the_run_resumes(tmp_path):
    command = ["run", relu_trace(tmp_path, 60), "--kernels", "aten", "--device", "cpu", "--out", tmp_path / "run"]
    full = subprocess.run(
        [*COMMAND, *command],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)),
    )
    assert (full.returncode, "cannot use this run folder" in full.stderr, "Traceback" in full.stderr) == (
        2,
        True,
        False,
    )
    stored = json_rows("results", tmp_path / "run")
    assert 0 < len(stored) < 60
    assert opgauge(*command).returncode == 0
    resumed = json_rows("results", tmp_path / "run")
    assert len(resumed) > 60 and all(row in resumed for row in stored)


@pytest.mark.parametrize("blocked", ["run.lock", "results.db", "worker-0.log"])
def test_a_run_folder_that_cannot_be_written_is_a_clear_error(tmp_path, blocked):
    """A folder in a file's place stops root too."""
    (tmp_path / blocked).mkdir()
    with pytest.raises(api.OpgaugeError, match=f"^{tmp_path}.*: cannot "):
        api.run(api.load_cases(sample=1), kernels="aten", out=tmp_path)


def test_a_run_folder_of_format_1_opens_whole(tmp_path):
    restore((DATA / "run_format_1.sql").read_text(), tmp_path)
    passed, wrong = api.load_results(tmp_path)
    assert (passed.status, passed.op, len(passed.timing.samples["kernel"])) == (
        "passed",
        "aten.relu.default",
        24,
    )
    assert (wrong.check, wrong.worst.actual, wrong.worst.index) == ("values", "nan", (0,))


def test_a_newer_or_foreign_database_is_refused_and_left_alone(tmp_path):
    for change, message in [
        ("user_version = 99", "needs a newer opgauge"),
        ("application_id = 1", "not opgauge's"),
    ]:
        (tmp_path / "results.db").unlink(missing_ok=True)
        restore((DATA / "run_format_1.sql").read_text() + f"PRAGMA {change};", tmp_path)
        before = (tmp_path / "results.db").read_bytes()
        with pytest.raises(api.OpgaugeError, match=message):
            api.run(api.load_cases(sample=1), out=tmp_path)
        assert (tmp_path / "results.db").read_bytes() == before
