"""The CUDA timers, on a simulated device and on a real one, and what becomes of results whose timers differ."""

import ctypes
import itertools
import struct
from types import SimpleNamespace

import pytest
import torch
from msgspec import structs
from support import judge, relu_trace, runtime, write_kernel
from support import opgauge as command

import opgauge
from opgauge.judge.timing.first_use import load_timing_kernels
from opgauge.records.errors import Unjudgeable
from opgauge.records.ranking import with_ranks
from opgauge.records.timers import TIMERS, TimingMethod
from opgauge.report.comparison import compare
from opgauge.report.summary import comparison_notes
from opgauge.runtimes import cuda, cuda_timers, cupti
from opgauge.runtimes.cpu import Cpu, WallClock
from opgauge.runtimes.cuda_timers import spans_s
from opgauge.runtimes.cupti import Activity

EVENT_NS = 2400
# These are as in CUPTI's header.
COPY, FILL, KERNEL, RECORD_BYTES = 1, 2, 10, 216


class Device:
    """A GPU with one stream, and CUPTI's library for it. An event takes EVENT_NS, and the host is always ahead."""

    def __init__(self):
        self.now, self.records, self.enabled, self.launches, self.flushes = 1, [], set(), itertools.count(), 0

    def launch(self, ns, kind=KERNEL, value=7):
        record = bytearray(RECORD_BYTES)
        struct.pack_into("II8xQQ", record, 0, kind, value, self.now, self.now + ns)
        struct.pack_into("I", record, 92 if kind == KERNEL else 44, next(self.launches))
        self.now += ns
        self.records += [record] if kind in self.enabled else []

    def event(self, enable_timing):
        def record(_):
            event.at = self.now = self.now + EVENT_NS

        event = SimpleNamespace(record=record, query=lambda: False, synchronize=lambda: None)
        event.elapsed_time = lambda end: (end.at - event.at) / 1e6
        return event

    def cuptiActivityRegisterCallbacks(self, lend, receive):
        self.lend, self.receive = lend, receive

    def cuptiActivityEnable(self, kind):
        self.enabled.add(kind)

    def cuptiActivityDisable(self, kind):
        self.enabled.discard(kind)

    def cuptiGetResultString(self, status, text):
        text._obj.value = b"CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED"

    def cuptiActivityFlushAll(self, flag):
        """It delivers them out of order, and a few at a time."""
        self.flushes += 1
        while self.records:
            data, self.records = b"".join(self.records[-5:]), self.records[:-5]
            self.lend(address := ctypes.c_void_p(), size := ctypes.c_size_t(), ctypes.c_size_t())
            ctypes.memmove(address, data, len(data))
            self.receive(None, 0, address, size, len(data))

    def cuptiActivityGetNextRecord(self, buffer, used, record):
        start = ctypes.addressof(buffer)
        record._obj.value = start if record._obj.value is None else record._obj.value + RECORD_BYTES
        return record._obj.value >= start + used.value


