import itertools
import math
import time

import pytest
import torch
from support import judge

from opgauge import stats
from opgauge.model.result import Outcome
from opgauge.runtimes import open_runtime
from opgauge.runtimes.cpu import WallClock

RELU = ("aten.relu.default", "((T([1000], f32),), {})")


@pytest.fixture
def clock(monkeypatch):
    """Gives the n-th sample taken the time n."""
    ticks = itertools.count(1)
    monkeypatch.setattr(WallClock, "time", lambda self, prepare: (next(ticks), prepare()))


def test_sides_take_turns_after_a_warm_up(clock):
    samples = judge(*RELU, timing=True).timing.samples
    assert [samples[side][:3] for side in ("baseline", "kernel", "floor")] == [
        [4, 8, 10],
        [5, 7, 11],
        [6, 9, 12],
    ]


@pytest.mark.parametrize(
    ("op", "args", "nbytes"),
    [
        (*RELU, 8000),
        ("aten.add.Tensor", "((T([10, 10], f32), T([10, 10], f32, stride=(0, 1))), {})", 400 + 40 + 400),
        ("aten.relu_.default", "((T([10], f16, stride=(5,)),), {})", 40),
        ("aten.new_zeros.default", "((T([500], f32), [10]), {})", 40),
        ("aten.new_empty.default", "((T([500], f32), [10]), {})", 0),
        ("aten.embedding.default", "((T([9000, 4], f32), T([1], i64)), {})", 16 + 8 + 16),
        ("aten.unbind.int", "((T([2, 4], f32),), {})", 0),
    ],
)
def test_bytes_are_what_has_to_move(op, args, nbytes):
    assert judge(op, args, timing=True).timing.nbytes == nbytes


def test_an_in_place_kernel_is_timed_on_restored_inputs():
    body = "assert x.min() < 0\nreturn x.clamp_min_(0)"
    assert judge("aten.relu_.default", RELU[1], "x", body, timing=True).status == "passed"


def test_each_timed_call_gets_values_that_it_has_not_seen():
    body = "assert x[0].item() not in seen or len(seen) > 8\nseen.append(x[0].item())\nreturn x.clamp_min(0)"
    assert judge(*RELU, "x", body, prelude="seen = []", timing=True).status == "passed"


def test_only_a_pass_can_hold_a_time():
    timing = judge(*RELU, timing=True).timing
    with pytest.raises(ValueError, match="cannot hold a time"):
        Outcome(status="wrong", timing=timing)


def test_figures_come_from_medians():
    timing = stats.summarise({"kernel": [2, 2, 90], "baseline": [6, 1, 6], "floor": [1, 1, 1]}, 4 * 10**9)
    assert (timing.speedup, timing.over_floor, timing.gb_per_s) == (3, 2, 2)


@pytest.mark.parametrize(
    ("kernel", "verdict"),
    [([0.9] * 8, "faster"), ([1.1] * 8, "slower"), ([0.99, 1.01] * 4, "same"), ([0.8, 1.2] * 4, "unclear")],
)
def test_verdicts(kernel, verdict):
    assert stats.verdict([1.0] * 8, kernel) == verdict


def test_the_median_interval_matches_the_sign_tests_table():
    assert stats.median_interval(range(1, 6)) == (-math.inf, math.inf)
    assert [stats.median_interval(range(1, n + 1)) for n in (6, 9, 24)] == [(1, 6), (2, 8), (7, 18)]


@pytest.mark.gpu
def test_the_stream_is_held_until_a_slow_host_has_queued_the_call():
    started = []

    def work():
        reached = torch.cuda.Event()
        reached.record()
        time.sleep(0.002)
        started.append(reached.query())

    stopwatch = open_runtime("cuda").stopwatch()
    stopwatch.time(lambda: work)
    assert (started[-1], stopwatch.caveat) == (False, None)


@pytest.mark.gpu
def test_a_kernel_that_synchronises_is_timed_with_a_warning():
    outcome = judge(*RELU, "x", "x[0].item(); return x.clamp_min(0)", device="cuda", timing=True)
    assert outcome.status == "passed"
    assert "the kernel waits for the device" in outcome.warnings["timing"]
