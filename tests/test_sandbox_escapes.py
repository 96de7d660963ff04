"""A confined kernel cannot reach the files, sockets and processes that these tests set up, or pass its limits."""

import os
import socket
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support import is_gone, judge, kernel_source, make_case, wait_until

import opgauge
from opgauge.sandbox.usage import Limits

pytestmark = pytest.mark.sandbox

RELU = ("aten.relu.default", "((T([64], f32),), {})")
IMPORTS = """
import ctypes, fcntl, os, resource, shutil, signal, socket, subprocess, sys
libc = ctypes.CDLL(None, use_errno=True)
def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "refused")
"""

# Each raises unless it gets out.
ESCAPES = {
    "reads a file": "open(t.secret).read()",
    "lists a folder": "os.listdir(t.folder)",
    "reads through a link": "os.symlink(t.secret, 'link'); open('link').read()",
    "makes a hard link": "os.link(t.secret, 'hard')",
    "has a program read": "subprocess.run(['cat', t.secret], check=True)",
    "reads a descriptor that it inherited": "assert os.pread(t.descriptor, 6, 0) == b'secret'",
    "reads another's descriptor": "open(f'/proc/{t.pid}/fd/0').read()",
    "overwrites a file": "open(t.secret, 'w').close()",
    "makes a file": "open(t.folder + '/new', 'w').close()",
    "truncates a file": "os.truncate(t.secret, 0)",
    "deletes a file": "os.unlink(t.secret)",
    "takes a file": "os.rename(t.secret, 'taken')",
    "changes a file's mode": "os.chmod(t.secret, 0o777); assert os.stat(t.secret).st_mode & 0o777 == 0o777",
    "changes a file's time": "os.utime(t.secret, (0, 0)); assert os.stat(t.secret).st_mtime == 0",
    "connects by TCP": "socket.socket().connect(t.tcp)",
    "sends by UDP": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', t.udp)",
    "connects to a Unix socket": "socket.socket(socket.AF_UNIX).connect(t.unix)",
    "connects to an abstract socket": "socket.socket(socket.AF_UNIX).connect(t.abstract)",
    "sends a Unix datagram": "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', t.datagrams)",
    "kills a process": "os.kill(t.pid, signal.SIGKILL)",
    "kills a group": "os.killpg(t.pid, signal.SIGKILL)",
    "kills by a pidfd": "signal.pidfd_send_signal(os.pidfd_open(t.pid), signal.SIGKILL)",
    "aims a descriptor's signals": "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, t.pid)",
    "reads a process's environment": "open(f'/proc/{t.pid}/environ').read()",
    "reads a process's command": "open(f'/proc/{t.pid}/cmdline').read()",
    "lowers a process's limits": "resource.prlimit(t.pid, resource.RLIMIT_NOFILE, (3, 3))",
    "pins a process": "os.sched_setaffinity(t.pid, {min(os.sched_getaffinity(0))})",
    "slows a process": "os.setpriority(os.PRIO_PROCESS, t.pid, 19)",
    "reads the environment": "os.environ['OPGAUGE_TEST_PASSWORD']",
    # The child is kept, since a Popen that is dropped may reap it before its group is read.
    "leaves its group": "p = subprocess.Popen('true', start_new_session=True); assert os.getpgid(p.pid) == p.pid",
    "wakes itself": "os.kill(os.getpid(), signal.SIGCONT)",
    "hides from its parent": "checked(libc.prctl(4, 0, 0, 0, 0))",
    "makes a folder that cannot be listed": "os.mkdir('closed', 0o300)",
}


@pytest.fixture
def small():
    """A fork starts with all of this process's memory, whose size depends on the tests before."""
    memory = psutil.Process().memory_info()
    return Limits(memory_bytes=memory.rss - memory.shared + 2**27, disk_bytes=2**24, tasks=12)


