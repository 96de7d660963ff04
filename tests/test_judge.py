"""Wrong kernels, each caught by a named check, beside honest ones that must pass."""

import pytest
import torch
from support import judge

from opgauge import load_cases
from opgauge.judge import compare
from opgauge.ops.onnx.scan import scan

RELU = ("aten.relu.default", "((T([40, 50], f16),), {})", "x")
RELU_ = ("aten.relu_.default", "((T([40, 50], f32, stride=(64, 1)),), {})", "x")
SLICED = ("aten.relu.default", "((T([40, 50], f32, stride=(64, 1)),), {})", "x")
THRESHOLD = ("aten.threshold_backward.default", "((T([999], f32), T([999], f32), 0.5), {})", "g, x, t")
CAT = ("aten.cat.default", "(([T([3, 4], f16)], 1), {})", "xs, dim")
ADD = ("aten.add.Tensor", "((T([64, 64], f32), T([64, 64], f32)), {})", "a, b")
SILU = ("aten.silu.default", "((T([5000], f16),), {})", "x")
SOFTMAX = ("aten._softmax.default", "((T([4, 30000], f16), 1, False), {})", "x, dim, half")
MEAN = ("aten.mean.default", "((T([100000], f16),), {})", "x")
SUM = ("aten.sum.dim_IntList", "((T([2048, 96], f16), [0]), {})", "x, dims")
MM = ("aten.mm.default", "((T([48, 1024], f32), T([1024, 40], f32)), {})", "a, b")
ADDMM = ("aten.addmm.default", "((T([40], f16), T([48, 256], f16), T([256, 40], f16)), {})", "c, a, b")
LAYER_NORM = (
    "aten.native_layer_norm.default",
    "((T([32, 768], f32), [768], T([768], f32), T([768], f32), 1e-05), {})",
    "x, shape, w, b, eps",
)
BATCH_NORM = (
    "aten.native_batch_norm.default",
    "((T([8, 4, 5], f32), T([4], f32), T([4], f32), T([4], f32), T([4], f32), True, 0.1, 1e-05), {})",
    "x, w, b, mean, var, *rest",
)
BACKWARD = (
    "aten.embedding_dense_backward.default",
    "((T([64, 16], f32), T([64], i64), 5000, 3, False), {})",
    "g, i, rows, pad, scale",
)
HALF_BACKWARD = (BACKWARD[0], "((T([4096, 64], f16), T([4096], i64), 2, -1, False), {})", BACKWARD[2])
ZEROS = ("aten.new_zeros.default", "((T([2], f16), [300, 400]), {'device': 'cuda'})", "x, size, **kw")
FULL = ("aten.new_full.default", "((T([2], i64), [30], -1), {})", "x, size, value")
EMPTY = ("aten.new_empty_strided.default", "((T([2], f16), [3, 4], [1, 3]), {})", "x, size, stride")
VIEW = ("aten.unbind.int", "((T([2, 4], f32),), {})", "x")
SCAN = ("ai.onnx.Scan", "((T([4], f32), T([30000, 4], f32, scale=0.1)), {})", "s, x")

NORMALISE = """
m, r = x.mean(1, True), (x.var(1, correction={}, keepdim=True) + eps).rsqrt()
return (x - m) * r * w + b, m, r
"""
SCATTER = "out = g.new_zeros(rows, g.shape[1]); "
SEQUENTIAL = "t = torch.zeros_like(x[0], dtype=torch.{})\nfor row in x: t += row\nreturn t.half()"

