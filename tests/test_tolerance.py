"""These tests cover what loosens the error bound: the baseline, --tolerance, TF32 and tiled convolutions."""

import logging
import math
import re
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import json_rows, judge, opgauge, write_kernel, write_trace

import opgauge as api
from opgauge.deploy.evidence import Evidence
from opgauge.judge.accuracy import tf32
from opgauge.judge.reference import setup

SEEDS = range(4)


def running_sum(dtype, terms=8192, width=64):
    args = f"((T([{terms}, {width}], {dtype}), T([{terms}], i64), 2, -1, False), {{}})"
    return "aten.embedding_dense_backward.default", args, "g, i, rows, pad, scale"


IN_FLOAT32 = "\nreturn g.new_zeros(rows, g.shape[1]).float().index_add_(0, i, h.float()).to(g.dtype)"
BACKWARDS_IN_HALF = """
out = g.new_zeros(rows, g.shape[1])
for row in range(rows):
    total = out[row]
    for term in g[i == row].flip(0): total += term
return out"""


@pytest.mark.parametrize(
    "fault",
    [
        "h = g.to(torch.float8_e5m2)",
        "h = g.to(torch.float8_e4m3fn)",
        "h = (g * 8).round() / 8",
        "h = g * 1.03",
        "h = g.clone(); h[-8:] = 0",
        "h = g.clone(); h[:, -1] *= 1.15",
    ],
)
def test_a_fault_cannot_hide_behind_the_baselines_running_sum(fault):
    for seed in SEEDS:
        outcome = judge(*running_sum("bf16"), fault + IN_FLOAT32, seed=seed)
        assert (outcome.status, outcome.check) == ("wrong", "values"), seed
        assert "its error is not like the baseline's" in outcome.message


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_the_baselines_precision_in_another_order_passes(dtype):
    for seed in SEEDS:
        outcome = judge(*running_sum(dtype, 4096, 256), BACKWARDS_IN_HALF, seed=seed)
        assert (outcome.status, list(outcome.warnings)) == ("passed", ["accuracy"]), outcome.message


def test_a_baseline_that_is_lucky_on_a_few_sums_does_not_fail_another_order():
    outcomes = [judge(*running_sum("bf16", 2048, 4), BACKWARDS_IN_HALF, seed=seed) for seed in range(25)]
    assert [each.message for each in outcomes if each.status != "passed"] == []


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_aten_passes_against_itself_with_half_precision_atomics(device, dtype):
    args = f"((T([64], {dtype}), 0, T([60000], i64), T([60000], {dtype})), {{}})"
    for seed in SEEDS:
        for subject in (("aten.scatter_add.default", args), running_sum(dtype)[:2]):
            outcome = judge(*subject, device=device, seed=seed)
            assert outcome.status == "passed", outcome.message


GELU = ("aten.gelu.default", "((T([30, 400], f32),), {})", "x")
TANH_GELU = "return x / 2 * (1 + (0.7978845608 * (x + 0.044715 * x**3)).tanh())"
EXACT_GELU = "return x * (x * -0.7071067811865476).erfc() / 2"


def advised(outcome):
    return float(re.search(r"would pass with --tolerance (\S+)", outcome.message)[1])


def test_a_failure_names_the_tolerance_that_passes_it():
    factor = advised(judge(*GELU, TANH_GELU))
    outcome = judge(*GELU, TANH_GELU, tolerance=1.1 * factor)
    assert (outcome.status, list(outcome.warnings)) == ("passed", ["tolerance"])
    assert judge(*GELU, TANH_GELU, tolerance=0.8 * factor).status == "wrong"
    assert "--tolerance" not in judge(*GELU, "return x * 2").message


def test_a_pass_that_does_not_need_the_tolerance_has_no_warning():
    assert judge(*GELU, EXACT_GELU, tolerance=100.0).warnings == {}
    assert list(judge(*running_sum("f16", 4096), BACKWARDS_IN_HALF, tolerance=100.0).warnings) == ["accuracy"]


