"""A case that is too large for the oracle is judged in pieces, where its slices are independent."""

import pytest
from defined import judge_defined
from support import judge, make_case, runtime

RELU = ("aten.relu.default", "((T([100, 50], f16),), {})", "x")
SQUARES = "((T([64, 64], f32), T([64, 64], f32)), {})"


@pytest.fixture
def cramped(monkeypatch, device):
    """Judges with only four times the case's bytes free."""

    def judging(op, args, *kernel, times=4, **options):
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
    ],
)
def test_aten_passes_in_pieces_and_is_timed_as_a_whole(cramped, device, op, args):
    whole = judge(op, args, device=device, timing=True)
    outcome = cramped(op, args, timing=True)
    assert (outcome.status, outcome.warnings.get("accuracy")) == ("passed", None), outcome.message
    assert (outcome.timing.nbytes, outcome.timing.flops) == (whole.timing.nbytes, whole.timing.flops)


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("aten.sum.default", RELU[1]),
        ("aten.cumsum.default", "((T([5000], f32), 0), {})"),
        ("aten.roll.default", "((T([5000], f32), [2], [0]), {})"),
        ("aten.triu.default", "((T([64, 64], f32), -8), {})"),
        ("aten.relu_.default", RELU[1]),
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
    ("formula", "kernel", "status"),
    [
        ("F.avg_pool2d(x, 3).tanh()", "F.avg_pool2d(x, 3).tanh()", "passed"),
        ("F.avg_pool2d(x, 3).tanh()", "F.avg_pool2d(x, 3)", "wrong"),
        # Its pieces are close to the whole, but not the same.
        ("x - x.mean() / 100", "x - x.mean() / 100", "skipped"),
    ],
)
def test_a_definition(tmp_path, monkeypatch, formula, kernel, status):
    monkeypatch.setattr(runtime("cpu"), "free_bytes", lambda: 8 * 16 * 2 * 9 * 9 * 4)
    definition = f"def reference(x): return {formula}\ndef cases(): yield (torch.randn(16, 2, 9, 9),)"
    [row] = judge_defined(tmp_path, definition, f"def kernel(x): return {kernel}", timing=True)
    assert (row.status, "slices from" in row.message) == (status, status == "wrong"), row.message