WRONG = {
    "identity": (RELU, "return x.clone()", "values"),
    "dropped tail": (RELU, "y = x.clamp_min(0); y[-1] = 0; return y", "values"),
    "one step off in an exact operator": (RELU, "return x.clamp_min(0) * 1.001", "values"),
    "NaN": (ADD, "y = a - -b; y[3, 3] = float('nan'); return y", "values"),
    "strides ignored": (SLICED, "return x.as_strided(x.shape, (50, 1)).clamp_min(0)", "values"),
    "strict threshold": (THRESHOLD, "return torch.where(x < t, 0, g)", "values"),
    "half inside float32": (ADD, "return (a.half() - -b.half()).float()", "values"),
    "half inside a product": (MM, "return (a.half().float()[:, :, None] * b).sum(1)", "values"),
    "half inside a scan": (SCAN, "y = s + x.half().float().cumsum(0); return y[-1], y", "values"),
    "one percent": (SILU, "return x * x.sigmoid() * 1.01", "values"),
    "a small bias everywhere": (SILU, "return (x.float() * x.float().sigmoid() * 1.0025).half()", "values"),
    "zeros for a wide softmax": (SOFTMAX, "return torch.zeros_like(x)", "values"),
    "zero for a mean": (MEAN, "return x.new_zeros(())", "values"),
    "half accumulator": (SUM, SEQUENTIAL.format("half"), "values"),
    "unbiased variance": (LAYER_NORM, NORMALISE.format(1), "values"),
    "padding row kept": (BACKWARD, SCATTER + "return out.index_add_(0, i, g)", "values"),
    "repeats overwritten": (BACKWARD, SCATTER + "out[i] = g; out[pad] = 0; return out", "values"),
    "last row lost": (
        BACKWARD,
        SCATTER + "out.index_add_(0, i, g); out[[pad, -1]] = 0; return out",
        "values",
    ),
    "dust in untouched rows": (
        BACKWARD,
        SCATTER + "out.index_add_(0, i, g)[pad] = 0; return out + 1e-9",
        "values",
    ),
    "worse than a baseline that misses": (
        HALF_BACKWARD,
        SCATTER + "return out.index_add_(0, i, g) * 1.2",
        "values",
    ),
    "state left out": (SCAN, "y = x.cumsum(0); return y[-1], y", "values"),
    "one step left out": (
        SCAN,
        "x = x.clone(); x[20000] = 0; y = s + x.cumsum(0); return y[-1], y",
        "values",
    ),
    "unwritten zeros": (ZEROS, "return x.new_empty(size)", "values"),
    "unwritten minus ones": (FULL, "return x.new_empty(size)", "values"),
    "shape": (RELU, "return x.clamp_min(0).flatten()", "shape"),
    "dtype": (RELU, "return x.clamp_min(0).float()", "dtype"),
    "device": (RELU, "return x.to('meta')", "device"),
    "nothing": (RELU, "return None", "outputs"),
    "too few outputs": (SCAN, "return s + x.cumsum(0)", "outputs"),
    "subclass": (RELU, "return x.clamp_min(0).as_subclass(type('Lazy', (torch.Tensor,), {}))", "outputs"),
    "named strides": (EMPTY, "return x.new_empty(size)", "strides"),
    "empty of another dtype": (EMPTY, "return torch.empty_strided(size, stride, device=x.device)", "dtype"),
    "input overwritten": (RELU, "return x.clamp_min_(0).clone()", "mutation"),
    "input reshaped": (RELU, "y = x.clamp_min(0); x.t_(); return y", "mutation"),
    "in place does nothing": (RELU_, "return x.clamp_min(0)", "mutation"),
    "statistics left alone": (
        BATCH_NORM,
        "return torch.ops.aten._native_batch_norm_legit(x, w, b, mean.clone(), var.clone(), *rest)",
        "mutation",
    ),
    "gaps written": (RELU_, "x.as_strided((39 * 64 + 50,), (1,)).clamp_min_(0); return x", "out_of_bounds"),
    "returns its input": (CAT, "return xs[0]", "aliasing"),
    "in place returns a copy": (RELU_, "return x.clamp_min_(0).clone()", "aliasing"),
    "a view that is a copy": (VIEW, "return x[0].clone(), x[1].clone()", "aliasing"),
    "one zero, expanded": (ZEROS, "return torch.zeros_like(x)[0].expand(size)", "aliasing"),
    "one buffer for every call": (RELU, "return vars(kernel).setdefault('y', x.clamp_min(0))", "aliasing"),
}

HONEST = {
    "clamp": (RELU, "return x.clamp_min(0)"),
    "in place": (RELU_, "return x.clamp_min_(0)"),
    "a mask, which gives negative zeros": (THRESHOLD, "return g * (x > t)"),
    "half intermediates": (SILU, "return x * x.sigmoid()"),
    "softmax in base two": (
        SOFTMAX,
        "e = (x.float() * 1.442695041).exp2(); return (e / e.sum(1, True)).half()",
    ),
    "mean by parts": (MEAN, "return (x.float().view(100, -1).sum(1).sum() / x.numel()).half()"),
    "sequential sum": (SUM, SEQUENTIAL.format("float")),
    "sequential product": (MM, "t = 0\nfor k in range(len(b)): t = t + a[:, k, None] * b[k]\nreturn t"),
    "a bias added in half": (ADDMM, "return (a.float() @ b.float()).half() + c"),
    "two-pass variance": (LAYER_NORM, NORMALISE.format(0)),
    "reversed order": (BACKWARD, SCATTER + "out.index_add_(0, i.flip(0), g.flip(0))[pad] = 0; return out"),
    "sequential float32 scan": (
        SCAN,
        "y = torch.from_numpy(torch.cat([s[None], x]).cpu().numpy().cumsum(0)).to(x.device); return y[-1], y[1:]",
    ),
    "views": (VIEW, "return [x[0], x[1]]"),
    "any values in an empty tensor": (
        EMPTY,
        "return torch.empty_strided(size, stride, dtype=x.dtype, device=x.device)",
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_kernel_fails_its_check(name, device):
    subject, body, check = WRONG[name]
    for seed in range(3):
        outcome = judge(*subject, body, device=device, seed=seed, timing=True)
        assert (outcome.status, outcome.check, outcome.timing) == ("wrong", check, None), outcome.message


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_kernel_passes_without_a_warning(name, device):
    subject, body = HONEST[name]
    for seed in range(3):
        outcome = judge(*subject, body, device=device, seed=seed)
        assert (outcome.status, outcome.warnings) == ("passed", {}), outcome.message


def test_a_failure_gives_the_worst_element_and_its_allowance(monkeypatch):
    monkeypatch.setattr(compare, "BLOCK_ELEMENTS", 50)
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


def test_aten_never_fails_against_itself_on_the_smallest_recorded_cases(data):
    cases = sorted(load_cases(data / "traces", max_bytes="2MB"), key=lambda case: -case.nbytes)
    outcomes = {op: judge(op, case.args) for op, case in {case.op: case for case in cases}.items()}
    assert {op: outcome.message for op, outcome in outcomes.items() if outcome.failed} == {}
    assert sum(outcome.status == "passed" for outcome in outcomes.values()) > 100