def test_a_tolerance_below_one_is_stricter():
    body = "return a - -b * (1 + 2**-23)"
    subject = ("aten.add.Tensor", "((T([64, 64], f32), T([64, 64], f32)), {})", "a, b", body)
    assert [judge(*subject, tolerance=factor).status for factor in (1.0, 0.1)] == ["passed", "wrong"]


def test_a_tolerance_covers_a_fault_that_a_probe_found():
    outcome = judge(*running_sum("bf16"), "h = g.to(torch.float8_e5m2)" + IN_FLOAT32, tolerance=20.0)
    assert outcome.status == "passed"
    assert "tolerance" in outcome.warnings


@pytest.mark.parametrize(
    ("op", "dtype", "body", "edge"),
    [
        ("relu", "f32", "return x.clamp_min(0) * (1 + 2**-22)", None),
        ("square", "i32", "return x * x + 1", None),
        ("square", "f32", "return (x * x).nan_to_num(0, float('inf'))", "non_finite"),
    ],
)
def test_no_tolerance_loosens_an_exact_check(op, dtype, body, edge):
    outcome = judge(f"aten.{op}.default", f"((T([99], {dtype}),), {{}})", "x", body, edge=edge, tolerance=1e30)
    assert outcome.status == "wrong"


@pytest.fixture
def approximate(tmp_path):
    write_kernel(tmp_path / "kernels", TANH_GELU, folder="gelu")
    return write_trace(tmp_path / "model.txt", *GELU[:2]), tmp_path / "kernels", tmp_path / "run"


def test_the_tolerance_is_part_of_the_job_the_row_and_the_reproduce_command(approximate):
    trace, kernels, out = approximate
    command = ("run", trace, "--kernels", kernels, "--out", out, "--no-edge", "--no-timing", "--device", "cpu")
    loose = opgauge(*command, "--tolerance", "5000")
    assert loose.returncode == 0, loose.stderr
    assert "1 job passed only under --tolerance" in loose.stdout
    [row] = json_rows("results", out)
    assert row["tolerance"] == 5000
    assert opgauge(*shlex.split(row["reproduce"])[1:]).returncode == 0
    assert opgauge(*command).returncode == 1
    assert [row["tolerance"] for row in json_rows("results", out)] == [1]


def test_the_warm_judge_takes_a_tolerance(approximate):
    trace, kernels, _ = approximate
    with api.Judge(device="cpu") as warm:
        options = {"edge": False, "timing": False}
        passed = [warm.submit(kernels, api.load_cases(trace), tolerance=each, **options).passed() for each in (1, 5000)]
    assert passed == [False, True]


def test_the_pytest_mark_takes_a_tolerance(approximate, tmp_path):
    mark = "@pytest.mark.opgauge('model.txt', kernels='kernels', edge=False, tolerance={0})\ndef test_{0}(): pass\n"
    (tmp_path / "test_gelu.py").write_text("import pytest\n" + mark.format(1) + mark.format(5000))
    command = [sys.executable, "-m", "pytest", "-rA", "--opgauge-device", "cpu"]
    shown = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "FAILED test_gelu.py::test_1[" in shown
    assert "PASSED test_gelu.py::test_5000[" in shown


def test_enable_warns_of_a_kernel_that_needed_a_tolerance(approximate, caplog, monkeypatch):
    trace, kernels, out = approximate
    api.run(api.load_cases(trace), kernels=kernels, out=out, edge=False, timing=False, device="cpu", tolerance=5000)
    # Only a kernel that won is installed, and no test may depend on a time.
    monkeypatch.setattr(Evidence, "wins", lambda *_: {GELU[1]: 1e-6})
    with caplog.at_level(logging.WARNING), api.enable(kernels, run=out, device="cpu"):
        assert "passed aten.gelu.default only under --tolerance 5000" in caplog.text


@pytest.mark.parametrize("factor", [math.nan, math.inf, 0, -1, 10**400, "2"], ids=lambda each: str(each)[:5])
def test_a_bad_tolerance_is_refused(approximate, factor):
    trace, kernels, out = approximate
    with pytest.raises(api.OpgaugeError, match="the tolerance must be a finite number above 0"):
        api.run(api.load_cases(trace), kernels=kernels, out=out, tolerance=factor)


