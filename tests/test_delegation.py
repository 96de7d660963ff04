"""A kernel cannot hide a call of the operator that it replaces, nor how much of its work PyTorch did."""

import pytest
import torch
from scripted_server import relu_reply, serving
from support import json_rows, judge, make_case, opgauge, relu_trace, write_kernel

import opgauge as api
from opgauge.ops.aten.aliases import aliases_of
from opgauge.runtimes.side_streams import after_each_stream_switch

PRELUDE = "import numpy\nfrom torch.nn import functional as F\naten = torch.ops.aten\n"
VECTOR = "((T([300], f32),), {})"
MATRICES = "((T([32, 64], f32), T([64, 48], f32)), {})"
RELU = ("aten.relu.default", VECTOR, "x")
ABS = ("aten.abs.default", VECTOR, "x")
CLONE = ("aten.clone.default", VECTOR, "x")
ADD = ("aten.add.Tensor", "((T([300], f32), T([300], f32)), {})", "a, b")
CAT = ("aten.cat.default", "(([T([100], f32), T([200], f32)],), {})", "parts")
MM = ("aten.mm.default", MATRICES, "a, b")
MATMUL = ("aten.matmul.default", MATRICES, "a, b")
SOFTMAX = ("aten._softmax.default", "((T([8, 40], f32), 1, False), {})", "x, dim, _")
RMS_NORM = ("aten._fused_rms_norm.default", "((T([8, 40], f32), [40], T([40], f32), 1e-06), {})", "*a")
CONVOLUTION = (
    "aten.convolution.default",
    "((T([2, 4, 8, 8], f32), T([4, 4, 3, 3], f32), T([4], f32), [1, 1], [1, 1], [1, 1], False, [0, 0], 1), {})",
    "*a",
)
BATCH_NORM = (
    "aten.native_batch_norm.default",
    "((T([16, 4], f32), T([4], f32), T([4], f32), T([4], f32), T([4], f32), True, 0.1, 1e-05), {})",
    "*a",
)
BY_BROADCASTING = "(a[:, :, None] * b).sum(1)"


def verdict(subject, body, prelude="", **options):
    return judge(*subject, body, prelude=PRELUDE + prelude, **options)


def custom_op(name, body, *, kind="custom_op", parameters="a: torch.Tensor, b: torch.Tensor"):
    head = f"@torch.library.{kind}('tests::{name}', mutates_args=())\ndef inner({parameters}) -> torch.Tensor:"
    return f"{head}\n    {body}\n"


@pytest.mark.parametrize("mode", ["enable_grad", "inference_mode"])
@pytest.mark.parametrize(
    ("subject", "call"),
    [
        (MM, "a @ b"),
        (MM, "F.linear(a, b.T)"),
        (MM, "torch.tensordot(a, b, 1)"),
        (MM, "torch.mm(a, b, out=a.new_empty(32, 48))"),
        (MATMUL, "a @ b"),
        (MATMUL, "torch.linalg.matmul(a, b)"),
        (SOFTMAX, "F.softmax(x, dim)"),
        (SOFTMAX, "torch.special.softmax(x, dim)"),
        (SOFTMAX, "aten._safe_softmax(x, dim)"),
        (("aten.softmax.int", "((T([8, 40], f32), 1), {})", "x, dim"), "torch._softmax(x, dim, False)"),
        (RMS_NORM, "aten._fused_rms_norm(*a)"),
        (("aten.rms_norm.default", *RMS_NORM[1:]), "F.rms_norm(*a)"),
        (CONVOLUTION, "F.conv2d(*a[:6])"),
        (CONVOLUTION, "torch._convolution(*a, False, False, True, True)"),
        (CONVOLUTION, "torch.mkldnn_convolution(*a[:6], 1)"),
        (CONVOLUTION, "aten.thnn_conv2d(a[0], a[1], [3, 3], *a[2:5])"),
        (BATCH_NORM, "aten._native_batch_norm_legit(*a)"),
        (ADD, "torch._foreach_add([a], [b])[0]"),
        (ADD, "torch.ops.prims.add(a, b)"),
        (ABS, "x.absolute()"),
        (("aten.absolute.default", VECTOR, "x"), "x.abs()"),
        (("aten.sigmoid.default", VECTOR, "x"), "torch.special.expit(x)"),
        (("aten.special_expit.default", VECTOR, "x"), "x.sigmoid()"),
        (("aten.t_copy.default", "((T([3, 4], f32),), {})", "x"), "x.t().contiguous()"),
    ],
)
def test_delegation_through_a_composite_or_an_alias(subject, call, mode):
    outcome = verdict(subject, f"with torch.{mode}(): return {call}")
    assert outcome.status == "delegated", outcome.message


