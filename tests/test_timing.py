import gc
import itertools
import time

import pytest
import torch
from support import judge, judge_case, make_case

from opgauge import stats
from opgauge.judge.inputs.inputs import Inputs
from opgauge.judge.timing import measurement
from opgauge.ops import find_operator
from opgauge.records.argument_text import parse_arguments
from opgauge.records.kernel import Kernel
from opgauge.records.result import Outcome
from opgauge.records.timers import TimingMethod
from opgauge.runtimes import backend_flags, open_runtime
from opgauge.runtimes.cpu import WallClock
from opgauge.runtimes.runtime import Reading

RELU = ("aten.relu.default", "((T([1000], f32),), {})")


@pytest.fixture
def clock(monkeypatch):
    """Sets the time of each call of a relu, from its side and its turn. The budget never ends."""

    def use(seconds):
        turns = itertools.count()

        def time(self, prepare):
            work = prepare()
            outputs = work()
            side = {"kernel": "kernel", "relu.default": "baseline"}.get(getattr(work, "func", work).__name__)
            return Reading(seconds(side, next(turns)) if side else 1e-9, lambda: outputs)

        monkeypatch.setattr(WallClock, "time", time)
        monkeypatch.setattr(measurement, "BUDGET_S", 1e6)
        return lambda: judge(*RELU, "x", "return x.clamp_min(0)", timing=True).timing

    return use


def test_sampling_stops_once_the_answer_is_clear(clock):
    timing = clock(lambda side, _: 2 if side == "baseline" else 1)()
    assert (timing.verdict, timing.speedup_low, timing.speedup, timing.speedup_high) == ("faster", 2, 2, 2)
    assert len(timing.samples["kernel"]) == len(timing.samples["baseline"]) == 8


def test_an_unclear_answer_gets_more_rounds_until_the_budget_ends(clock, monkeypatch):
    noisy = clock(lambda _, turn: 1 + turn**2 % 11)
    assert (noisy().verdict, len(noisy().samples["kernel"])) == ("unclear", 64)
    monkeypatch.setattr(measurement, "BUDGET_S", 0)
    assert len(noisy().samples["kernel"]) == 8


@pytest.mark.parametrize(
    "pattern", [lambda turn: 1 + turn % 2, lambda turn: 1 + (turn % 4 == 3), lambda turn: 1 + turn / 1000]
)
def test_a_rhythm_or_a_drift_in_the_device_cancels(clock, pattern):
    timing = clock(lambda _, turn: pattern(turn))()
    assert (timing.verdict, len(timing.samples["kernel"])) == ("same", 8)


def test_an_in_place_kernel_is_timed_on_restored_inputs():
    body = "assert x.min() < 0\nreturn x.clamp_min_(0)"
    assert judge("aten.relu_.default", RELU[1], "x", body, timing=True).status == "passed"


def test_a_peer_is_timed_on_restored_inputs_too(monkeypatch):
    least, time_it = [], WallClock.time

    def watched(self, prepare):
        work = prepare()
        least.extend(float(each.min()) for each in getattr(work, "args", ()))
        return time_it(self, lambda: work)

    monkeypatch.setattr(WallClock, "time", watched)
    judge("aten.relu_.default", RELU[1], timing=True)
    assert len(least) >= 16
    assert max(least) < 0


def test_each_timed_call_gets_values_that_it_has_not_seen():
    body = "assert x[0].item() not in seen\nseen.append(x[0].item())\nreturn x.clamp_min(0)"
    assert judge(*RELU, "x", body, prelude="seen = []", timing=True).status == "passed"


@pytest.mark.parametrize(
    "tensor",
    ["[1], bf16", "[2], i64", "[8], f32", "[8], i64", "[9, 9], f32, stride=(0, 0)", "[4096], f16", "[4097], i32"],
)
def test_a_cache_keyed_on_content_never_hits(tensor, monkeypatch):
    monkeypatch.setattr(stats, "is_clear", lambda *_: False)
    monkeypatch.setattr(measurement, "BUDGET_S", 1e6)
    body = "key = str(x.tolist())\nassert key not in seen\nseen.add(key)\nreturn x.clamp_min(0)"
    outcome = judge(RELU[0], f"((T({tensor}),), {{}})", "x", body, prelude="seen = set()", timing=True)
    assert outcome.status == "passed", outcome.message
    assert len(outcome.timing.samples["kernel"]) == 64


@pytest.mark.parametrize("size", [8, 5000])
def test_renewed_values_stay_in_their_domains_and_can_be_made_again(size):
    def turns(op, args):
        inputs = Inputs(find_operator(op, parse_arguments(args), "cpu"), 0, torch.device("cpu"))
        assert all(map(torch.equal, inputs.renewed(5).copy().tensors, inputs.renewed(5).copy().tensors))
        return [inputs.renewed(turn).copy().tensors for turn in range(20)]

    assert all(x.min() > 0 for (x,) in turns("aten.log.default", f"((T([{size}], f32),), {{}})"))
    scattered = turns("aten.scatter.src", f"((T([{2 * size}], f32), 0, T([{size}], i64), T([{size}], f32)), {{}})")
    indices = {tuple(index.tolist()) for _, index, _ in scattered}
    assert len(indices) == 20
    assert all(len(set(each) & set(range(2 * size))) == size for each in indices)


