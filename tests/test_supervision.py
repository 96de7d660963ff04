"""Kernels that harm their worker, in real processes."""

import itertools

import psutil
import pytest
from support import json_rows, make_case, opgauge, relu_trace, wait_until, write_kernel

import opgauge as api
from opgauge.records.job import Job, Settings
from opgauge.records.kernel import Kernel
from opgauge.workers.backlog import Backlog

# Each goes wrong on the second of three cases only.
HARMS = {
    "raises": ("raise KeyError('lost')", "error", "KeyError: 'lost' (line"),
    "declines": ("raise NotImplementedError('odd sizes only')", "declined", "odd sizes only"),
    "interrupts": ("raise KeyboardInterrupt", "error", "KeyboardInterrupt"),
    "exits": ("sys.exit(0)", "crashed", "exited"),
    "exits_hard": (
        "print('last words'); os._exit(0)",
        "crashed",
        "status 0 while running the kernel\nlast words",
    ),
    "segfaults": ("ctypes.string_at(0)", "crashed", "SIGSEGV"),
    "aborts": ("os.abort()", "crashed", "SIGABRT"),
    "is_killed": ("os.kill(os.getpid(), signal.SIGKILL)", "crashed", "SIGKILL"),
    "dies_leaving_a_child": ("time.sleep(999) if os.fork() == 0 else os._exit(3)", "crashed", "status 3"),
    "hangs": ("time.sleep(999)", "timeout", "still running the kernel after 3 s"),
    "stops": ("os.kill(os.getpid(), signal.SIGSTOP)", "timeout", "still running the kernel"),
    "takes_all_memory": ("torch.empty(2**44)", "error", "out of memory"),
    "prints_a_result": (
        'print(\'{"status": "passed"}\' * 9999); return x + 1',
        "wrong",
        "beyond their allowance",
    ),
}
BAD_IMPORTS = {
    "syntax": ("def (", "error", "SyntaxError"),
    "missing_module": ("import no_such_module", "error", "no_such_module"),
    "import_exits": ("sys.exit(1)", "crashed", "importing the kernel"),
    "import_segfaults": ("ctypes.string_at(0)", "crashed", "SIGSEGV while importing the kernel"),
    "import_hangs": ("time.sleep(999)", "timeout", "importing the kernel"),
}


def on_second(harm):
    return f"if len(x) == 2:\n    {harm}\nreturn x.clamp_min(0)"


def run(folder, *flags):
    """Each kernel's rows, in the order of the cases."""
    done = opgauge(
        "run", relu_trace(folder, 3), "--kernels", folder / "k", "--out", folder / "run", "--no-edge", *flags
    )
    by_kernel = {}
    for row in json_rows("results", folder / "run"):
        by_kernel.setdefault(row["kernel"].removeprefix("relu_implementation_"), []).append(row)
    return done, by_kernel


@pytest.fixture(scope="module")
def harmed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harmed")
    for name, (harm, _, _) in HARMS.items():
        write_kernel(folder / "k", on_second(harm), name=name)
    for name, (prelude, _, _) in BAD_IMPORTS.items():
        write_kernel(folder / "k", "return x.clamp_min(0)", name=name, prelude=prelude)
    (folder / "k/relu/relu_implementation_misnamed.py").write_text("def relu(x): return x")
    on_fourth_call = "if next(calls) == 3: os.abort()\nreturn x.clamp_min(0)"
    write_kernel(folder / "k", on_fourth_call, name="aborts_later", prelude="calls = iter(range(99))")
    write_kernel(folder / "k", "torch.tampered = True\nreturn x.clamp_min(0)", name="y_tampers")
    write_kernel(folder / "k", "assert not hasattr(torch, 'tampered')\nreturn x.clamp_min(0)", name="z_follows")
    done, rows = run(folder, "--device", "cpu", "--timeout", "3")
    assert done.returncode == 1, done.stderr
    return rows


@pytest.mark.parametrize("name", HARMS)
def test_harm_costs_one_result(harmed, name):
    _, status, words = HARMS[name]
    assert [row["status"] for row in harmed[name]] == ["passed", status, "passed"]
    assert words in harmed[name][1]["message"]
    assert [row["kernel_s"] is None for row in harmed[name]] == [False, True, False]


