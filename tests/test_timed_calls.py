"""Every timed call of a user's kernel is checked, and the oracle is asked about few of them."""

import itertools
import re
from dataclasses import replace

import pytest
import torch
from support import judge, runtime

from opgauge import stats
from opgauge.judge.checks.correctness import CorrectnessCheck
from opgauge.judge.timing import batched_calls, measurement
from opgauge.judge.timing.screen import Screen
from opgauge.ops import find_operator
from opgauge.runtimes.cpu import WallClock

RELU = ("aten.relu.default", "((T([40, 50], f32),), {})", "x")
RELU_ = ("aten.relu_.default", *RELU[1:])
SOFTMAX = ("aten._softmax.default", "((T([4, 512], f32), -1, False), {})", "x, dim, _")
DROPOUT = ("aten.native_dropout.default", "((T([200, 200], f32), 0.5, True), {})", "x, p, train")
WIDE_SOFTMAX = "e = (x.double() - x.amax(dim, True)).exp(); y = (e / e.sum(dim, True)).to(x.dtype)"
MASKED = "mask = torch.rand_like(x) >= p; y = x * mask / (1 - p)"
# The calls of the two checks come first, and the next one warms up.
COUNTER = "import itertools; calls = itertools.count(-1)"


def timed(subject, body, **options):
    """In the body, `n` is the number of the timed call, from 1."""
    return judge(*subject, f"n = next(calls)\n{body}", prelude=COUNTER, timing=True, **options)


@pytest.fixture(autouse=True, params=[False, True], ids=["as on a CPU", "as on a GPU"])
def waits(request, monkeypatch):
    monkeypatch.setattr(runtime("cpu"), "has_slow_waits", request.param)
    monkeypatch.setattr("opgauge.judge.accuracy.compare.WAITED_FOR", ("cuda", "cpu" if request.param else "cuda"))


@pytest.fixture
def examined(monkeypatch):
    """Lists the calls that went to the oracle."""
    calls, compare = [], CorrectnessCheck.compare_timed_call

    def counting(*arguments):
        calls.append(None)
        compare(*arguments)

    monkeypatch.setattr(CorrectnessCheck, "compare_timed_call", counting)
    return calls


@pytest.mark.parametrize("call", range(1, 10))
@pytest.mark.parametrize(
    ("subject", "body", "check"),
    [
        (SOFTMAX, WIDE_SOFTMAX + "\nif lost: y[3, 7] *= 1.001\nreturn y", "values"),
        (RELU_, "x.clamp_min_(0)\nif lost: x[3, 7] += 0.01\nreturn x", "mutation"),
        (RELU, "y = x.clamp_min(0)\nif lost: x[3, 7] += 0.01\nreturn y", "mutation"),
        (RELU, "y = torch.empty_like(x)\nreturn y if lost else torch.clamp_min(x, 0, out=y)", "values"),
    ],
    ids=["output", "in place", "input", "unwritten"],
)
def test_a_fault_in_any_one_timed_call_is_found(subject, body, check, call, device):
    outcome = timed(subject, f"lost = n == {call}\n{body}", device=device)
    assert (outcome.status, outcome.check) == ("wrong", check), outcome.message
    assert re.search(rf"wrong in 1 of \d+ timed calls; in call {call} of those", outcome.message)
    assert outcome.worst.index == (3, 7) or "empty_like" in body


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("y = None", "outputs"),
        ("y = y.double()", "dtype"),
        ("y = y.flatten()", "shape"),
        ("x.t_()", "mutation"),
        ("ctypes.memset(x.data_ptr() + x.nbytes, 0, 4)", "out_of_bounds"),
    ],
)
def test_a_timed_call_is_held_to_more_than_its_values(fault, check):
    assert timed(RELU, f"y = x.clamp_min(0)\nif n == 4: {fault}\nreturn y").check == check


def test_what_a_call_does_to_its_lists_and_tensors_does_not_reach_the_next():
    subject = ("aten.cat.default", "(([T([30], f32), T([5000], f32)],), {})", "parts")
    body = "assert not hasattr(last := parts.pop(), 'seen')\nlast.seen, y = True, last.new_empty(5030)\n"
    outcome = timed(subject, body + "y[:30], y[30:] = parts.pop(), last\nreturn y")
    assert outcome.status == "passed", outcome.message


def test_a_small_error_in_every_element_is_found():
    subject = ("aten.tanh.default", "((T([9999], bf16),), {})", "x")
    body = "return ((2 * (2 * x.float()).sigmoid() - 1) * (1.02 if n == 4 else 1)).to(x.dtype)"
    assert "the RMS error is" in timed(subject, body).message