@pytest.mark.parametrize(
    ("op", "args", "parameters", "body"),
    [
        (*RELU, "x", "return x.clamp_min(0)"),
        (*RELU, "x", "return x"),
        (
            "aten._softmax_backward_data.default",
            "((T([4, 9], f32), T([4, 9], f32), 1, f32), {})",
            "g, y, *_",
            "return [y * (g - (g * y).sum(1, True))]",
        ),
    ],
)
def test_no_tensor_waits_for_the_garbage_collector(op, args, parameters, body):
    """It is off while timing, and one call's tensors may be gigabytes."""
    judge(op, args, parameters, body, timing=True)
    # Earlier tests' tensors may become garbage at any later collection, so they are kept out of it.
    gc.freeze()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        judge(op, args, parameters, body, timing=True)
        gc.collect()
        kept = [each for each in gc.garbage if isinstance(each, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()
    assert kept == []


def test_only_a_pass_can_hold_a_time():
    timing = judge(*RELU, timing=True).timing
    with pytest.raises(ValueError, match="cannot hold a time"):
        Outcome(status="wrong", timing=timing)


def test_a_slow_first_call_is_compile_time_and_not_kernel_time(device):
    body = "if not done: done.append(time.sleep(0.5))\nreturn x.clamp_min(0)"
    timing = judge(*RELU, "x", body, prelude="done = []", timing=True, device=device).timing
    assert timing.compile_s > 0.4 > max(timing.samples["kernel"])


@pytest.mark.parametrize(
    ("setting", "reading"),
    [
        ("torch.set_num_threads(3)", "torch.get_num_threads() == 3"),
        ("torch.set_float32_matmul_precision('medium')", "torch.get_float32_matmul_precision() == 'medium'"),
        ("torch.backends.cuda.matmul.allow_tf32 = True", "torch.backends.cuda.matmul.allow_tf32"),
        ("torch.backends.cuda.matmul.fp32_precision = 'tf32'", "torch.backends.cuda.matmul.fp32_precision == 'tf32'"),
        ("torch.backends.cudnn.enabled = False", "not torch.backends.cudnn.enabled"),
    ],
)
def test_a_kernels_settings_hold_for_it_and_not_for_its_baseline(setting, reading, monkeypatch):
    stock, seen, time_it = backend_flags._read(), set(), WallClock.time

    def watched(self, prepare):
        work = prepare()
        if getattr(work, "func", None) is torch.ops.aten.relu.default:
            seen.add(backend_flags._read() == stock)
        return time_it(self, lambda: work)

    monkeypatch.setattr(WallClock, "time", watched)
    outcome = judge(*RELU, "x", f"assert {reading}\nreturn x.clamp_min(0)", prelude=setting, timing=True)
    assert outcome.status == "passed", outcome.message
    assert seen == {True}
    assert backend_flags._read() == stock


@pytest.mark.cpp
def test_torch_compile_is_a_peer(device):
    def compiled(op, args):
        return judge_case(make_case(op, args), Kernel(name="compile"), device=device, timing=True)

    assert compiled(*RELU).timing.compile_s > 0
    assert compiled("aten._local_scalar_dense.default", "((T([1], f32),), {})").status in ("passed", "declined")
    assert compiled("ai.onnx.Tile", "((T([2], f32), T([1], i64, values=[2])), {})").status == "skipped"


@pytest.mark.gpu
def test_the_stream_is_held_until_a_slow_host_has_queued_the_call():
    started = []

    def work():
        reached = torch.cuda.Event()
        reached.record()
        time.sleep(0.002)
        started.append(reached.query())

    stopwatch = open_runtime("cuda").stopwatch()
    reading = stopwatch.time(lambda: work)
    assert (started[-1], stopwatch.caveat) == (False, None)
    assert reading.host_s >= 0.002


@pytest.mark.gpu
def test_a_kernel_that_synchronises_is_timed_with_a_warning():
    outcome = judge(*RELU, "x", "x[0].item(); return x.clamp_min(0)", device="cuda", timing=True)
    assert outcome.status == "passed"
    assert "the kernel waits for the device" in outcome.warnings["timing"]


@pytest.mark.gpu
def test_an_operator_that_launches_nothing_has_no_device_speedup():
    view = ("aten._unsafe_view.default", "((T([2, 4], f32), [8]), {})")
    idle = judge(*view, device="cuda", timing=True).timing
    assert (idle.launches_nothing, idle.speedup, idle.verdict) == (True, None, None)
    assert idle.kernel_host_s > 0
    busy = judge(*view, "x, size", "x + 1; return x.as_strided(size, [1])", device="cuda", timing=True).timing
    assert (busy.launches_nothing, busy.speedup, busy.verdict) == (True, None, "slower")
    assert not judge(*RELU, device="cuda", timing=True).timing.launches_nothing


@pytest.mark.gpu
def test_the_environment_names_the_driver_and_the_cache():
    cold, warm = (open_runtime("cuda", TimingMethod(warm_cache=each)).environment() for each in (False, True))
    assert (cold.timer[-7:], warm.timer[-7:]) == ("cold L2", "warm L2")
    assert cold.details["driver"][0].isdigit()
    assert open_runtime("cuda", TimingMethod(warm_cache=True)).stopwatch().time(lambda: lambda: None).seconds > 0