def test_the_command_refuses_a_bad_tolerance(approximate):
    done = opgauge("run", approximate[0], "--out", approximate[2], "--tolerance", "nan")
    assert (done.returncode, "finite number above 0" in done.stderr) == (2, True)


MM = ("aten.mm.default", "((T([256, 256], f32), T([256, 256], f32)), {})")
TO_TF32 = "def tf32(x): return ((x.contiguous().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)"
PRODUCT = "return ({0}(a)[:, :, None] * {0}(b)).sum(1)"


def test_an_error_of_tf32s_size_is_named():
    outcome = judge(*MM, "a, b", PRODUCT.format("tf32"), prelude=TO_TF32)
    assert "the size of TF32" in outcome.message
    loose = judge(*MM, "a, b", PRODUCT.format("tf32"), prelude=TO_TF32, tolerance=2 * advised(outcome))
    assert loose.status == "passed"
    assert "TF32" not in judge(*MM, "a, b", PRODUCT.format("(lambda x: x.bfloat16().float())")).message


def test_a_tf32_baseline_does_not_loosen_a_float32_product(monkeypatch):
    find = setup.find_operator

    def with_tf32_baseline(*arguments):
        return replace(find(*arguments), baseline=lambda a, b: a.half().float() @ b.half().float())

    monkeypatch.setattr(setup, "find_operator", with_tf32_baseline)
    outcome = judge(*MM, "a, b", PRODUCT.format("tf32"), prelude=TO_TF32)
    assert outcome.status == "wrong"
    assert "the size of TF32" in outcome.message