def test_only_a_kernel_that_stays_wrong_is_said_to_be_caching():
    now_and_then, from_then_on = (
        timed(RELU, f"return x.clone() if n > 0 and {when} else x.clamp_min(0)") for when in ("n % 3 == 0", "n > 2")
    )
    assert (now_and_then.check, from_then_on.check) == ("values", "caching")
    assert "wrong in 3 of 9 timed calls" in now_and_then.message
    assert "wrong in 7 of 9 timed calls" in from_then_on.message


@pytest.mark.parametrize("call", [1, 2, 3, 4, 17, 18])
def test_a_call_whose_time_is_thrown_away_is_checked_too(call, monkeypatch):
    turns = itertools.count()
    monkeypatch.setattr(WallClock, "attempt", lambda self, work: self.time(work)._replace(counts=next(turns) % 2 == 1))
    body = f"return x.clamp_min(0) + (n == {call})"
    assert re.search(rf"wrong in 1 of \d+ timed calls; in call {call} ", timed(RELU, body).message)


def test_an_operator_with_no_timed_baseline_is_checked_in_every_call(monkeypatch):
    monkeypatch.setattr("opgauge.ops.onnx.standard.onnxruntime_function", lambda _: None)
    subject = ("ai.onnx.Softsign", "((T([50], f32),), {})", "x")
    honest, flaky = (timed(subject, f"return x / (1 + x.abs()) + (n == {call})") for call in (-9, 5))
    assert (honest.status, honest.timing.baseline_s) == ("passed", None)
    assert re.search(r"wrong in 1 of \d+ timed calls; in call 5 ", flaky.message)


def test_a_random_operators_timed_calls_are_searched_for_nan(device):
    assert timed(DROPOUT, f"{MASKED}\nreturn y, mask", device=device).status == "passed"
    # The garbage collector is off while calls are timed.
    body = f"{MASKED}\nif not gc.isenabled(): y[3, 7] = torch.nan\nreturn y, mask"
    assert "holds NaN" in judge(*DROPOUT, body, prelude="import gc", timing=True, device=device).message


@pytest.mark.parametrize(
    ("subject", "body"),
    [
        (SOFTMAX, WIDE_SOFTMAX + "\nreturn y"),
        ((SOFTMAX[0], "((T([64, 512], f16), -1, False), {})", SOFTMAX[2]), WIDE_SOFTMAX + "\nreturn y"),
        (RELU_, "return x.clamp_min_(0)"),
        (RELU, "with torch.inference_mode(): return x.clamp_min(0)"),
        (
            ("aten.mm.default", "((T([30, 999], f32), T([999, 20], f32)), {})", "a, b"),
            "return (a[..., None] * b).sum(1)",
        ),
        (
            ("aten.topk.default", "((T([40, 50], i64), 5), {})", "x, k"),
            "values, at = x.flip(1).sort(dim=1, descending=True, stable=True)\n"
            "return values[:, :k].contiguous(), 49 - at[:, :k]",
        ),
    ],
    ids=["f32", "f16", "in place", "inference mode", "another order", "other ties"],
)
def test_an_honest_kernels_timed_calls_need_no_oracle(subject, body, examined, device):
    outcome = timed(subject, body, device=device)
    assert (outcome.status, examined) == ("passed", []), outcome.message


def test_on_a_gpu_an_honest_kernels_calls_are_screened_together(monkeypatch, device):
    monkeypatch.setattr(runtime(device), "has_slow_waits", True)
    monkeypatch.delattr(Screen, "passes")
    screened, passes = [], Screen.passes_rows
    monkeypatch.setattr(Screen, "passes_rows", lambda *arguments: screened.append(None) or passes(*arguments))
    subject = ("aten.mul.Tensor", "((T([40, 50], f32), 2), {})", "x, _")
    assert (timed(subject, "return x + x", device=device).status, screened) == ("passed", [])
    assert timed(subject, "return torch.add(x, x, alpha=1 + 2**-22 * (n == 4))", device=device).status == "passed"
    assert screened


@pytest.mark.parametrize("rack_bytes", [1, 2**15, 2**28])
@pytest.mark.parametrize(("wrong", "unusual"), [(2, 6), (5, 6), (7, 6), (9, 1), (-9, 3)])
def test_a_call_with_other_strides_loses_no_fault_before_or_after_it(wrong, unusual, rack_bytes, monkeypatch, device):
    monkeypatch.setattr(batched_calls, "RACK_BYTES", rack_bytes)
    body = f"y = x.clamp_min(0) + (n == {wrong})\nreturn y.T.contiguous().T if n == {unusual} else y"
    outcome = timed(RELU, body, device=device)
    assert re.search(rf"wrong in 1 of \d+ timed calls; in call {wrong} " if wrong > 0 else "^$", outcome.message or "")


