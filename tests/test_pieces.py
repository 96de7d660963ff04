"""A case that is too large for the oracle is judged in pieces, where its slices are independent."""

import pytest
from defined import judge_defined
from support import judge, make_case, runtime

import opgauge
from opgauge.workers import retry

RELU = ("aten.relu.default", "((T([100, 50], f16),), {})", "x")
RELU_ = ("aten.relu_.default", *RELU[1:])
CUMSUM = ("aten.cumsum.default", "((T([500], f32), 0), {})", "x, dim")
SQUARES = "((T([64, 64], f32), T([64, 64], f32)), {})"


@pytest.fixture
def cramped(monkeypatch, device):
    """Judges with only four times the case's bytes free."""

    def judging(op, args, *kernel, times=4, host_bytes=0, **options):
        monkeypatch.setattr(runtime(device), "spare_host_bytes", lambda: host_bytes)
        monkeypatch.setattr(runtime(device), "free_bytes", lambda: times * make_case(op, args).nbytes)
        return judge(op, args, *kernel, device=device, **options)

    return judging


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("aten._adaptive_avg_pool2d_backward.default", "((T([16, 4, 1, 1], f16), T([16, 4, 6, 6], f16)), {})"),
        ("aten.mm.default", SQUARES),
        ("aten._softmax.default", "((T([64, 20], f32), 0, False), {})"),
        ("aten.sum.dim_IntList", "((T([64, 20], bf16), [0]), {})"),
        ("aten.add.Tensor", "((T([2, 17, 3, 3], f32, stride=(153, 1, 51, 17)), T([1, 17, 1, 1], f32)), {})"),
        ("aten.max_pool2d_with_indices.default", "((T([20, 2, 8, 8], f32), [2, 2]), {})"),
        ("aten.native_layer_norm.default", "((T([18, 32], f16), [32], T([32], f16), T([32], f16), 1e-05), {})"),
        RELU_[:2],
        ("aten.add_.Tensor", "((T([20, 6], f32, stride=(7, 1)), T([6], f32)), {})"),
        ("aten.cumsum_.default", "((T([40, 20], f32), 0), {})"),
        ("aten._foreach_mul_.Scalar", "(([T([20, 6], f32), T([20, 3], f32)], 3), {})"),
    ],
)
def test_aten_passes_in_pieces_and_is_timed_as_a_whole(cramped, device, op, args):
    whole = judge(op, args, device=device, timing=True)
    outcome = cramped(op, args, times=5, timing=True)
    assert (outcome.status, outcome.warnings.get("accuracy")) == ("passed", None), outcome.message
    assert (outcome.timing.nbytes, outcome.timing.flops) == (whole.timing.nbytes, whole.timing.flops)


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("aten.sum.default", RELU[1]),
        ("aten.cumsum.default", "((T([5000], f32), 0), {})"),
        ("aten.roll.default", "((T([5000], f32), [2], [0]), {})"),
        ("aten.triu.default", "((T([64, 64], f32), -8), {})"),
        ("aten.cumsum_.default", CUMSUM[1]),
        ("aten.t_.default", RELU[1]),
        ("aten._foreach_mul_.Scalar", "(([T([20, 6], f32), T([3], f32)], 3), {})"),
        ("aten.t.default", RELU[1]),
        ("aten.rand_like.default", RELU[1]),
    ],
)
def test_a_case_whose_slices_are_not_independent_is_skipped(cramped, op, args):
    outcome = cramped(op, args)
    assert (outcome.status, "cannot be cut" in outcome.message) == ("skipped", True), outcome.message


def test_with_less_room_it_is_not_tried(cramped):
    outcome = cramped(*RELU[:2], times=3)
    assert (outcome.status, outcome.message.endswith("GB are free")) == ("skipped", True)


def test_a_fault_is_placed_in_the_whole_output(cramped):
    outcome = cramped(*RELU, "y = x.clamp_min(0)\ny[99, 7] = -1\nreturn y")
    assert (outcome.check, outcome.worst.index) == ("values", (99, 7))
    assert "index [99, 7]" in outcome.message


