"""The CUDA timers, on a simulated device and on a real one, and what becomes of results whose timers differ."""

import itertools
import sys
from types import SimpleNamespace

import pytest
import torch
from msgspec import structs
from support import judge, relu_trace, write_kernel
from support import opgauge as command

import opgauge
from opgauge.records.errors import Unjudgeable
from opgauge.records.ranking import with_ranks
from opgauge.records.timers import TIMERS, TimingMethod
from opgauge.report.comparison import compare
from opgauge.report.summary import comparison_notes
from opgauge.runtimes import cuda, cupti
from opgauge.runtimes.cupti import Activity, span_s

EVENT_NS = 2400


class Device:
    """A GPU with one stream, and CUPTI's records of it. An event takes EVENT_NS, and the host is always ahead."""

    ActivityKind = SimpleNamespace(MEMCPY=1, MEMSET=2, CONCURRENT_KERNEL=10)

    def __init__(self):
        self.now, self.records, self.enabled, self.launches = 1, [], set(), itertools.count()

    def launch(self, name, ns, kind=10):
        record = SimpleNamespace(kind=kind, correlation_id=next(self.launches), start=self.now, end=self.now + ns)
        if kind == 10:
            record.name = name
        self.now += ns
        self.records += [record] if kind in self.enabled else []

    def event(self, enable_timing):
        def record(_):
            event.at = self.now = self.now + EVENT_NS

        event = SimpleNamespace(record=record, query=lambda: False, synchronize=lambda: None)
        event.elapsed_time = lambda end: (end.at - event.at) / 1e6
        return event

    def activity_register_callbacks(self, request, deliver):
        self.deliver = deliver

    def activity_enable(self, kind):
        self.enabled.add(kind)

    def activity_flush_all(self, flag):
        records, self.records = self.records, []
        self.deliver(records[::-1])