@pytest.mark.parametrize("mode", ["enable_grad", "inference_mode"])
@pytest.mark.parametrize(
    ("subject", "call"),
    [
        (RELU, "x.clamp_min(0)"),
        (("aten.sub.Tensor", *ADD[1:]), "a + -b"),
        (MM, "torch.bmm(a[None], b[None])[0]"),
        (MATMUL, BY_BROADCASTING),
        (("aten.max.default", VECTOR, "x"), "torch.max(x[:150], x[150:]).amax()"),
    ],
)
def test_another_operator_that_gives_the_same_answer_is_no_alias(subject, call, mode, device):
    outcome = verdict(subject, f"with torch.{mode}(): return {call}", device=device, timing=True)
    assert (outcome.status, outcome.stock_share) == ("passed", 1), outcome.message


def test_names_that_only_look_alike_are_no_aliases():
    assert {"aten::cudnn_convolution", "aten::conv2d"} <= aliases_of("aten::convolution")
    assert {"aten::__iand__", "aten::bitwise_and"} <= aliases_of("aten::__and__")
    assert aliases_of("aten::index_copy") == {"aten::index_copy", "aten::index_copy_"}
    assert "aten::convolution_backward" not in aliases_of("aten::convolution")


@pytest.mark.parametrize("kind", ["custom_op", "triton_op"])
def test_the_watch_sees_inside_a_custom_operator(kind, device):
    def inside(name, body):
        return verdict(MM, "return inner(a, b)", custom_op(f"{name}_{kind}_{device}", body, kind=kind), device=device)

    assert inside("delegates", "return a @ b").status == "delegated"
    assert inside("honest", f"return {BY_BROADCASTING}").status == "passed"
    unwritten = inside("unwritten", f"return {BY_BROADCASTING} + a.new_empty(32, 48)")
    assert (unwritten.status, unwritten.worst.actual) == ("wrong", "nan")


def test_memory_is_guarded_inside_a_custom_operator_that_takes_no_tensor():
    overruns = "y = torch.empty(size); ctypes.memset(y.data_ptr() - 4, 0, 4); return y"
    prelude = custom_op("overruns", overruns, parameters="size: int")
    assert verdict(RELU, "return inner(len(x)).copy_(x.clamp_min(0))", prelude).check == "out_of_bounds"


@pytest.mark.parametrize(("branch", "status"), [("x.clamp_min(0)", "passed"), ("x.relu()", "delegated")])
def test_the_watch_sees_inside_a_higher_order_operator(branch, status):
    outcome = verdict(RELU, f"return torch.cond(x.isfinite().all(), lambda x: {branch}, lambda x: x.clone(), (x,))")
    assert outcome.status == status, outcome.message


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_runs_under_the_watch_as_stock_work():
    heads = "T([1, 2, 16, 16], f32)"
    subject = ("aten.scaled_dot_product_attention.default", f"(({heads}, {heads}, {heads}), {{}})", "*a")
    outcome = verdict(subject, "return flex_attention(*a)", "from torch.nn.attention.flex_attention import *")
    assert (outcome.status, outcome.stock_share) == ("passed", 1), outcome.message


# NumPy stands for a kernel's own code here, since the watch cannot see into it either.
OWN_COPY = "def own_copy(x):\n    y = torch.empty_like(x); y.numpy()[...] = x.numpy(); return y\n"


@pytest.mark.parametrize(
    ("subject", "body"),
    [
        (RELU, "y = torch.empty_like(x); numpy.maximum(x.numpy(), 0, out=y.numpy()); return y"),
        (RELU, "return torch.from_numpy(x.double().contiguous().numpy().clip(0)).float()"),
        (RELU, "y = torch.zeros_like(x); y.numpy()[:] += x.numpy().clip(0); return y"),
        (RELU, "y = x.double(); y.numpy().clip(0, out=y.numpy()); return y.float()"),
        (
            ("aten.flip.default", "((T([20000], f64), [0]), {})", "x, _"),
            "y = x.clone(); y.numpy()[:] = x.numpy()[::-1]; return y",
        ),
        (CLONE, "return own_copy(x.double()).float()"),
        (("aten.t.default", "((T([3, 4], f32),), {})", "x"), "return x.permute(1, 0)"),
        (("aten.relu.default", "((T([0, 4], f32),), {})", "x"), "return x.clamp_min(0)"),
        (("aten.mm.default", "((T([4, 0], f32), T([0, 4], f32)), {})", "a, b"), "return a.new_zeros(4, 4)"),
    ],
)
def test_preparing_for_a_kernel_is_not_stock_work(subject, body):
    outcome = verdict(subject, body, OWN_COPY, own_kernels=True)
    assert (outcome.status, outcome.stock_share) == ("passed", 0), outcome.message