@pytest.fixture
def gpu(monkeypatch):
    """The device, whose `runtime` is a CUDA runtime on it."""
    device = Device()
    stand_ins = {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "get_device_properties": lambda _: SimpleNamespace(uuid="ab"),
        "current_stream": lambda _: None,
        "synchronize": lambda: None,
        "Event": device.event,
        "_sleep": lambda cycles: device.launch(cycles // 2),
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(cuda.Cuda, "_cache_filler", SimpleNamespace(nbytes=10**8, zero_=lambda: device.launch(30_000)))
    monkeypatch.setattr(cuda_timers.CuptiTimer, "_marked", torch.empty(1))
    monkeypatch.setattr(cuda_timers, "write_word", lambda _, value, __: device.launch(900, FILL, value))
    monkeypatch.setattr(cupti, "load_library", lambda: device)
    monkeypatch.setattr(cupti.atexit, "register", lambda _: None)
    monkeypatch.setattr(cuda_timers, "recorder", cupti.Recorder)
    device.runtime = lambda timer, **how: cuda.Cuda(TimingMethod(timer=timer, **how))
    return device


def ns(stopwatch, work):
    return round(stopwatch.time(lambda: work).seconds * 1e9)


@pytest.mark.parametrize("warm_cache", [False, True])
@pytest.mark.parametrize(("timer", "added"), [("events", EVENT_NS), ("cupti", 0), (None, 0)])
def test_what_each_timer_gives(gpu, timer, added, warm_cache):
    stopwatch = gpu.runtime(timer, warm_cache=warm_cache).stopwatch()
    # A check's delay of a side stream comes before the first sample, and the judge's copies before each.
    torch.cuda._sleep(40_000)
    for _ in range(2):
        gpu.launch(5000, COPY)
        assert ns(stopwatch, lambda: gpu.launch(1800)) == 1800 + added
    assert ns(stopwatch, lambda: (gpu.launch(500, FILL), torch.cuda._sleep(2000), gpu.launch(700))) == 2200 + added
    assert ns(stopwatch, lambda: None) == max(added, 1)


def test_the_times_of_many_samples_are_fetched_at_once(gpu):
    runtime, readings = gpu.runtime("cupti"), []
    stopwatches, flushes = [runtime.stopwatch(), runtime.stopwatch()], gpu.flushes
    for turn in range(1, 20):
        readings.append(stopwatches[turn % 2].time(lambda turn=turn: lambda: gpu.launch(50_000 // turn)))
        gpu.launch(5000, COPY)
    assert [round(each.seconds * 1e9) for each in readings] == [50_000 // turn for turn in range(1, 20)]
    assert gpu.flushes == flushes + 1
    runtime.rest_timer()
    assert not gpu.enabled


def test_work_that_cupti_misses_still_counts(gpu):
    def hidden():
        gpu.now += 500_000

    assert 480_000 < ns(gpu.runtime("cupti").stopwatch(), hidden) <= 500_000


def test_a_call_that_cupti_did_not_record_gets_no_time(gpu):
    with pytest.raises(Unjudgeable, match="CUPTI did not record"):
        ns(gpu.runtime(None).stopwatch(), gpu.enabled.clear)


def test_only_the_default_gives_way_to_events_and_it_says_so(gpu):
    assert (gpu.runtime(None).method.timer, gpu.runtime(None).timer_warning) == ("cupti", None)
    gpu.cuptiActivityEnable = lambda _: 39
    with pytest.raises(opgauge.OpgaugeError, match=r"--timer cupti cannot start: .*MULTIPLE_SUBSCRIBERS"):
        gpu.runtime("cupti")
    runtime = gpu.runtime(None)
    assert str(runtime.method).startswith("CUDA events") and "MULTIPLE_SUBSCRIBERS" in runtime.timer_warning


def test_loading_a_measurements_kernels_takes_one_sample(monkeypatch):
    samples, sample = [], WallClock.time
    monkeypatch.setattr(WallClock, "time", lambda *arguments: samples.append(sample(*arguments)))
    on = Cpu()
    on.launches = on.has_slow_waits = True
    for _ in range(2):
        load_timing_kernels(on)
    assert len(samples) == 1


def test_a_timers_warning_reaches_each_timed_result(monkeypatch):
    monkeypatch.setattr(runtime("cpu"), "timer_warning", "it is a sundial")
    assert judge("aten.relu.default", "((T([4], f32),), {})", timing=True).warnings == {"timer": "it is a sundial"}


def test_a_span_covers_every_stream_and_the_gaps_between_kernels():
    marks = [Activity(1, 100, 200, 80), Activity(4, 1700, 1800, 81)]
    early, late = Activity(3, 500, 1200), Activity(2, 1500, 1600)
    assert spans_s([late, *marks, early, Activity(5, 1900, 2000)], [80, 82]) == {80: 1100e-9}
    assert spans_s([*marks, late._replace(end=0)], [80]) == {}


def test_each_method_has_its_own_name_and_stored_runs_read_as_events():
    flags = (False, True)
    methods = [TimingMethod(timer=t, warm_cache=w, cuda_graph=g) for t in TIMERS for w in flags for g in flags]
    assert len(set(map(str, methods))) == len(methods)
    assert str(TimingMethod(timer="events")) == "CUDA events, held stream, cold L2"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timer": "sundial"}, "must be one of cupti"),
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
