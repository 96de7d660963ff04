"""Ray, on real nodes on this machine's loopback."""

import ipaddress
import os
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
from support import COMMAND, is_gone, json_rows, opgauge, relu_trace, wait_until, write_kernel

# Two cores make Ray slow to notice a dead node, and these make it quick.
QUICK_DEATH = {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "500"}


@pytest.fixture(autouse=True)
def own_token(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))


@contextmanager
def node(name, *address, **env):
    command = [sys.executable, "-m", "opgauge.workers.private_ray", *address]
    env = os.environ | QUICK_DEATH | env | {"NODE": name}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:
        yield psutil.Process(process.pid), process.stdout.readline().strip()


@contextmanager
def running(*arguments):
    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_a_lost_nodes_jobs_run_elsewhere_and_each_gets_one_result(tmp_path, monkeypatch):
    # Keeps the command itself from looking for an address that reaches the internet.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    body = f"""
        with open({str(tmp_path)!r} + "/" + os.environ["NODE"], "a") as calls:
            print(len(x), file=calls)
        if len(x) == 9: os.abort()
        while not os.path.exists({str(tmp_path / "go")!r}) and len(x) > 4: time.sleep(0.05)
        return x.clamp_min(helper.LOW)
    """
    write_kernel(tmp_path / "k", body, prelude="import helper")
    (tmp_path / "k" / "helper.py").write_text("LOW = 0")
    with ExitStack() as stack:
        _, address = stack.enter_context(node("head"))
        # Another number of threads is another environment.
        doomed, _ = stack.enter_context(node("doomed", address, OMP_NUM_THREADS="2"))
        options = [
            relu_trace(tmp_path, 12),
            "--device",
            "cpu",
            "--no-edge",
            "--ray",
            address,
            "--out",
            tmp_path / "run",
        ]
        run = stack.enter_context(running("run", *options, "--kernels", tmp_path / "k"))

        def is_stuck(name):
            return (tmp_path / name).exists() and max(map(int, ["0", *(tmp_path / name).read_text().split()])) > 4

        wait_until(lambda: (is_stuck("head") and is_stuck("doomed")) or run.poll() is not None)
        # From here on, the nodes have only what travelled.
        shutil.rmtree(tmp_path / "k")
        for process in [doomed, *doomed.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        (tmp_path / "go").touch()
        _, errors = run.communicate(timeout=200)
    assert (run.returncode, "was lost" in errors) == (1, True), errors
    rows = json_rows("results", tmp_path / "run", "--superseded")
    assert sorted(row["status"] for row in rows) == ["crashed"] + ["passed"] * 11
    assert sorted(map(str, rows)) == sorted(map(str, json_rows("results", tmp_path / "run")))
    assert {row["environment"]["threads"] for row in rows} == {"1", "2"}
    assert (tmp_path / "doomed").read_text().split()[-1] in (tmp_path / "head").read_text().split()


def test_a_private_cluster_keeps_to_loopback_and_outlasts_a_kernel_that_kills_its_host(tmp_path):
    body = f"""
        if len(x) == 2:
            psutil.Process().parent().parent().kill()
            time.sleep(99)
        open({str(tmp_path / "in")!r}, "w").close()
        while not os.path.exists({str(tmp_path / "go")!r}): time.sleep(0.05)
        return x.clamp_min(0)
    """
    write_kernel(tmp_path / "k", body, prelude="import psutil")
    options = ["--kernels", tmp_path / "k", "--device", "cpu", "--no-edge", "--out", tmp_path / "run"]
    with running("run", relu_trace(tmp_path, 3), *options, "--ray", "local") as run:
        wait_until(lambda: (tmp_path / "in").exists() or run.poll() is not None)
        started = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
        commands = " ".join(word for process in started for word in process.cmdline())
        ends = [end for process in started for each in process.net_connections() for end in (each.laddr, each.raddr)]
        (tmp_path / "go").touch()
        run.communicate(timeout=200)
    assert "gcs_server" in commands and "dashboard.py" not in commands
    addresses = {ipaddress.ip_address(end.ip.removeprefix("::ffff:")) for end in ends if end}
    assert addresses and all(address.is_loopback for address in addresses)
    rows = json_rows("results", tmp_path / "run")
    assert [row["status"] for row in rows] == ["passed", "crashed", "passed"]
    assert "each of the 3 times" in rows[1]["message"]
    wait_until(lambda: all(map(is_gone, started)), 20)


def test_an_address_where_nothing_listens_is_refused_at_once(tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{unheard.getsockname()[1]}", "cluster"):
            done = opgauge("run", "--ray", address, "--out", tmp_path / "run")
            assert (done.returncode, f"cannot connect to Ray at {address}" in done.stderr) == (2, True)


def test_a_warm_judge_uses_the_connection_that_its_program_has(tmp_path):
    script = """
import sys, time, opgauge, ray
ray.init(sys.argv[1])
with opgauge.Judge(ray="auto", device="cpu", workers=2, timeout=999) as judge:
    cases = opgauge.load_cases(sys.argv[2])
    bodies = ("x.clamp_min(0)", "x - 1", "__import__('os').abort()", "x.clamp_min(0)")
    submissions = [judge.submit(f"def relu_kernel_impl(x): return {body}", cases, edge=False) for body in bodies]
    print(*(each.results()[-1].status for each in submissions))
    source = "def relu_kernel_impl(x): return x.clamp_min(0) if len(x) == 1 else __import__('time').sleep(999)"
    hung = judge.submit(source, cases, edge=False, timing=False)
    next(iter(hung))
    time.sleep(0.2)
    hung.cancel()
    print(hung.results()[-1].message)
print(ray.is_initialized())
"""
    with node("head") as (_, address):
        command = [sys.executable, "-c", script, address, relu_trace(tmp_path, 2)]
        env = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=200)
    assert done.stdout.split()[-6:] == ["passed", "wrong", "crashed", "passed", "cancelled", "True"], done.stderr