@pytest.fixture
def gpu(monkeypatch):
    """The device, whose `stopwatch` is that of a CUDA runtime on it."""
    device = Device()
    stand_ins = {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "get_device_properties": lambda _: SimpleNamespace(uuid="ab"),
        "current_stream": lambda _: None,
        "synchronize": lambda: None,
        "Event": device.event,
        "_sleep": lambda cycles: device.launch("_ZN2at4cuda11spin_kernelEl", cycles // 2),
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, function)
    filler = SimpleNamespace(nbytes=10**8, zero_=lambda: device.launch("fill", 30_000))
    monkeypatch.setattr(cuda.Cuda, "_cache_filler", filler)
    monkeypatch.setitem(sys.modules, "cupti.cupti", device)
    monkeypatch.setattr(cupti.atexit, "register", lambda _: None)
    device.stopwatch = lambda timer, **how: cuda.Cuda(TimingMethod(timer=timer, **how)).stopwatch()
    yield device
    cupti.recorder.cache_clear()
    cupti.cupti_module.cache_clear()


def ns(stopwatch, work):
    return round(stopwatch.time(lambda: work).seconds * 1e9)


@pytest.mark.parametrize("warm_cache", [False, True])
@pytest.mark.parametrize(("timer", "added"), [("events", EVENT_NS), ("net-events", 0), ("cupti", 0)])
def test_what_each_timer_gives(gpu, timer, added, warm_cache):
    stopwatch = gpu.stopwatch(timer, warm_cache=warm_cache)
    # A check's delay of a side stream comes before the first sample, and the judge's copies before each.
    torch.cuda._sleep(40_000)
    for _ in range(2):
        gpu.launch("copy", 5000, kind=1)
        assert ns(stopwatch, lambda: gpu.launch("relu", 1800)) == 1800 + added
    assert (
        ns(stopwatch, lambda: (gpu.launch("", 500, kind=2), torch.cuda._sleep(2000), gpu.launch("sum", 700)))
        == 2200 + added
    )
    assert ns(stopwatch, lambda: None) == max(added, 1)


def test_work_that_cupti_misses_still_counts(gpu):
    def hidden():
        gpu.now += 500_000

    assert 480_000 < ns(gpu.stopwatch("cupti"), hidden) <= 500_000


def test_cupti_never_falls_back_to_events(gpu, monkeypatch):
    stopwatch = gpu.stopwatch("cupti")
    gpu.enabled.clear()
    with pytest.raises(Unjudgeable, match="CUPTI did not record"):
        ns(stopwatch, lambda: gpu.launch("relu", 1800))
    cupti.cupti_module.cache_clear()
    monkeypatch.setitem(sys.modules, "cupti.cupti", None)
    with pytest.raises(opgauge.OpgaugeError, match="`cupti` extra"):
        gpu.stopwatch("cupti")


def test_a_span_covers_every_stream_and_the_gaps_between_kernels():
    spin, early, late = Activity(1, 100, 900, True), Activity(3, 500, 1200, False), Activity(2, 1500, 1600, False)
    assert span_s([late, spin, early], 1) == 1100e-9
    with pytest.raises(Unjudgeable):
        span_s([spin, late._replace(end=0)], 1)


def test_each_method_has_its_own_name_and_stored_runs_read_as_events():
    flags = (False, True)
    methods = [TimingMethod(timer=t, warm_cache=w, cuda_graph=g) for t in TIMERS for w in flags for g in flags]
    assert len(set(map(str, methods))) == len(methods)
    assert str(TimingMethod(timer="events")) == "CUDA events, held stream, cold L2"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timer": "sundial"}, "must be one of events"),
        ({"timer": "events", "device": "cpu"}, "--timer is for a CUDA device"),
        ({"cuda_graph": True, "device": "webgpu"}, "--cuda-graph is for a CUDA device"),
        ({"cuda_graph": True, "sandbox": True}, "does not work with --sandbox"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(opgauge.OpgaugeError, match=message):
        opgauge.run(opgauge.load_cases(relu_trace(tmp_path, 1)), kernels="aten", out=tmp_path / "run", **options)


def test_a_worker_that_finds_no_gpu_refuses_a_timer(tmp_path):
    arguments = ("run", relu_trace(tmp_path, 1), "--kernels", "aten", "--timer", "cupti", "--out", tmp_path / "run")
    done = command(*arguments, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, "--timer is for a CUDA device" in done.stderr) == (2, True)


def result(kernel_s, method, kernel="v1"):
    timing = judge("aten.relu.default", "((T([4], f32),), {})", timing=True).timing
    samples, speedup = {"kernel": [kernel_s] * 8, "baseline": [1.0] * 8}, 1 / kernel_s
    timing = structs.replace(timing, kernel_s=kernel_s, samples=samples, speedup=speedup, speedup_low=0, speedup_high=0)
    names = dict.fromkeys(["case_id", "op", "args", "hardware", "reproduce"], "x")
    return opgauge.Result(
        status="passed",
        timing=timing,
        kernel=kernel,
        seed=0,
        device="cuda",
        environment={"timer": str(method)},
        **names,
    )


@pytest.mark.parametrize(
    ("later", "by"),
    [({}, ["time"]), ({"warm_cache": True}, ["speedup"]), ({"timer": "cupti"}, []), ({"cuda_graph": True}, [])],
)
def test_compare_holds_only_like_beside_like(later, by):
    before, after = TimingMethod(timer="events"), TimingMethod(**{"timer": "events"} | later)
    comparison = compare([result(1.0, before)], [result(2.0, after)], None)
    assert [change.by for change in comparison.changes] == by
    assert any("different timers" in note for note in comparison_notes(comparison)) == (not by)


def test_kernels_are_ranked_only_against_those_with_their_timer():
    events, other = TimingMethod(timer="events"), TimingMethod(timer="cupti")
    ranked = with_ranks([result(1.0, events, "a"), result(2.0, events, "b"), result(0.5, other, "c")])
    assert [each.rank for each in ranked] == [1, 2, None]


@pytest.mark.gpu
@pytest.mark.parametrize("timer", TIMERS)
def test_each_timer_on_a_gpu(tmp_path, timer):
    if timer == "cupti":
        pytest.importorskip("cupti.cupti")
    # At any clock under 4 GHz, the spin takes over 50 us.
    aside = (
        "side.wait_stream(own := torch.cuda.current_stream())\nwith torch.cuda.stream(side): torch.cuda._sleep(200_000)"
    )
    write_kernel(tmp_path / "k", "return x.clamp_min(0)", name="plain")
    body = f"{aside}\nown.wait_stream(side)\nreturn x.clamp_min(0)"
    write_kernel(tmp_path / "k", body, name="slow", prelude="side = torch.cuda.Stream()")
    cases = opgauge.load_cases(relu_trace(tmp_path, 1))
    results = opgauge.run(cases, kernels=tmp_path / "k", device="cuda", edge=False, timer=timer, out=tmp_path / "run")
    assert [each.status for each in results] == ["passed"] * 2, [each.message for each in results]
    plain, slow = sorted(results, key=lambda each: each.kernel)
    assert (plain.timer, plain.timing.launches_nothing) == (f"{TIMERS[timer]}, held stream, cold L2", False)
    assert slow.timing.kernel_s > 50e-6 and slow.timing.verdict == "slower"
    assert f"--timer {timer}" in plain.reproduce
