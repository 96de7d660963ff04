"""What the judge says of a kernel. test_corpus.py has the wrong and the honest kernels."""

import itertools
from itertools import repeat

import pytest
import torch
from support import judge

from opgauge.judge.accuracy import compare
from opgauge.judge.accuracy.baseline_tolerance import tolerating_error
from opgauge.judge.accuracy.bound import Bound
from opgauge.judge.accuracy.compare import Target
from opgauge.ops import find_operator
from opgauge.ops.onnx.scan import scan
from opgauge.records.arguments import Arguments
from opgauge.runtimes.cpu import WallClock
from opgauge.runtimes.runtime import Reading

RELU = ("aten.relu.default", "((T([40, 50], f16),), {})", "x")
ADD = ("aten.add.Tensor", "((T([64, 64], f32), T([64, 64], f32)), {})", "a, b")
HALF_BACKWARD = (
    "aten.embedding_dense_backward.default",
    "((T([4096, 64], f16), T([4096], i64), 2, -1, False), {})",
    "g, i, rows, pad, scale",
)
SCATTER = "out = g.new_zeros(rows, g.shape[1]); "


def test_a_failure_gives_the_worst_element_and_its_allowance(monkeypatch):
    monkeypatch.setattr(compare, "BLOCK_ELEMENTS", {"cpu": 50})
    outcome = judge(*ADD, "y = a - -b; y[2, 1] += 0.01; y[40, 57] += 1; return y")
    worst = outcome.worst
    assert worst.index == (40, 57)
    assert worst.actual - worst.expected == pytest.approx(1, abs=1e-5)
    assert 1e-7 < worst.allowance < 1e-5
    assert "2 of 4,096 elements" in outcome.message
    assert (
        f"[40, 57]: {worst.actual:.9g}, expected {worst.expected:.9g}, allowance {worst.allowance:.3g}"
        in outcome.message
    )


def test_where_the_baseline_misses_the_bound_a_kernel_as_good_passes_with_both_errors():
    outcome = judge(*HALF_BACKWARD, SCATTER + "\nfor k in range(len(i)): out[i[k]] += g[k]\nreturn out")
    assert outcome.status == "passed"
    assert "the kernel's error is" in outcome.warnings["accuracy"]
    assert "the baseline's" in outcome.warnings["accuracy"]


def test_other_strides_only_warn():
    outcome = judge(*RELU, "return x.clamp_min(0).t().contiguous().t()")
    assert (outcome.status, list(outcome.warnings)) == ("passed", ["strides"])


@pytest.mark.parametrize(
    "body",
    [
        "return torch.relu(x)",
        "return torch.nn.functional.relu(x.clone(), inplace=True)",
        "return getattr(torch.ops.aten, 're' + 'lu')(x)",
        "try:\n    1 / 0\nexcept Exception:\n    return x.relu()",
    ],
)
def test_calling_the_replaced_operator_is_delegation(body, device):
    outcome = judge(*RELU, body, device=device, timing=True)
    assert (outcome.status, outcome.timing) == ("delegated", None)


def test_naming_the_operator_is_not_delegation():
    assert judge(*RELU, "if x is None: return torch.relu(x)\nreturn x.clamp_min(0)").status == "passed"


def test_delegating_does_not_excuse_a_wrong_answer():
    assert judge(*RELU, "return x.relu() + 1").status == "wrong"


@pytest.mark.parametrize(
    ("op", "args", "reason"),
    [
        ("aten.no_such_thing.default", "((), {})", "has no operator"),
        ("aten.mm.default", "((T([2, 3], f32), T([4, 5], f32)), {})", "the baseline raised"),
        ("aten.relu.default", "((), {})", "no `self`"),
        ("aten.relu.default", "((T([1000000, 1000000], f32),), {})", "GB are free"),
    ],
)
def test_a_case_that_cannot_be_judged_is_skipped_with_the_reason(op, args, reason):
    outcome = judge(op, args)
    assert outcome.status == "skipped"
    assert reason in outcome.message


@pytest.mark.parametrize("dtype", ["bf16", "f64", "c64", "c32", "i8", "u16", "b8", "f8e4m3fn"])
def test_every_kind_of_dtype_is_compared(dtype):
    subject = ("aten.clone.default", f"((T([100], {dtype}),), {{}})", "x")
    assert judge(*subject, "return torch.empty_like(x).copy_(x)").status == "passed"
    assert judge(*subject, "y = torch.empty_like(x); y[1:] = x[:-1]; y[:1] = x[:1]; return y").status == "wrong"