@pytest.mark.gpu
@pytest.mark.parametrize("variable", ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE"])
def test_no_environment_variable_passes_a_tf32_product(tmp_path, variable):
    write_kernel(tmp_path / "kernels", PRODUCT.format("tf32"), folder="mm", parameters="a, b", prelude=TO_TF32)
    command = ("run", write_trace(tmp_path / "model.txt", *MM), "--kernels", tmp_path / "kernels", "--no-edge")
    done = opgauge(*command, "--no-timing", "--device", "cuda", "--out", tmp_path / "run", env={variable: "1"})
    assert (done.returncode, "the size of TF32" in done.stdout) == (1, True)


def convolution(dtype="f32", image="T([2, 4, 8, 8], f32)", weight="T([6, 4, 3, 3], f32)", groups=1):
    args = f"(({image}, {weight}, None, [1, 1], [1, 1], [1, 1], False, [0, 0], {groups}), {{}})"
    return "aten.convolution.default", args.replace("f32", dtype), "x, w, *rest"


ALGORITHMS = """
import math
import torch.nn.functional as F

def im2col(x, w):
    return (w.flatten(1) @ F.unfold(x, 3, padding=1)).view(len(x), len(w), *x.shape[2:])

def skipping_padding(x, w):
    inside = F.unfold(torch.ones_like(x), 3, padding=1)[:, None] > 0
    terms = w.flatten(1)[:, :, None] * F.unfold(x, 3, padding=1)[:, None]
    return terms.where(inside, 0).sum(2).view(len(x), len(w), *x.shape[2:])

def fft(x, w):
    size = [each + 2 for each in x.shape[2:]]
    spectra = torch.fft.rfft2(x, size)[:, None] * torch.fft.rfft2(w.flip(2, 3), size)
    return torch.fft.irfft2(spectra.sum(2), size)[..., 1:-1, 1:-1].contiguous()

def winograd(x, w):
    before = x.new_tensor([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
    widen = x.new_tensor([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
    after = x.new_tensor([[1, 1, 1, 0], [0, 1, -1, -1]])
    height, width = x.shape[2:]
    tiles = F.pad(x, (1, 1 + width % 2, 1, 1 + height % 2)).unfold(2, 4, 2).unfold(3, 4, 2)
    mixed = torch.einsum("nchwij,kcij->nkhwij", before @ tiles @ before.T, widen @ w @ widen.T)
    y = (after @ mixed @ after.T).transpose(3, 4).flatten(4).flatten(2, 3)
    return y[..., :height, :width].contiguous()
"""


def holding(shape, position, value):
    """A float32 tensor of fixed values, one of which is special."""
    values = [str(round(math.sin(at * at), 3)) for at in range(math.prod(shape))]
    values[position] = value
    return f"T({shape}, f32, values=[{', '.join(values)}])"


NAN_IN_ONE_IMAGE = convolution(image=holding([2, 4, 8, 8], 27, "nan"))
INFINITE_CORNER_WEIGHT = convolution(weight=holding([6, 4, 3, 3], 0, "inf"))
ONE_HUGE_PIXEL = convolution(image=holding([2, 4, 8, 8], 27, "1e9"))


@pytest.mark.parametrize("algorithm", ["im2col", "skipping_padding", "fft", "winograd"])
def test_every_stock_algorithm_passes_on_extreme_values(algorithm):
    body = f"return {algorithm}(x, w)"
    outcomes = [
        judge(*each, body, prelude=ALGORITHMS) for each in (NAN_IN_ONE_IMAGE, INFINITE_CORNER_WEIGHT, ONE_HUGE_PIXEL)
    ]
    outcomes += [judge(*convolution(), body, prelude=ALGORITHMS, edge="non_finite", seed=seed) for seed in SEEDS]
    assert [each.message for each in outcomes if each.status != "passed"] == []
    assert ("tiles" in outcomes[0].warnings) == (algorithm in ("fft", "winograd"))


@pytest.mark.parametrize(
    ("subject", "fault"),
    [
        (convolution(), "y[0, 0, 0, 0] = math.nan"),
        (ONE_HUGE_PIXEL, "y[0, 0, 7, 7] = math.inf"),
        (NAN_IN_ONE_IMAGE, "y = im2col(x.nan_to_num(), w)"),
        (NAN_IN_ONE_IMAGE, "y[0, 0, 3, 3] = 0"),
        (NAN_IN_ONE_IMAGE, "y[1, 0, 3, 3] = math.nan"),
        (NAN_IN_ONE_IMAGE, "y[0, 0, 7, 7] += 1"),
        (INFINITE_CORNER_WEIGHT, "y[:, 1, 0, 0] = math.nan"),
        (INFINITE_CORNER_WEIGHT, "y[:, 0, 0, 0] = 99"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_tiles_explain_no_other_fault(subject, fault):
    outcome = judge(*subject, f"y = winograd(x, w)\n{fault}\nreturn y", prelude=ALGORITHMS)
    assert (outcome.status, outcome.check) == ("wrong", "values")


def test_a_nan_must_stay_in_its_group():
    subject = convolution(image=holding([1, 8, 8, 8], 27, "nan"), groups=2)
    body = "y = torch.cat([fft(*each) for each in zip(x.chunk(2, 1), w.chunk(2))], 1)\n{}\nreturn y"
    statuses = [judge(*subject, body.format(each), prelude=ALGORITHMS).status for each in ("", "y[0, 5] = math.nan")]
    assert statuses == ["passed", "wrong"]


def test_a_float32_convolution_may_use_tf32_only_where_pytorch_does(monkeypatch):
    def outcome(rounded):
        subject = convolution(image="T([2, 32, 8, 8], f32)", weight="T([16, 32, 3, 3], f32)")
        return judge(*subject, f"r = {rounded}\nreturn im2col(r(x), r(w))", prelude=ALGORITHMS + TO_TF32)

    assert "the size of TF32" in outcome("tf32").message
    monkeypatch.setattr(tf32, "TF32_DEVICES", ("cpu",))
    assert list(outcome("tf32").warnings) == ["tf32"]
    # Tensor cores cut the low bits off an operand that was not rounded first.
    assert outcome("lambda x: (x.view(torch.int32) & -0x2000).view(torch.float32)").status == "passed"
    assert outcome("lambda x: x.bfloat16().float()").status == "wrong"


@pytest.mark.gpu
def test_cudnns_default_float32_convolution_passes():
    assert torch.backends.cudnn.allow_tf32
    subject = convolution(image="T([8, 64, 32, 32], f32)", weight="T([64, 64, 3, 3], f32)")
    for edge in (None, "non_finite", "large_values"):
        outcome = judge(*subject[:2], device="cuda", edge=edge)
        assert (outcome.status, "accuracy" in outcome.warnings) == ("passed", False), outcome.message