@pytest.mark.parametrize("name", BAD_IMPORTS)
def test_a_failed_import_fails_each_of_its_jobs(harmed, name):
    _, status, words = BAD_IMPORTS[name]
    assert [(row["status"], words in row["message"]) for row in harmed[name]] == [(status, True)] * 3


def test_a_missing_function_is_named(harmed):
    assert "defines no function named relu_kernel_impl" in harmed["misnamed"][0]["message"]


def test_a_crash_while_timing_is_a_crash(harmed):
    assert "SIGABRT while timing the kernel" in harmed["aborts_later"][0]["message"]


def test_each_kernel_gets_a_fresh_worker(harmed):
    assert [row["status"] for row in harmed["z_follows"]] == ["passed"] * 3


def test_harm_that_surfaces_in_the_next_job_does_not_cost_it(tmp_path):
    write_kernel(tmp_path / "k", on_second("sys.modules['ast'].parse = lambda *a, **k: os.abort()"))
    _, rows = run(tmp_path, "--device", "cpu", "--no-timing")
    assert [row["status"] for row in rows["v1"]] == ["passed"] * 3


def test_a_kernel_that_replaces_the_operator_itself_is_caught(tmp_path):
    prelude = "library = torch.library.Library('aten', 'IMPL')\nlibrary.impl('relu', lambda x: x + 1, 'CPU')"
    write_kernel(tmp_path / "k", "return x + 1", prelude=prelude)
    _, rows = run(tmp_path, "--device", "cpu", "--no-timing")
    assert [row["check"] for row in rows["v1"]] == ["tampering"] * 3


def test_a_kernel_that_kills_its_launcher(tmp_path):
    write_kernel(tmp_path / "k", on_second("os.kill(os.getppid(), signal.SIGKILL); time.sleep(99)"))
    _, rows = run(tmp_path, "--device", "cpu", "--no-timing")
    assert [row["status"] for row in rows["v1"]] == ["passed", "crashed", "passed"]


def test_what_a_kernel_starts_ends_with_the_run(tmp_path):
    note = tmp_path / "pid"
    write_kernel(
        tmp_path / "k",
        "return x.clamp_min(0)",
        prelude=f"open({str(note)!r}, 'w').write(str(subprocess.Popen(['sleep', '999']).pid))",
    )
    run(tmp_path, "--device", "cpu", "--no-timing")
    pid = int(note.read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE, 10)


def test_with_several_workers_nothing_runs_beside_a_timed_call(tmp_path):
    body = f"""
        is_timed = not torch._C._len_torch_dispatch_stack()
        start = time.monotonic()
        time.sleep(0.02)
        with open({str(tmp_path / "calls")!r}, "a") as log:
            print(start, time.monotonic(), int(is_timed), os.getpid(), file=log)
        return x.clamp_min(0)
    """
    write_kernel(tmp_path / "k", body)
    _, rows = run(tmp_path, "--device", "cpu", "--workers", "3")
    assert [row["status"] for row in rows["v1"]] == ["passed"] * 3
    calls = [tuple(map(float, line.split())) for line in (tmp_path / "calls").read_text().splitlines()]
    assert len({pid for *_, pid in calls}) == 3
    timed = [call for call in calls if call[2]]
    assert timed
    assert not [(a, b) for a in timed for b in calls if a is not b and a[0] < b[1] and b[0] < a[1]]


@pytest.mark.parametrize(
    ("harm", "status"),
    [
        ("if len(x) == 3: os._exit(1)", "crashed"),
        ("if len(x) == 3 and is_timed: os._exit(1)", "crashed"),
        ("if len(x) == 3 and is_timed: time.sleep(99)", "timeout"),
        ("if len(x) == 3 and is_timed: return x + 1", "wrong"),
    ],
)
def test_jobs_that_wait_to_be_timed_outlive_anothers_harm(tmp_path, harm, status):
    write_kernel(tmp_path / "k", f"is_timed = not torch._C._len_torch_dispatch_stack()\n{harm}\nreturn x.clamp_min(0)")
    cases = api.load_cases(relu_trace(tmp_path, 8))
    results = api.run(cases, kernels=tmp_path / "k", device="cpu", workers=2, edge=False, timeout=2, out=tmp_path / "r")
    assert [result.status for result in results] == ["passed"] * 2 + [status] + ["passed"] * 5
    assert all(result.timing for result in results if not result.failed)