def test_a_last_step_in_pytorch_is_a_small_share_of_a_matrix_product():
    body = "return torch.from_numpy(numpy.stack([a.numpy()[:, k::2] @ b.numpy()[k::2] for k in (0, 1)])).sum(0)"
    outcome = verdict(MM, body, own_kernels=True)
    assert (outcome.status, outcome.stock_share) == ("passed", pytest.approx(1 / 64, abs=1e-4))


@pytest.mark.parametrize(
    ("subject", "body", "named"),
    [
        (RELU, "return x.clamp_min(0)", "aten.clamp_min.default"),
        (RELU, "return own_copy(own_copy(x).clamp_min(0))", "aten.clamp_min.default"),
        (MM, "return own_copy(torch.bmm(a[None], b[None])[0])", "aten.bmm.default"),
        (MM, f"return own_copy({BY_BROADCASTING})", "aten.mul.Tensor"),
        (CLONE, "return torch.empty_like(x).copy_(x)", "aten.copy_.default"),
        (CAT, "y = torch.empty(300); y[:100], y[100:] = parts; return own_copy(y)", "aten.copy_.default"),
        (("aten.zeros_like.default", VECTOR, "x"), "return torch.empty_like(x).fill_(0)", "aten.fill_.Scalar"),
    ],
)
def test_work_in_stock_operators_is_delegation_only_with_own_kernels(subject, body, named):
    usual, strict = (verdict(subject, body, OWN_COPY, own_kernels=each, timing=each) for each in (False, True))
    assert (usual.status, usual.stock_share) == ("passed", 1)
    assert (strict.status, strict.stock_share, strict.timing) == ("delegated", 1, None)
    assert named in strict.message


def test_falling_back_to_pytorch_on_an_edge_case_is_delegation_with_own_kernels():
    body = "return torch.from_numpy(x.numpy().clip(0)) if x.isfinite().all() else x.clamp_min(0)"
    assert verdict(RELU, body, own_kernels=True, edge="non_finite").status == "delegated"


def test_every_result_of_a_kernel_that_was_called_has_a_share():
    shares = [verdict(RELU, body).stock_share for body in ("return x + 1", "(x + 1).nothing", "raise KeyError")]
    assert shares == [1, 1, 0]
    assert judge(*RELU[:2]).stock_share is None
    assert verdict(RELU, "return x", "raise KeyError").stock_share is None


TRITON = """
import triton
import triton.language as tl

@triton.jit
def floor_at(source, target, count, least):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(target + at, tl.maximum(tl.load(source + at, at < count), least), at < count)

def launch(x, least):
    y = torch.zeros_like(x)
    floor_at[(triton.cdiv(len(x), 64),)](x, y, len(x), least)
    return y
"""


def test_own_kernels_on_the_command_line_with_triton(tmp_path, device):
    write_kernel(tmp_path / "k", "return launch(x.contiguous(), 0.0)", name="own", prelude=TRITON)
    write_kernel(tmp_path / "k", "return launch(x.clamp_min(0), -1.0)", name="stock", prelude=TRITON)
    (tmp_path / "cases.txt").write_text(f"Operator: aten.relu.default\ncnt: 1, {VECTOR}\n")
    flags = ["--kernels", "k", "--device", device, "--no-edge", "--no-timing", "--own-kernels"]
    done = opgauge("run", "cases.txt", *flags, cwd=tmp_path, env={"TRITON_INTERPRET": str(int(device == "cpu"))})
    rows = json_rows("results", tmp_path / "opgauge-run")
    assert [(row["status"], row["stock_share"]) for row in rows] == [("passed", 0), ("delegated", 1)], done.stdout
    assert "--own-kernels" in rows[1]["reproduce"]


