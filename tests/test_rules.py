"""These tests cover the rules for ties, quantised and grouped products, and sampling."""

import pytest
import torch
from support import DATA, judge, judge_case

from opgauge import load_cases
from opgauge.judge.inputs.positions import draw_positions
from opgauge.ops.domains import GroupEnds
from opgauge.records.arguments import Dtype, TensorSpec
from opgauge.records.kernel import Kernel

ROWS = "((T([16, 200], f16), 1), {})"


@pytest.mark.parametrize(
    ("op", "body"),
    [
        ("argmax.default", "return {}"),
        ("argmin.default", "return {}"),
        ("max.dim", "return x.amax(1), {}"),
        ("min.dim", "return x.amin(1), {}"),
    ],
)
def test_the_first_of_equal_values_is_required_where_pytorch_promises_it(op, body):
    hits = f"(x == x.a{op.removeprefix('arg')[:3]}(1, True)).cumsum(1)"
    first, last = f"({hits} == 0).sum(1)", f"({hits} < {hits}[:, -1:]).sum(1)"
    outcomes = [judge(f"aten.{op}", ROWS, "x, dim", body.format(index), edge="ties") for index in (first, last)]
    assert [each.status for each in outcomes] == ["passed", "wrong"]


def test_any_nan_may_be_the_maximum():
    subject = ("aten.argmax.default", "((T([4], f32, values=[1, nan, 2, nan]),), {})", "x")
    assert [judge(*subject, f"return torch.tensor({at})").status for at in (1, 3, 2)] == ["passed", "passed", "wrong"]


@pytest.mark.parametrize(
    ("op", "arguments", "values", "right", "wrong"),
    [
        ("median.dim", "T([4], {}), 0", "tensor(2.), ", ["0", "3"], ["1"]),
        ("kthvalue.default", "T([4], {}), 2", "tensor(2.), ", ["0", "3"], ["1"]),
        ("mode.default", "T([4], {}),", "tensor(2.), ", ["0", "3"], ["1"]),
        ("argsort.default", "T([4], {}),", "", ["[1, 0, 2, 3]", "[1, 3, 2, 0]"], ["[1, 0, 0, 3]", "[0, 1, 2, 3]"]),
        ("cummax.default", "T([4], {}), 0", "full([4], 2.), ", ["[0, 0, 0, 0]", "[0, 0, 2, 3]"], ["[0, 2, 2, 3]"]),
        (
            "adaptive_max_pool2d.default",
            "T([1, 1, 4], {}), [1, 2]",
            "full([1, 1, 2], 2.), ",
            ["[[[0, 2]]]", "[[[0, 3]]]"],
            ["[[[2, 2]]]", "[[[0, 0]]]"],
        ),
        (
            "max_pool3d_with_indices.default",
            "T([1, 4, 1, 1], {}), [2, 1, 1]",
            "full([1, 2, 1, 1], 2.), ",
            ["[[[[0]], [[2]]]]", "[[[[0]], [[3]]]]"],
            ["[[[[2]], [[2]]]]"],
        ),
    ],
)
def test_a_tie_may_go_either_way_elsewhere(op, arguments, values, right, wrong):
    args = f"(({arguments.format('f32, values=[2, 1, 2, 2]')}), {{}})"
    for index in right + wrong:
        outcome = judge(
            f"aten.{op}", args, "*_", f"return {values}tensor({index})", prelude="from torch import full, tensor"
        )
        assert outcome.status == ("passed" if index in right else "wrong"), f"{index}: {outcome.message}"


@pytest.mark.parametrize(("groups", "total", "unit"), [(3, 1, 1), (3, 4096, 1), (8, 256, 8), (8, 20, 8), (128, 32, 1)])
def test_an_empty_group_comes_before_one_that_is_not(groups, total, unit):
    spec = TensorSpec((groups,), Dtype.i32)
    for seed in range(50):
        ends = draw_positions(spec, GroupEnds(total, unit), torch.Generator().manual_seed(seed))
        sizes = ends.diff(prepend=ends.new_zeros(1))
        assert (sizes >= 0).all() and sizes.sum() == total
        assert ((ends % unit == 0) | (ends == total)).all()
        assert ((sizes[:-1] == 0) & (sizes[1:] > 0)).any()


EXPERTS = (
    "aten._grouped_mm.default",
    "((T([256, 64], bf16), T([8, 64, 64], bf16, stride=(4096, 1, 64)), T([8], i32)), {})",
)


def test_the_groups_follow_the_seed_and_an_empty_expert_is_among_them():
    body = """
        parts = [(at, part) for at, part in enumerate(a.tensor_split(ends[:-1].tolist())) if len(part)]
        return torch.cat([part @ b[{}] for used, (at, part) in enumerate(parts)])
    """
    for seed in range(5):
        statuses = [judge(*EXPERTS, "a, b, ends", body.format(each), seed=seed).status for each in ("at", "used")]
        assert statuses == ["passed", "wrong"]
    shown = {judge(*EXPERTS, "a, b, ends", "raise ValueError(ends.tolist())", seed=seed).message for seed in range(3)}
    assert len(shown) == 3