def test_a_job_that_lacked_memory_among_others_is_tried_again_at_the_end(tmp_path):
    tried = tmp_path / "tried"
    body = f"""
        if len(x) == 2 and not os.path.exists({str(tried)!r}):
            open({str(tried)!r}, "w").close()
            raise MemoryError
        return x.clamp_min(0)
    """
    write_kernel(tmp_path / "k", body)
    _, rows = run(tmp_path, "--device", "cpu", "--workers", "2", "--no-timing")
    assert tried.exists()
    assert [row["status"] for row in rows["v1"]] == ["passed"] * 3


def test_workers_take_different_kernels_before_they_share_one():
    settings = Settings(seed=0, timing=False)
    cases = [make_case("aten.relu.default", f"((T([{size}], f32),), {{}})") for size in range(8)]
    sizes = {"a": 2, "b": 8, "c": 1}
    backlog = Backlog(
        Job(case=case, kernel=Kernel(name=name), settings=settings) for name in sizes for case in cases[: sizes[name]]
    )
    last, taken = [None, None], [[], []]
    for turn in range(11):
        last[turn % 2] = backlog.take(after=last[turn % 2])
        taken[turn % 2].append(last[turn % 2].kernel.name)
    assert ["".join(names) for names in taken] == ["aacbbb", "bbbbb"]
    assert backlog.take(after=last[0]) is None


@pytest.mark.gpu
def test_an_autotuner_has_the_device_alone(tmp_path):
    body = f"""
        if torch._C._len_torch_dispatch_stack():
            torch.cuda.Event(enable_timing=True)
            start = time.monotonic()
            time.sleep(0.3)
            with open({str(tmp_path / "calls")!r}, "a") as log:
                print(start, time.monotonic(), file=log)
        return x.clamp_min(0)
    """
    write_kernel(tmp_path / "k", body)
    _, rows = run(tmp_path, "--device", "cuda", "--workers", "3", "--no-timing")
    assert [row["status"] for row in rows["v1"]] == ["passed"] * 3
    spans = sorted(tuple(map(float, line.split())) for line in (tmp_path / "calls").read_text().splitlines())
    assert len(spans) == 6
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))


TRITON = """
import triton
import triton.language as tl

@triton.jit
def store_far(pointer, offset):
    tl.store(pointer + offset, 1.0)

@triton.jit
def store_one(pointer):
    tl.store(pointer, 1.0)

def launch_for_ever(x):
    # The endless loop is on the host. Each launch is short and is waited for, so the GPU itself never hangs.
    scratch = x.new_zeros(1)
    while True:
        store_one[(1,)](scratch)
        torch.cuda.synchronize()
"""
GPU_HARMS = {
    "illegal_address": ("store_far[(1,)](x, 2**44)", "crashed", "context broke"),
    "device_assert": ("x[torch.tensor([99], device=x.device)]", "crashed", "context broke"),
    "launches_for_ever": ("launch_for_ever(x)", "timeout", "still running the kernel"),
    "takes_all_memory": ("x.new_empty(2**44)", "error", "out of memory"),
}


@pytest.mark.gpu
def test_harm_on_the_gpu_costs_one_result(tmp_path):
    for name, (harm, _, _) in GPU_HARMS.items():
        write_kernel(tmp_path / "k", on_second(harm), name=name, prelude=TRITON)
    _, rows = run(tmp_path, "--device", "cuda", "--timeout", "10")
    for name, (_, status, words) in GPU_HARMS.items():
        assert [row["status"] for row in rows[name]] == ["passed", status, "passed"], rows[name]
        assert words in rows[name][1]["message"]