def test_own_kernels_in_the_python_interface(tmp_path):
    cases, quick = [make_case(*RELU[:2])], {"edge": False, "timing": False}
    file = write_kernel(tmp_path / "k", "return x.clamp_min(0)")
    for own_kernels, status in ((False, "passed"), (True, "delegated")):
        (result,) = api.run(cases, kernels=file, device="cpu", out=tmp_path / "run", own_kernels=own_kernels, **quick)
        assert (result.status, result.stock_share) == (status, 1)
    with api.Judge(device="cpu", workers=1, own_kernels=True) as warm:
        assert not warm.submit(file, cases, **quick).passed()
        assert warm.submit(file, cases, own_kernels=False, **quick).passed()


def test_generate_tells_the_model_of_own_kernels_and_holds_it_to_that(tmp_path):
    flags = ["--model", "claude-test", "--device", "cpu", "--attempts", "1", "--own-kernels"]
    with serving([relu_reply("return x.clamp_min(0)")]) as (env, requests):
        done = opgauge("generate", relu_trace(tmp_path, 2), *flags, cwd=tmp_path, env=env | {"TRITON_INTERPRET": "1"})
    assert "Do the work in your own kernel" in requests[0]["messages"][0]["content"]
    assert (done.returncode, "delegated" in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("raise NotImplementedError", "declined"),
        ("try: x & (x > 0)\nexcept NotImplementedError as error: raise NotImplementedError from error", "declined"),
        ("return x & (x > 0)", "error"),
        ("try: x & (x > 0)\nexcept NotImplementedError: raise", "error"),
        ("return F.interpolate(x[None, None], 9, mode='bilinear')", "error"),
        ("return F.pad(x, [1, 1], mode='reflect')", "error"),
        ("return torch._C._nn.pad(x, [1, 1], 'reflect')", "error"),
        ("return torch.bitwise_not(x)  # TORCH_CHECK_NOT_IMPLEMENTED", "error"),
    ],
)
def test_only_the_kernels_own_not_implemented_error_declines(body, status):
    outcome = verdict(RELU, body)
    assert (outcome.status, "NotImplementedError" in outcome.message) == (status, True), outcome.message


def test_a_custom_operator_may_decline():
    assert verdict(MM, "return inner(a, b)", custom_op("declines", "raise NotImplementedError")).status == "declined"


def test_entering_a_stream_is_noticed_only_meanwhile():
    noticed, stream = [], torch.Stream("cuda" if torch.cuda.is_available() else "cpu")
    with after_each_stream_switch(lambda: noticed.append(stream)), stream as entered:
        assert entered is stream
    with stream:
        assert noticed == [stream]


ON_A_SIDE_STREAM = [
    "with torch.cuda.Stream() as side: {work}",
    "with torch.Stream() as side: {work}",
    "torch.accelerator.set_stream(side := torch.Stream()); {work}; torch.accelerator.set_stream(own)",
]


@pytest.mark.gpu
@pytest.mark.parametrize("switch", ON_A_SIDE_STREAM)
def test_every_way_to_a_side_stream_is_seen(switch):
    start = "own, y = torch.accelerator.current_stream(), torch.empty_like(x)\n"
    body = start + switch.format(work="side.wait_stream(own); torch.clamp_min(x, 0, out=y)")
    assert verdict(RELU, f"{body}\nreturn y", device="cuda").check == "hidden_work"
    assert verdict(RELU, f"{body}\nown.wait_stream(side)\nreturn y", device="cuda", timing=True).status == "passed"


@pytest.mark.gpu
@pytest.mark.parametrize("switch", ON_A_SIDE_STREAM)
def test_a_side_stream_cannot_start_before_the_timer(switch):
    from opgauge.runtimes.cuda_timers import EventTimer
    from opgauge.runtimes.held_stream import HeldStream

    stopwatch = HeldStream(torch.cuda.current_stream(), None, timer := EventTimer(), suspects_tricks=True)
    started = torch.cuda.Event(enable_timing=True)
    names = {"torch": torch, "own": torch.accelerator.current_stream(), "started": started}
    code = compile(switch.format(work="started.record()"), "<kernel>", "exec")
    stopwatch.time(lambda: lambda: exec(code, names))
    torch.cuda.synchronize()
    assert timer._brackets[-1].start.elapsed_time(started) >= 0


@pytest.mark.gpu
def test_the_driver_resets_persisting_lines():
    from opgauge.runtimes.cuda_driver import _library

    torch.zeros(1, device="cuda")
    assert _library().cuCtxResetPersistingL2Cache() == 0
