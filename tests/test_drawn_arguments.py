"""A case from a profile lists no values, so a rule must draw valid ones that also tell right kernels from wrong."""

import pytest
from support import judge, search

IMAGE = "T([2, 5, 6, 7], f32)"
VOLUME = "T([2, 3, 6, 6, 8], f32)"
MATRIX = "T([32, 64], f32)"
CASES = {
    "adaptive_max_pool2d_backward.default": f"((T([2, 5, 3, 3], f32), {IMAGE}, T([2, 5, 3, 3], i64)), {{}})",
    "adaptive_max_pool3d_backward.default": f"((T([2, 3, 2, 2, 3], f32), {VOLUME}, T([2, 3, 2, 2, 3], i64)), {{}})",
    "binary_cross_entropy.default": f"(({MATRIX}, {MATRIX}), {{}})",
    "binary_cross_entropy_backward.default": f"((T([], f32), {MATRIX}, {MATRIX}), {{}})",
    "bincount.default": "((T([500], i64), None, 8), {})",
    "bitwise_left_shift.Tensor": "((T([32, 64], i32), T([32, 64], i32)), {})",
    "bucketize.Tensor": f"(({MATRIX}, T([20], f32)), {{}})",
    "embedding_renorm_.default": f"(({MATRIX}, T([9], i64), 1.0, 2.0), {{}})",
    "index_reduce.default": f"(({MATRIX}, 0, T([9], i64), T([9, 64], f32), 'amax'), {{}})",
    "max_pool3d_with_indices_backward.default": f"((T([2, 3, 3, 3, 4], f32), {VOLUME}, [2, 2, 2], [2, 2, 2], "
    "[0, 0, 0], [1, 1, 1], False, T([2, 3, 3, 3, 4], i64)), {})",
    "multi_margin_loss.default": f"(({MATRIX}, T([32], i64)), {{}})",
    "nll_loss2d_backward.default": f"((T([], f32), {IMAGE}, T([2, 6, 7], i64), None, 1, 255, T([], f32)), {{}})",
    "nll_loss2d_forward.default": f"(({IMAGE}, T([2, 6, 7], i64), None, 1, 255), {{}})",
    "normal.Tensor_Tensor": f"(({MATRIX}, {MATRIX}), {{}})",
    "poisson.default": f"(({MATRIX},), {{}})",
    "put.default": f"(({MATRIX}, T([9], i64), T([9], f32)), {{}})",
    "repeat_interleave.Tensor": "((T([16], i64),), {'output_size': 100})",
    "scatter_reduce.two": f"(({MATRIX}, 0, T([50, 64], i64), T([50, 64], f32), 'mean'), {{}})",
    "searchsorted.Tensor": "((T([64], f32), T([128], f32)), {})",
    "take.default": f"(({MATRIX}, T([99], i64)), {{}})",
}


@pytest.mark.parametrize("op", CASES)
def test_aten_passes_on_drawn_values(op, device):
    outcome = judge(f"aten.{op}", CASES[op], device=device)
    assert outcome.status == "passed", outcome.message


@pytest.mark.parametrize(
    ("op", "parameters", "template", "right", "wrong"),
    [
        ("searchsorted.Tensor", "edges, x", "(edges {} x[:, None]).sum(1)", "<", "<="),
        ("bucketize.Tensor", "x, edges", "(edges {} x[..., None]).sum(2)", "<", "<="),
        ("take.default", "x, index", "x.flatten()[{}]", "index", "index.abs() % 2048"),
        ("bitwise_left_shift.Tensor", "x, by", "x * 2 ** {}", "by", "(by & 15)"),
        ("bincount.default", "x, *_", "(x == torch.arange(int(x.max()) + {})[:, None]).sum(1)", "1", "0"),
        (
            "repeat_interleave.Tensor",
            "n, output_size",
            "(n.cumsum(0) {} torch.arange(100)[:, None]).sum(1)",
            "<=",
            "<",
        ),
        (
            "binary_cross_entropy.default",
            "p, y",
            "-(y * p.log().clamp_min({0}) + (1 - y) * (-p).log1p().clamp_min({0})).mean()",
            "-100",
            "-torch.inf",
        ),
        ("normal.Tensor_Tensor", "mean, std", "mean + {} * torch.randn_like(mean)", "std", "std.flip(0)"),
    ],
)
def test_drawn_values_tell_right_from_wrong(op, parameters, template, right, wrong):
    outcomes = [
        judge(f"aten.{op}", CASES[op], parameters, f"return {template.format(each)}") for each in (right, wrong)
    ]
    assert [each.status for each in outcomes] == ["passed", "wrong"], outcomes[0].message


def test_a_sorter_is_needed_where_it_is_given():
    case = ("aten.searchsorted.Tensor", "((T([64], f32), T([99], f32)), {'sorter': T([64], i64)})", "edges, x, sorter")
    body = "return (edges{}.cummax(0).values < x[:, None]).sum(1)"
    assert [judge(*case, body.format(each)).status for each in ("[sorter]", "")] == ["passed", "wrong"]


def test_repeats_that_miss_their_total_never_reach_the_baseline():
    outcome = judge("aten.repeat_interleave.Tensor", "((T([2], i64, values=[1, 2]),), {'output_size': 9})")
    assert (outcome.status, "do not add up" in outcome.message) == ("skipped", True)


@pytest.mark.parametrize(
    ("op", "numbers", "body"),
    [
        ("hardtanh_backward", ", 0.0, 6.0", "g.masked_fill((x <= 0) | (x >= 6), 0)"),
        ("hardtanh_backward", ", 0.0, 6.0", "g.where((x > 0) & (x < 6), 0)"),
        ("hardswish_backward", "", "torch.where(x <= -3, 0, torch.where(x < 3, g * (x / 3 + 0.5), g))"),
    ],
)
def test_either_side_of_a_bend_may_take_a_nan_where_aten_does_both(op, numbers, body):
    case = (f"aten.{op}.default", f"(({MATRIX}, {MATRIX}{numbers}), {{}})", "g, x, *rest")
    guard = "if rest != (0, 6)[:len(rest)] or {g.dtype, x.dtype} != {torch.float32}: raise NotImplementedError\n"
    outcomes = [judge(*case, f"return {body}", edge="non_finite"), *search(*case, f"{guard}return {body}")]
    assert [each.message for each in outcomes if each.status not in ("passed", "declined")] == []