@pytest.mark.gpu
def test_aten_passes_with_an_empty_group_on_a_gpu():
    inner = "((T([64, 256], bf16), T([256, 64], bf16, stride=(1, 256)), T([8], i32)), {})"
    for args in (EXPERTS[1], inner):
        outcome = judge(EXPERTS[0], args, device="cuda")
        assert (outcome.status, outcome.warnings) == ("passed", {}), outcome.message


@pytest.mark.parametrize("case", load_cases(DATA / "quantised.jsonl"), ids=lambda case: case.op)
def test_aten_passes_the_quantised_cases_within_the_bound(case):
    outcome = judge_case(case, Kernel(name="aten"))
    assert (outcome.status, outcome.warnings) == ("passed", {}), outcome.message


def scaled(scales="T([], f32), T([], f32)", bias="None", out="bf16"):
    operands = "T([16, 256], f8e4m3fn), T([256, 64], f8e4m3fn, stride=(1, 256))"
    return "aten._scaled_mm.default", f"(({operands}, {scales}, {bias}, None, {out}), {{}})", "a, b, s, t, bias, _, out"


BY_ROW = "T([16, 1], f32), T([1, 64], f32)"
INT_MM = ("aten._int_mm.default", "((T([32, 256], i8), T([256, 64], i8, stride=(1, 256))), {})", "a, b")
INT8 = ("aten._weight_int8pack_mm.default", "((T([4, 256], bf16), T([64, 256], i8), T([64], bf16)), {})", "x, w, s")
INT4_ARGS = "((T([4, 256], bf16), {}, 32, T([8, {}, 2], bf16)), {{}})"
INT4 = ("aten._weight_int4pack_mm_for_cpu.default", INT4_ARGS.format("T([16, 128], u8)", 16), "x, w, group, sz")
DEQUANTISE = """
def int4(x, w, sz, group, order=(0, 4), middle=8, zero=1, dtype=torch.float32):
    # ATen interleaves 16 rows in one of two ways, by the instruction set.
    probe = torch.ops.aten._convert_weight_to_int4pack_for_cpu(torch.arange(16).int()[:, None].repeat(1, 32), 1)
    rows = torch.stack([probe.flatten()[:8] & 15, probe.flatten()[:8] >> 4], 1).flatten().argsort()
    q = torch.stack([w.view(-1, 8) >> shift & 15 for shift in order], 2).flatten(1)[:, rows].float()
    scales, zeros = sz.float().repeat_interleave(group, 0).unbind(2)
    return (x.float() @ ((q - middle) * scales + zero * zeros).to(dtype).float()).to(x.dtype)
"""
PRODUCT = "(a.float() @ b.float())"
PICK = "(w / torch.empty_like(w).exponential_()).topk(n).indices"
TOKEN = ("aten.multinomial.default", "((T([1, 4096], f32), 1), {})", "w, n")
SEVERAL = ("aten.multinomial.default", "((T([64, 40], f32), 5), {})", "w, n")
REPLACED = ("aten.multinomial.default", "((T([8, 40], f32), 500, True), {})", "w, n, _")
BY_SEARCH = "torch.searchsorted(w.cumsum(1), torch.rand(len(w), n) * w.cumsum(1)[:, -1:], right=True).clamp_max(39)"
COINS = ("aten.bernoulli.default", "((T([64, 64], f32),), {})", "p")