@pytest.mark.parametrize(
    ("subject", "body"),
    [
        (("aten.gt.Scalar", "((T([5000], f16), 0), {})", "x, _"), "y = x.clamp_min(0).bool()"),
        (("aten.sum.default", "((T([5000], f32),), {})", "x"), "y = x.double().cumsum(0)[-1].float()"),
        (("aten.neg.default", "((T([8, 9, 9, 9], bf16, stride=(729, 1, 81, 9)),), {})", "x"), "y = x * -1"),
        (("aten.neg.default", "((T([70, 80], i64, stride=(160, 1)),), {})", "x"), "y = x * -1"),
    ],
    ids=["booleans", "no dimensions", "channels last", "gaps"],
)
def test_an_output_that_is_left_unwritten_once_is_found(subject, body, examined, device):
    body += "\nreturn torch.empty_like(y) if n == {} else torch.empty_like(y).copy_(y)"
    assert (timed(subject, body.format(-9), device=device).status, examined) == ("passed", [])
    assert "wrong in 1 of" in timed(subject, body.format(5), device=device).message


def test_a_baseline_that_misses_the_bound_costs_one_oracle_and_hides_no_fault(examined, monkeypatch):
    def coarse(name, arguments, device):
        operator = find_operator(name, arguments, device)
        return replace(operator, baseline=lambda x: x.tanh().half().float())

    monkeypatch.setattr("opgauge.judge.reference.setup.find_operator", coarse)
    subject = ("aten.tanh.default", "((T([9999], f32),), {})", "x")
    body = "y = (2 * (2 * x.double()).sigmoid() - 1).float()\ny[7] += 0.05 * (n == {})\nreturn y"
    assert (timed(subject, body.format(-9)).status, len(examined)) == ("passed", 1)
    assert timed(subject, body.format(6)).check == "values"


def test_timed_calls_are_held_to_the_tolerance_that_was_asked_for(examined):
    subject = ("aten.tanh.default", "((T([9999], f32),), {})", "x")
    body = "return ((2 * (2 * x.double()).sigmoid() - 1) * (1.01 if n == {} else 1.00001)).float()"
    assert (timed(subject, body.format(-9), tolerance=1000).status, len(examined)) == ("passed", 1)
    assert "wrong in 1 of" in timed(subject, body.format(6), tolerance=1000).message


def test_an_impossible_draw_in_a_timed_call_is_found():
    subject = ("aten.bernoulli.default", "((T([200, 200], f32),), {})", "p")
    body = "y = (torch.rand_like(p) < p).float()\nif not gc.isenabled(): y[p == 0] = 1\nreturn y"
    assert "timed calls" in judge(*subject, body, prelude="import gc", timing=True).message


def test_a_peers_timed_calls_are_not_checked(monkeypatch):
    monkeypatch.delattr("opgauge.judge.timing.screen.Screen.passes")
    assert judge(*RELU[:2], timing=True).status == "passed"


def test_both_sides_get_the_same_values_and_addresses_and_go_first_as_often(monkeypatch):
    calls, time_it = [], WallClock.time

    def watched(self, prepare):
        work = prepare()
        calls.extend((work.func.__name__, x.data_ptr(), float(x.sum())) for x in getattr(work, "args", ()))
        return time_it(self, lambda: work)

    monkeypatch.setattr(WallClock, "time", watched)
    timed(RELU, "return x.clamp_min(0)")
    names, addresses, sums = zip(*calls[2:], strict=True)
    assert len(set(addresses)) == 1
    assert sums[::2] == sums[1::2]
    assert names[::2].count("kernel") == names[1::2].count("kernel") == len(set(sums)) / 2


@pytest.mark.gpu
def test_memory_does_not_grow_with_the_samples_and_both_sides_write_to_the_same_addresses(monkeypatch):
    used, addresses, end = [], {"kernel": [], "baseline": []}, batched_calls.BatchedCalls.end

    def watched(self, side, outputs):
        used.append(torch.cuda.memory_allocated())
        addresses[side].append(outputs().data_ptr())
        end(self, side, outputs)

    monkeypatch.setattr(batched_calls.BatchedCalls, "end", watched)
    monkeypatch.setattr(stats, "is_clear", lambda *_: False)
    monkeypatch.setattr(measurement, "BUDGET_S", 1e6)
    subject = (RELU[0], "((T([1024, 1024], f32),), {})", "x")
    assert timed(subject, "return x.clamp_min(0)", device="cuda").status == "passed"
    assert max(used[-40:]) <= max(used[:20])
    assert set(addresses["kernel"][-40:]) == set(addresses["baseline"][-40:])


@pytest.mark.gpu
@pytest.mark.parametrize("call", [1, 2, 5])
def test_the_calls_that_outlast_a_hold_are_checked(call):
    outcome = timed(RELU, f"x[0, 0].item()\nreturn x.clamp_min(0) + (n == {call})", device="cuda")
    assert re.search(rf"wrong in 1 of \d+ timed calls; in call {call} ", outcome.message)
