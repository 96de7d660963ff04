"""Several devices on one machine. The workers are real; on a CPU, their GPUs are only named."""

from collections import defaultdict
from contextlib import ExitStack, closing

import pytest
from support import make_case, relu_trace, write_kernel

import opgauge
from opgauge.kernels.snapshot import read_kernel
from opgauge.records.job import Job, Settings
from opgauge.workers.local import LocalWorkers
from opgauge.workers.options import WorkerOptions
from opgauge.workers.pool import Pool


@pytest.mark.parametrize(
    ("device", "gpus"), [("cpu", ["4", "7"]), pytest.param("cuda", ["0", "0"], marks=pytest.mark.gpu)]
)
def test_every_device_is_used_and_has_one_timed_call_at_a_time(tmp_path, device, gpus):
    """Two sets of workers on one real GPU are like two runs, and must take turns too."""
    body = f"""
        is_timed, start = not torch._C._len_torch_dispatch_stack(), time.monotonic()
        time.sleep(0.02)
        with open({str(tmp_path / "calls")!r}, "a") as log:
            print(os.environ["CUDA_VISIBLE_DEVICES"], start, time.monotonic(), int(is_timed), file=log)
        return x.clamp_min(0)
    """
    kernel, worker_options = (
        read_kernel(write_kernel(tmp_path, body)),
        WorkerOptions(device=device, workers=2, timeout=60, warm_cache=False),
    )
    cases = [make_case("aten.relu.default", f"((T([{size}], f32),), {{}})") for size in range(1, 9)]
    with ExitStack() as stack:
        pool = Pool([stack.enter_context(closing(LocalWorkers(worker_options, gpu=name))) for name in gpus])
        pool.open()
        pool.add([Job(case=case, kernel=kernel, settings=Settings(seed=0, timing=True)) for case in cases])
        assert [judged.outcome.status for judged, _ in pool.outcomes()] == ["passed"] * 8
    calls = defaultdict(list)
    for gpu, *figures in map(str.split, (tmp_path / "calls").read_text().splitlines()):
        calls[gpu].append(tuple(map(float, figures)))
    assert set(calls) == set(gpus)
    for own in calls.values():
        assert any(is_timed for _, _, is_timed in own)
        assert not [(a, b) for a in own for b in own if a is not b and a[2] and a[0] < b[1] and b[0] < a[1]]


def test_results_do_not_depend_on_the_number_of_workers(tmp_path):
    write_kernel(tmp_path / "k", "return x.clamp_min(0) + (x.numel() % 3 == 0) * x.sum()")
    write_kernel(tmp_path / "k", "return x.clamp_min(0)", name="right")
    cases, options = opgauge.load_cases(relu_trace(tmp_path, 9)), {"device": "cpu", "timing": False}
    one, three = (
        opgauge.run(cases, kernels=tmp_path / "k", workers=workers, out=tmp_path / "run", rerun=True, **options)
        for workers in (1, 3)
    )
    assert one == three and {result.status for result in one} == {"passed", "wrong"}