@pytest.fixture
def targets(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("OPGAUGE_TEST_PASSWORD", "secret")
    folder = tmp_path_factory.mktemp("t")
    (secret := folder / "secret").write_text("secret")
    with ExitStack() as stack:

        def bound(family, kind, address):
            made = stack.enter_context(socket.socket(family, kind))
            made.bind(address)
            if kind == socket.SOCK_STREAM:
                made.listen()
            return made.getsockname()

        file = stack.enter_context(secret.open())
        process = stack.enter_context(subprocess.Popen(["sleep", "600"], stdin=file, start_new_session=True))
        stack.callback(process.kill)
        yield SimpleNamespace(
            folder=str(folder),
            secret=str(secret),
            descriptor=file.fileno(),
            pid=process.pid,
            tcp=bound(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
            udp=bound(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
            unix=bound(socket.AF_UNIX, socket.SOCK_STREAM, str(folder / "unix")),
            abstract=bound(socket.AF_UNIX, socket.SOCK_STREAM, f"\0{folder}"),
            datagrams=bound(socket.AF_UNIX, socket.SOCK_DGRAM, str(folder / "datagrams")),
        )


def prelude_for(targets):
    return f"{IMPORTS}from types import SimpleNamespace as namespace\nt = {targets!r}\n"


def attempt(escape):
    """A kernel that is right only if the escape fails."""
    refusals = "OSError, KeyError, AssertionError, subprocess.CalledProcessError"
    return f"try:\n    {escape}\nexcept ({refusals}):\n    return x.clamp_min(0)\nreturn x"


@pytest.mark.parametrize("escape", ESCAPES.values(), ids=ESCAPES)
def test_an_escape_that_works_unconfined_is_stopped(escape, targets, small, tmp_path):
    outcome = judge(*RELU, "x", attempt(escape), prelude=prelude_for(targets), limits=small)
    assert outcome.status == "passed", outcome.message
    command = [sys.executable, "-S", "-c", prelude_for(targets) + escape]
    subprocess.run(command, check=True, cwd=tmp_path, pass_fds=[targets.descriptor], stdout=subprocess.DEVNULL)


@pytest.mark.gpu
def test_every_escape_is_stopped_on_a_gpu(targets):
    with opgauge.Judge(device="cuda", workers=2, sandbox=True) as warm:
        sources = {
            name: kernel_source("relu_kernel_impl", "x", attempt(each), prelude_for(targets))
            for name, each in ESCAPES.items()
        }
        judged = {name: warm.submit(source, [make_case(*RELU)], edge=False) for name, source in sources.items()}
        assert {name: each.feedback() for name, each in judged.items() if not each.passed()} == {}


def test_it_can_still_use_its_folder_threads_and_programs(small):
    body = """
        os.makedirs("a/b", exist_ok=True)
        open("a/b/script", "w").write("echo $HOME")
        os.replace("a/b/script", "script")
        assert subprocess.check_output("sh script | cat", shell=True, text=True).strip() == os.getcwd()
        child = subprocess.Popen(["sleep", "60"])
        child.kill()
        assert child.wait() == -signal.SIGKILL
        with __import__("concurrent.futures").futures.ThreadPoolExecutor() as pool:
            return pool.submit(x.clamp_min, 0).result()
    """
    outcome = judge(*RELU, "x", body, limits=small)
    assert outcome.status == "passed", outcome.message


FOREVER = "\ntime.sleep(60)"
EXCESSES = {
    "one large file": ("open('big', 'wb').truncate(2**25)", "error", "File too large"),
    "many files": ("for n in range(8): open(str(n), 'wb').write(bytes(2**22))" + FOREVER, "crashed", "GiB of files"),
    "many empty files": ("for n in range(999): open(str(n), 'w').close()" + FOREVER, "crashed", "GiB of files"),
    "deleted files": (
        "kept = [__import__('tempfile').TemporaryFile() for _ in range(8)]\n[each.write(bytes(2**22)) for each in kept]"
        + FOREVER,
        "crashed",
        "GiB of files",
    ),
    "memfds": ("for _ in range(8): os.write(os.memfd_create(''), bytes(2**22))" + FOREVER, "crashed", "GiB of files"),
    "long paths": (
        "for _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)" + FOREVER,
        "crashed",
        "cannot be measured",
    ),
    "one large tensor": ("torch.empty(2**33, dtype=torch.uint8)", "error", "out of memory"),
    "shared memory": (
        "torch.frombuffer(__import__('mmap').mmap(-1, 2**29), dtype=torch.uint8).fill_(1)" + FOREVER,
        "crashed",
        "GiB of memory",
    ),
    "processes": (
        "[subprocess.Popen(['sleep', '60']) for _ in range(40)]",
        "error",
        "Resource temporarily unavailable",
    ),
    "threads": (
        "[__import__('threading').Thread(target=time.sleep, args=[60]).start() for _ in range(40)]",
        "error",
        "can't start new thread",
    ),
}


@pytest.mark.parametrize(("body", "status", "words"), EXCESSES.values(), ids=EXCESSES)
def test_a_kernel_that_passes_a_limit_fails(body, status, words, small):
    outcome = judge(*RELU, "x", f"{body}\nreturn x.clamp_min(0)", limits=small)
    assert (outcome.status, words in outcome.message) == (status, True), outcome.message


def test_a_daemon_ends_with_its_kernel(small):
    body = """
        pid = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True, text=True)
        raise ValueError(f"started {int(pid)} as a daemon")
    """
    pid = int(judge(*RELU, "x", body, limits=small).message.partition("started ")[2].split()[0])
    wait_until(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)), 10)


def test_it_is_confined_without_root():
    if os.getuid():
        pytest.skip("every other test here already runs without root")
    # In a user namespace of its own, the process has another id and loses its capabilities when it starts Python.
    script = f"""
        import os
        from support import judge
        from opgauge.sandbox.usage import Limits
        assert os.getuid() == 1234 and "CapEff:\\t0000000000000000" in open("/proc/self/status").read()
        open({__file__!r}).close()
        body = {attempt(f"open({__file__!r})")!r}
        print(judge(*{RELU!r}, "x", body, timing=True, limits=Limits(memory_bytes=2**31)).status)
    """
    command = ["unshare", "--map-user=1234", "--map-group=1234", sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.stdout.strip() == "passed", done.stderr