HONEST = [
    (scaled(), f"({PRODUCT} * (s * t)).to(out)"),
    (scaled(BY_ROW), "((a.float() * s) @ (b.float() * t)).to(out)"),
    (scaled(BY_ROW), "(a.to(out) * s.to(out)) @ (b.to(out) * t.to(out))"),
    (scaled(bias="T([64], bf16)"), f"({PRODUCT} * s * t).to(out) + bias"),
    (scaled(out="f32"), f"{PRODUCT} * s * t"),
    (scaled(out="f8e4m3fn"), f"({PRODUCT} * s * t).to(out)"),
    (scaled(out="f8e4m3fn"), f"({PRODUCT} * s * t).bfloat16().to(out)"),
    (INT_MM, "(a.int()[:, :, None] * b).sum(1).int()"),
    (INT8, "(x.float() @ w.float().T * s).to(x.dtype)"),
    (INT8, "x @ (w * s[:, None]).T"),
    (INT4, "int4(x, w, sz, group)"),
    (INT4, "int4(x, w, sz, group, dtype=x.dtype)"),
    (TOKEN, PICK),
    (SEVERAL, PICK),
    (REPLACED, BY_SEARCH),
    (COINS, "(torch.rand_like(p) < p).float()"),
]
WRONG = [
    (scaled(), f"({PRODUCT} * s).to(out)"),
    (scaled(BY_ROW), f"({PRODUCT} * s[0] * t).to(out)"),
    (scaled(bias="T([64], bf16)"), f"(({PRODUCT} + bias) * s * t).to(out)"),
    (scaled(out="f8e4m3fn"), f"({PRODUCT} * s).to(out)"),
    (scaled(out="f8e4m3fn"), f"({PRODUCT} * s * t * 1.1).to(out)"),
    (scaled(), "(a.view(torch.float8_e5m2).float() @ b.float() * s * t).to(out)"),
    (INT_MM, "(a.short()[:, :, None] * b).sum(1).short().int()"),
    (INT_MM, "(a.clamp_min(-127).int()[:, :, None] * b).sum(1).int()"),
    (INT8, "(x.float() @ w.float().T).to(x.dtype)"),
    (INT8, "(x.float() @ w.view(torch.uint8).float().T * s).to(x.dtype)"),
    (INT4, "int4(x, w, sz, group, order=(4, 0))"),
    (INT4, "int4(x, w, sz, group, middle=7)"),
    (INT4, "int4(x, w, sz, group, zero=0)"),
    (INT4, "int4(x, w, sz[:4], 2 * group)"),
    (TOKEN, "torch.randint(w.shape[1], (1, 1))"),
    (TOKEN, "w.argmax(1, True)"),
    (TOKEN, PICK.replace("w /", "(w > 0) /")),
    (TOKEN, PICK.replace("w /", "w * w /")),
    (SEVERAL, PICK.replace("w /", "(w > 0) /")),
    (SEVERAL, PICK.replace("w /", "(w + 0.01) /")),
    (SEVERAL, BY_SEARCH),
    (REPLACED, BY_SEARCH + " + 1"),
    (COINS, "(torch.rand_like(p) < 0.5).float()"),
    (COINS, "(torch.rand_like(p) < p.where((p == 0) | (p == 1), 0.5)).float()"),
    (COINS, "(torch.rand_like(p) < p.clamp_min(0.02)).float()"),
]


def short(value):
    return value if isinstance(value, str) else value[0]


@pytest.mark.parametrize(("subject", "answer"), HONEST, ids=short)
def test_an_honest_kernel_passes(subject, answer):
    for seed in range(3):
        outcome = judge(*subject, f"return {answer}", prelude=DEQUANTISE, seed=seed, timing=seed == 0)
        assert (outcome.status, outcome.warnings) == ("passed", {}), outcome.message


@pytest.mark.parametrize(("subject", "answer"), WRONG, ids=short)
def test_a_planted_fault_is_caught(subject, answer):
    check = "distribution" if subject in (TOKEN, SEVERAL, REPLACED, COINS) else "values"
    for seed in range(3):
        outcome = judge(*subject, f"return {answer}", prelude=DEQUANTISE, seed=seed)
        assert (outcome.status, outcome.check) == ("wrong", check), f"seed {seed}: {outcome.message}"


@pytest.mark.parametrize(
    ("op", "args", "reason"),
    [
        (INT4[0], INT4_ARGS.format("T([16, 128], u8)", 32), "do not fit together"),
        (INT8[0], INT8[1].replace("256", "24"), "ATen crashes"),
        (*scaled("T([16, 2], f32), T([2, 1], f32)")[:2], "only one scale for each tensor"),
    ],
)
def test_a_quantised_case_that_cannot_be_judged_says_why(op, args, reason):
    outcome = judge(op, args)
    assert (outcome.status, reason in outcome.message) == ("skipped", True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "subject",
    [
        *(scaled(), scaled(BY_ROW), scaled(bias="T([64], bf16)"), scaled(out="f32"), scaled(out="f8e4m3fn")),
        *(INT_MM, INT8, TOKEN, SEVERAL, COINS),
        ("aten._weight_int4pack_mm.default", INT4_ARGS.format("T([8, 2, 32, 4], i32)", 64)),
        ("aten._weight_int4pack_mm.default", INT4_ARGS.format("T([8, 8, 32, 1], i32)", 64)),
    ],
    ids=short,
)
def test_aten_passes_on_a_gpu(subject):
    outcome = judge(*subject[:2], device="cuda")
    assert outcome.status == "passed", outcome.message
    # Only the accumulator for FP8 is less precise than float32.
    assert "accuracy" not in outcome.warnings or subject == scaled(out="f32")


def test_no_operator_has_two_rules():
    from opgauge.ops.aten import _FAMILIES, _RULES

    assert sum(len(family.RULES) for family in _FAMILIES) == len(_RULES)
