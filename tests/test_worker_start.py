"""What spares a new worker its waits: a launcher that has loaded Triton, and a first turn that spans several jobs."""

import threading
from contextlib import closing
from multiprocessing import Pipe

import pytest
from support import kernel_source, make_case, runtime, source_kernel, wait_until

import opgauge
from opgauge.records.job import Job, Settings
from opgauge.workers import local, worker
from opgauge.workers.lock import DeviceLock, LockMode
from opgauge.workers.protocol import JudgeJob, TimingDeferred
from opgauge.workers.turns import DeviceTurns

CASE = make_case("aten.relu.default", "((T([9], f32),), {})")


@pytest.mark.parametrize("sandbox", [False, pytest.param(True, marks=[pytest.mark.sandbox, pytest.mark.thorough])])
def test_a_candidate_beside_a_gpu_finds_triton_loaded_and_can_compile(tmp_path, monkeypatch, sandbox):
    pytest.importorskip("triton")
    monkeypatch.setattr(local, "NVIDIA_DRIVER", tmp_path)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    prelude = """
        assert sys.modules["triton.runtime.cache"].triton_key.cache_info().currsize == 1
        import triton, triton.language as tl
        from triton.backends.compiler import GPUTarget

        @triton.jit
        def clear(x):
            tl.store(x, 0)

        assert triton.compile(triton.compiler.ASTSource(clear, {"x": "*i32"}), GPUTarget("cuda", 90, 32)).asm["cubin"]
    """
    with opgauge.Judge(workers=1, sandbox=sandbox) as judge:
        source = kernel_source("relu_kernel_impl", "x", "return x.clamp_min(0)", prelude)
        submission = judge.submit(source, [CASE], timing=False, edge=False)
        assert submission.passed(), submission.feedback()


def test_a_new_worker_checks_several_jobs_before_it_lets_another_time(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "FIRST_TURN_S", 1e6)
    job = Job(case=CASE, kernel=source_kernel("x", "return x.clamp_min(0)", ""), settings=Settings(seed=0, timing=True))
    (channel, _), path = Pipe(), str(tmp_path / "device")
    with closing(DeviceLock(path)) as own, closing(DeviceLock(path)) as others:
        turns = DeviceTurns(channel, own, 2, is_host=False)
        new = worker._Worker(channel, runtime("cpu"), turns, 2, tmp_path, None)
        assert new.judge(JudgeJob(job, may_defer=True)) == TimingDeferred(is_timing_due=False)
        (timing := threading.Thread(target=others.acquire, args=[LockMode.EXCLUSIVE], daemon=True)).start()
        wait_until(own.has_exclusive_waiter)
        assert new.judge(JudgeJob(job, may_defer=True)) == TimingDeferred(is_timing_due=False)
        assert timing.is_alive()
        new._first_turn_ends = 1e-9
        assert new.judge(JudgeJob(job, may_defer=True)) == TimingDeferred(is_timing_due=True)
        timing.join()
        others.release()
        assert [new.time_next().outcome.status for _ in range(3)] == ["passed"] * 3