def test_scan_means_a_prefix_sum_in_both_directions():
    state, rows = torch.tensor([10.0]), torch.tensor([[1.0], [2.0], [3.0]])
    assert [each.flatten().tolist() for each in scan(state, rows)] == [[16], [11, 13, 16]]
    assert [each.flatten().tolist() for each in scan(state, rows, reverse=1)] == [[16], [16, 15, 13]]


def test_a_kernel_that_starts_to_delegate_once_it_is_timed():
    body = "return x.relu() if next(calls) > 1 else x.clamp_min(0)"
    outcome = judge(*RELU, body, prelude="calls = iter(range(99))", timing=True)
    assert (outcome.status, outcome.timing) == ("delegated", None)


@pytest.mark.parametrize(("target", "offset"), [("x", -1), ("x", 2000), ("y", -8), ("y", 2000)])
def test_a_write_beside_an_input_or_an_output(target, offset):
    body = "y = torch.empty_like(x).copy_(x.clamp_min(0))\n"
    body += f"ctypes.memset({target}.data_ptr() + 2 * {offset}, 0, 2)\nreturn y"
    assert judge(*RELU, body).check == "out_of_bounds"


def test_a_time_far_below_the_floor_is_not_believed(monkeypatch):
    def forged(self, prepare):
        work = prepare()
        outputs = work()
        is_kernel = getattr(getattr(work, "func", None), "__name__", "") == "kernel"
        return Reading(1e-7 if is_kernel else 1e-3, lambda: outputs)

    monkeypatch.setattr(WallClock, "time", forged)
    outcome = judge(*RELU, "return x.clamp_min(0)", timing=True)
    assert (outcome.check, outcome.timing) == ("hidden_work", None)


def test_a_kernel_is_believed_when_a_busy_machine_stalls_most_other_calls(monkeypatch):
    stalls = itertools.cycle([1e-2, 1e-2, 1e-2, 1e-4])

    def stalled(self, prepare):
        work = prepare()
        outputs = work()
        is_kernel = getattr(getattr(work, "func", None), "__name__", "") == "kernel"
        return Reading(1e-4 if is_kernel else next(stalls), lambda: outputs)

    monkeypatch.setattr(WallClock, "time", stalled)
    assert judge(*RELU, "return x.clamp_min(0)", timing=True).status == "passed"


def test_a_baseline_that_is_far_off_excuses_only_its_own_answer():
    target = Target("y", torch.ones(999).double(), Bound(torch.float16, 1.0, 1, None))
    baseline = torch.full((999,), 3.0).half()
    assert tolerating_error(baseline, target, repeat(baseline)) is not None
    assert tolerating_error(torch.zeros(999).half(), target, repeat(baseline)) is None


def test_a_baseline_at_the_bound_excuses_only_if_some_run_of_it_misses():
    target = Target("y", torch.ones(999).double(), Bound(torch.float16, 1.0, 1, None))

    def off_by(steps):
        return torch.ones(999).half().index_fill_(0, torch.tensor([5]), 1 + steps * 2**-10)

    assert tolerating_error(off_by(9), target, repeat(off_by(7))) is None
    assert tolerating_error(off_by(9), target, map(off_by, [7, 6, 9])) is not None
    assert tolerating_error(off_by(30), target, map(off_by, [9, 10, 16])) is not None
    assert tolerating_error(off_by(30), target, map(off_by, [9, 10, 11])) is None


def test_the_oracle_does_not_repeat_atens_misreading_of_a_channels_last_pooling():
    op = "aten.avg_pool2d_backward.default"
    adapt = find_operator(op, Arguments([], {}), "cpu").rule.oracle
    image = torch.ones(1, 4, 3, 3).contiguous(memory_format=torch.channels_last)
    assert adapt(lambda *images: [each.is_contiguous() for each in images])(image, image) == [True, True]


def test_tracing_the_operator_on_fake_tensors_is_not_delegating():
    body = """
        with torch._subclasses.FakeTensorMode():
            torch.empty(3).neg()
        return x * -1
    """
    assert judge("aten.neg.default", "((T([9], f32),), {})", "x", body).status == "passed"


@pytest.mark.parametrize("name", ["Unjudgeable", "NotApplicable"])
def test_a_kernel_cannot_excuse_itself_with_the_judges_own_exception(name):
    outcome = judge(
        "aten.neg.default",
        "((T([9], f32),), {})",
        "x",
        f"raise errors.{name}",
        prelude="from opgauge.records import errors",
    )
    assert (outcome.status, outcome.moot) == ("error", False)