@pytest.mark.parametrize(
    ("body", "check"),
    [
        ("return x.clamp_min(0)", None),
        ("return x.clamp_min(0)[1:]", "shape"),
        ("return x.clamp_min_(0)", "mutation"),
        ("return memo.setdefault(0, x.clamp_min(0)).clone()", "values"),
        ("memo[len(memo)] = 0\nreturn x.clamp_min(0) + (len(memo) == 6)", "values"),
    ],
)
def test_the_other_checks_still_hold(cramped, body, check):
    outcome = cramped(*RELU, body, prelude="memo = {}", timing=True)
    assert (outcome.status, outcome.check) == ("wrong" if check else "passed", check), outcome.message


@pytest.mark.parametrize(
    ("body", "check"),
    [
        ("return x.clamp_min_(0)", None),
        ("return x.clamp_min(0)", "aliasing"),
        ("return x", "mutation"),
        ("memo[len(memo)] = 0\nreturn x.clamp_min_(0).add_(len(memo) == 6)", "mutation"),
    ],
)
def test_an_in_place_kernel(cramped, body, check):
    outcome = cramped(*RELU_, body, prelude="memo = {}", timing=True)
    assert (outcome.status, outcome.check) == ("wrong" if check else "passed", check), outcome.message


def test_a_fault_is_placed_in_the_whole_argument(cramped):
    outcome = cramped(*RELU_, "x.clamp_min_(0)[99, 7] = -1\nreturn x")
    assert (outcome.check, outcome.worst.index) == ("mutation", (99, 7))


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("aten.sum.default", RELU[1]),
        CUMSUM[:2],
        ("aten.cumsum_.default", CUMSUM[1]),
        ("aten.triu.default", "((T([64, 64], f32, stride=(1, 70)), -8), {})"),
        ("aten.t.default", RELU[1]),
        (
            "aten.native_batch_norm.default",
            "((T([9, 3, 99], f16), T([3], f32), T([3], f32), T([3], f32), T([3], f32), True, 0.1, 1e-05), {})",
        ),
    ],
)
def test_what_cannot_be_cut_is_judged_on_the_host(cramped, device, op, args):
    whole = judge(op, args, device=device, timing=True)
    outcome = cramped(op, args, times=5, host_bytes=10**9, timing=True)
    assert (outcome.status, outcome.warnings) == ("passed", whole.warnings), outcome.message
    assert (outcome.timing.nbytes, outcome.timing.flops) == (whole.timing.nbytes, whole.timing.flops)


@pytest.mark.parametrize(("wrong_call", "check"), [(0, None), (1, "values"), (2, "values"), (6, "values")])
def test_every_call_is_checked_on_the_host(cramped, wrong_call, check):
    body = f"""
        calls.append(0)
        y = x.double().repeat(500, 1).tril_().sum(1).float()
        y[77] += len(calls) == {wrong_call}
        return y
    """
    outcome = cramped(*CUMSUM, body, prelude="calls = []", host_bytes=10**9, timing=True)
    assert (outcome.check, outcome.worst and outcome.worst.index) == (check, check and (77,)), outcome.message
    assert outcome.status == ("wrong" if check else "passed")


@pytest.mark.parametrize(
    ("subject", "host_bytes", "reason"),
    [(CUMSUM[:2], 10**3, "of the host's"), (("aten.rand_like.default", RELU[1]), 10**9, "one right value")],
)
def test_what_the_host_cannot_take_is_skipped(cramped, subject, host_bytes, reason):
    outcome = cramped(*subject, host_bytes=host_bytes)
    assert (outcome.status, reason in outcome.message) == ("skipped", True), outcome.message


