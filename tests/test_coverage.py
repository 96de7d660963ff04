"""Every recorded operator gets inputs that are valid and that mean something."""

import pytest
import torch
from support import THOROUGH, judge, judge_case, make_case, runtime

from opgauge import load_cases
from opgauge.judge.reference.setup import reference_for
from opgauge.ops.aten.dropped import DROPPED
from opgauge.records.job import Job, Settings
from opgauge.records.kernel import Kernel

ATEN = Kernel(name="aten")
# cuDNN is for GPUs, and no FFT library takes half precision at the recorded size.
NOT_ON_CPU = {"aten._cudnn_rnn.default", "aten._cudnn_rnn_backward.default", "aten._fft_c2c.default"}


def reference(case):
    return reference_for(Job(case=case, kernel=ATEN, settings=Settings(seed=0, timing=False)), runtime("cpu"))[0]


@pytest.fixture(scope="module")
def smallest(data):
    cases = sorted(load_cases(data / "traces"), key=lambda case: ("[0" not in case.args, -case.nbytes))
    return {case.op: case for case in cases}


def test_the_smallest_case_of_every_operator_passes(smallest):
    outcomes = {op: judge_case(case, ATEN) for op, case in smallest.items()}
    assert len(outcomes) == 179
    assert {op: each.status for op, each in outcomes.items() if each.status != "passed"} == dict.fromkeys(
        NOT_ON_CPU, "skipped"
    )


def test_every_small_operator_bears_a_second_call_and_timing(smallest):
    """A kernel's later calls get redrawn and renewed inputs, which have to be as valid as the first."""
    for op, case in smallest.items():
        if case.nbytes < 300_000 and op not in NOT_ON_CPU and op not in DROPPED:
            # On another thread, where the judge does not see it delegate.
            body = f"with ThreadPoolExecutor(1) as pool: return pool.submit(torch.ops.{op}, *args, **kwargs).result()"
            prelude = "from concurrent.futures import ThreadPoolExecutor"
            outcome = judge(op, case.args, "*args, **kwargs", body, prelude=prelude, timing=True)
            assert outcome.status == "passed", f"{op}: {outcome.message}"


@pytest.mark.thorough
def test_the_answers_are_finite_and_not_all_zero(smallest):
    dull = []
    for op in sorted(smallest.keys() - NOT_ON_CPU):
        made = reference(smallest[op])
        for target in list(made.outputs.values())[:1]:
            answer = target.oracle.to(target.bound.dtype) if target.bound else target.oracle
            if not answer.isfinite().all() or (answer.numel() > 8 and not answer.any()):
                dull.append(op)
    assert dull == ["aten.new_zeros.default"]


def test_a_mask_among_indices_needs_no_rule():
    assert judge("aten.index.Tensor", "((T([50], i64), [T([50], b8)]), {})").status == "passed"


def test_a_backward_pass_gets_the_statistics_of_its_forward_pass():
    stats = "T([4, 1], f32), T([4, 1], f32)"
    args = f"((T([4, 64], f16), T([4, 64], f16), [64], {stats}, T([64], f16), T([64], f16), [True, True, True]), {{}})"
    inputs = reference(make_case("aten.native_layer_norm_backward.default", args)).inputs
    for each in (inputs, inputs.renewed(3)):
        _, x, mean, rstd, weight, bias = each.copy().tensors
        _, *expected = torch.native_layer_norm(x, [64], weight, bias, 1e-5)
        assert [(one.dtype, one.tolist()) for one in (mean, rstd)] == [(one.dtype, one.tolist()) for one in expected]


@pytest.mark.parametrize(
    ("op", "args", "parameters", "forward"),
    [
        (
            "upsample_nearest2d_backward.vec",
            "((T([1, 2, 8, 8], f32), None, [1, 2, 4, 4], [2.0, 2.0]), {})",
            "g, _, size, scales",
            "F.interpolate(x, scale_factor=scales)",
        ),
        (
            "upsample_bilinear2d_backward.vec",
            "((T([1, 2, 9, 8], f32), [9, 8], [1, 2, 4, 4], True, None), {})",
            "g, out, size, corners, _",
            "F.interpolate(x, out, mode='bilinear', align_corners=corners)",
        ),
        (
            "im2col_backward.default",
            "((T([1, 18, 9], f32), [6, 6], [3, 3], [1, 1], [1, 1], [2, 2]), {})",
            "g, _, *window, size=(1, 2, 6, 6)",
            "F.unfold(x, *window)",
        ),
        (
            "col2im_backward.default",
            "((T([1, 2, 6, 6], f32), [3, 3], [1, 1], [1, 1], [2, 2]), {})",
            "g, *window, size=(1, 18, 9)",
            "F.fold(x, [6, 6], *window)",
        ),
    ],
)
def test_a_dropped_name_means_the_gradient_of_its_forward_operator(op, args, parameters, forward):
    body = f"x = torch.zeros(size, requires_grad=True)\nreturn torch.autograd.grad({forward}, x, g)[0]"
    # Autograd calls the successor, which counts as delegating; that status is given only to a right answer.
    assert judge(f"aten.{op}", args, parameters, body, prelude="import torch.nn.functional as F").status == "delegated"


def test_the_opinfo_suite_passes_on_at_least_300_overloads():
    cases = load_cases("opinfo")
    cases = cases if THOROUGH else {case.op: case for case in cases}.values()
    outcomes = [(case.op, judge_case(case, ATEN)) for case in cases]
    assert [(op, outcome.message) for op, outcome in outcomes if outcome.status != "passed"] == []
    assert len({op for op, _ in outcomes}) >= 300