@pytest.mark.parametrize(("kernel", "status"), [("x.double().softmax(0).float()", "passed"), ("x.exp()", "wrong")])
def test_a_definition_on_the_host(tmp_path, monkeypatch, device, kernel, status):
    monkeypatch.setattr(runtime(device), "free_bytes", lambda: 8 * 999 * 4)
    monkeypatch.setattr(runtime(device), "spare_host_bytes", lambda: 10**9)
    definition = "def reference(x): return x.exp() / x.exp().sum()\ndef cases(): yield (torch.randn(999),)"
    [row] = judge_defined(tmp_path, definition, f"def kernel(x): return {kernel}", timing=True, device=device)
    assert row.status == status, row.message


@pytest.mark.parametrize(
    ("formula", "kernel", "status"),
    [
        ("F.avg_pool2d(x, 3).tanh()", "F.avg_pool2d(x, 3).tanh()", "passed"),
        ("F.avg_pool2d(x, 3).tanh()", "F.avg_pool2d(x, 3)", "wrong"),
        # Its pieces are close to the whole, but not the same.
        ("x - x.mean() / 100", "x - x.mean() / 100", "skipped"),
        ("x.mul_(2).tanh()", "x.add_(x).tanh()", "passed"),
        ("x.mul_(2).tanh()", "(2 * x).tanh()", "wrong"),
    ],
)
def test_a_definition(tmp_path, monkeypatch, formula, kernel, status):
    monkeypatch.setattr(runtime("cpu"), "free_bytes", lambda: 8 * 16 * 2 * 9 * 9 * 4)
    definition = f"def reference(x): return {formula}\ndef cases(): yield (torch.randn(16, 2, 9, 9),)"
    [row] = judge_defined(tmp_path, definition, f"def kernel(x): return {kernel}", timing=True)
    assert (row.status, "slices from" in row.message) == (status, status == "wrong"), row.message


FAILS_WHOLE = """
import ctypes, torch

def reference(x):
    if x.device.type != "meta" and len(x) == 64 and FAILS:
        FAILURE
    return FORMULA

def cases():
    yield (torch.randn(64, 5, 3),)
"""
OUT_OF_MEMORY, CRASH = ("x.dtype is torch.float64", "torch.empty(2**50)"), ("True", "ctypes.string_at(0)")


@pytest.mark.parametrize(
    ("failure", "formula", "kernel", "status", "words"),
    [
        (OUT_OF_MEMORY, "x.tanh()", "2 * (2 * x.double()).sigmoid().float() - 1", "passed", ""),
        pytest.param(
            OUT_OF_MEMORY, "x.tanh()", "x.sigmoid()", "wrong", "in the slices from", marks=pytest.mark.thorough
        ),
        (OUT_OF_MEMORY, "x - x.mean()", "x - x.mean()", "skipped", "allocate"),
        (CRASH, "x.mT.exp()", "x.double().exp().float().mT", "passed", ""),
        pytest.param(CRASH, "x.exp()", "x.exp()[1:]", "wrong", "shape", marks=pytest.mark.thorough),
        (CRASH, "x.exp()", "torch.cat([x[:63].exp(), x[63:]])", "wrong", "slices from 63"),
        pytest.param(CRASH, "x - x.mean()", "x - x.mean()", "skipped", "SIGSEGV", marks=pytest.mark.thorough),
    ],
)
def test_a_case_that_fails_as_a_whole_is_tried_in_pieces(
    tmp_path, monkeypatch, failure, formula, kernel, status, words
):
    monkeypatch.setattr(retry, "LARGE_BYTES", 1000)
    source = FAILS_WHOLE.replace("FAILS", failure[0]).replace("FAILURE", failure[1]).replace("FORMULA", formula)
    (definition := tmp_path / "op.py").write_text(source)
    with opgauge.Judge(device="cpu", workers=1) as judging:
        kernel = f"import torch\ndef op_kernel_impl(x): return {kernel}"
        [result] = judging.submit(kernel, opgauge.load_cases(definition), edge=False).results()
    assert (result.status, words in result.message) == (status, True), result.message
    if status == "passed":
        assert (
            (result.timing.speedup is None) == ("no speedup" in result.warnings.get("timing", "")) == (failure is CRASH)
        )
        assert "strides" not in result.warnings
