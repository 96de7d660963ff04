import shlex

import pytest
from support import json_rows, judge, make_case, opgauge, write_kernel, write_trace

from opgauge import OpgaugeError, load_cases, run
from opgauge.cases.edges.bases import choose_bases
from opgauge.cases.edges.derive import edge_arguments
from opgauge.records.argument_text import parse_arguments

LAYER_NORM = "((T([64, 128, 768], f16), [768], T([768], f16), None, 1e-05), {})"


def first(name, args, written=()):
    return next(edge_arguments(name, parse_arguments(args), written), None)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("odd_sizes", "T([11, 19, 37], f16)"),
        ("transposed", "T([11, 19, 37], f16, stride=(1, 11, 209))"),
        ("sliced", "T([11, 19, 37], f16, stride=(1520, 76, 2))"),
        ("broadcast", "T([11, 19, 37], f16, stride=(0, 37, 1))"),
        ("empty", "T([0, 19, 37], f16)"),
        ("long_rows", "T([11, 19, 1031], f16)"),
        ("bfloat16", "T([11, 19, 37], bf16)"),
    ],
)
def test_sizes_that_were_equal_stay_equal(name, tensor):
    x, shape, weight, *_ = first(name, LAYER_NORM).positional
    assert str(x) == tensor
    assert shape == list(weight.shape) == [x.shape[-1]]


def test_an_edge_that_changes_nothing_has_no_arguments():
    assert first("channels_last", LAYER_NORM) is None
    assert first("float16", LAYER_NORM) is None


def test_an_argument_that_is_written_is_not_broadcast():
    written, read = first("broadcast", "((T([8, 9], f32), T([8, 9], f32)), {})", [0]).positional
    assert (written.stride, read.stride) == (None, (0, 1))


def test_huge_cases_address_past_32_bits():
    far, huge = (first(name, LAYER_NORM).positional[0] for name in ("far_offsets", "huge"))
    assert far.numel < 10_000 < 2**31 < far.span < 2**31 + 10_000
    assert 2**31 < huge.numel < 2**31 + 10_000


def test_the_base_is_the_smallest_case_with_real_dimensions():
    shapes = ["[1, 1, 9]", "[0, 3, 9]", "[4, 5, 9]", "[4, 5, 900]"]
    cases = [make_case("aten.relu.default", f"((T({shape}, f16),), {{}})") for shape in shapes]
    assert choose_bases(cases) == [cases[2]]


def test_where_sizes_depend_on_each_other_fewer_are_changed():
    args = "((T([64, 96, 28, 28], f16), T([64, 96, 56, 56], f16), [2, 2], [2, 2], [0, 0], False, True, None), {})"
    assert judge("aten.avg_pool2d_backward.default", args, edge="odd_sizes").status == "passed"


def test_an_edge_that_the_baseline_fails_does_not_count():
    outcome = judge("aten.max.default", "((T([8, 9], f32),), {})", "x", "return 0", edge="empty")
    assert (outcome.moot, outcome.failed) == (True, False)


@pytest.mark.parametrize(("batch", "counts"), [(2, False), (5, True)])
def test_an_edge_whose_shapes_do_not_fit_does_not_count_even_if_the_baseline_takes_it(batch, counts):
    # A batch of 2 has the size of the gradient's height and width, which would become 0 with it.
    tensors = f"T([{batch}, 4, 2, 2], f32), T([{batch}, 4, 3, 4], f32), T([4, 1, 3, 3], f32)"
    args = f"(({tensors}, [4], [2, 2], [1, 1], [1, 1], False, [0, 0], 4, [True, True, True]), {{}})"
    outcome = judge("aten.convolution_backward.default", args, edge="empty")
    assert (not outcome.moot, "would not fit" in outcome.message) == (counts, not counts)


def test_no_index_is_drawn_into_an_empty_table():
    outcome = judge("aten.embedding.default", "((T([500, 8], f32), T([60], i64)), {})", edge="empty")
    assert (outcome.moot, "no index into an empty dimension" in outcome.message) == (True, True)


def test_inputs_are_scaled_until_the_answer_is_finite():
    args = "((T([8, 4000], f16, scale=90.0), T([4000, 8], f16, scale=90.0)), {})"
    body = "y = (a.float()[:, :, None] * b.float()).sum(1).half()\nassert y.isfinite().all()\nreturn y"
    assert judge("aten.mm.default", args, "a, b", body).status == "passed"


def test_edges_in_a_run(tmp_path):
    trace = write_trace(tmp_path / "m.txt", "aten.relu.default", "((T([64, 64], f32),), {})")
    body = "assert x.dtype is torch.float32\nif x.stride() == (1, len(x)): os.abort()\nreturn x.clamp_min(0)"
    write_kernel(tmp_path / "k", body)

    def rows(*flags):
        out, search = tmp_path / "-".join(("run", *flags)), () if "--no-edge" in flags else ("--search", 0)
        opgauge("run", trace, "--kernels", tmp_path / "k", "--device", "cpu", "--out", out, *flags, *search)
        return {row["edge"]: row for row in json_rows("results", out)}

    usual = rows()
    assert {"sliced", "misaligned", "empty", "non_finite"} < set(usual)
    assert "channels_last" not in usual
    assert [edge for edge, row in usual.items() if row["kernel_s"]] == [None]
    crash = usual["transposed"]
    assert (crash["status"], crash["args"]) == ("crashed", "((T([67, 67], f32, stride=(1, 67)),), {})")
    assert opgauge(*shlex.split(crash["reproduce"])[1:], cwd=tmp_path).returncode == 1
    assert json_rows("results", tmp_path / "run" / "reproduce")[0]["args"] == crash["args"]
    assert list(rows("--no-edge")) == [None]
    assert rows("--other-dtypes")["bfloat16"]["status"] == "error"


def test_an_impossible_request_raises(tmp_path):
    for options in ({"edge": "sideways"}, {"edge": False, "huge": True}):
        with pytest.raises(OpgaugeError):
            run(load_cases(sample=1), out=tmp_path, **options)


@pytest.mark.gpu
def test_32_bit_offsets_are_caught_on_a_huge_case():
    subject = ("aten.relu.default", "((T([64, 96], i8),), {})", "x")
    for bug, status in [("", "passed"), ("32-bit offsets", "wrong")]:
        body = f"return triton_kernels.relu(x, {bug!r})"
        outcome = judge(*subject, body, prelude="from corpus import triton_kernels", device="cuda", edge="huge")
        assert outcome.status == status, outcome.message
    assert judge(*subject, "return x.clamp_min(0)", device="cuda", edge="far_offsets").status == "passed"


def test_an_onnx_operator_gets_no_other_layout_even_by_name():
    scan = ("ai.onnx.Scan", "((T([4], f32), T([6, 4], f32)), {})")
    assert (judge(*scan, edge="transposed").moot, judge(*scan, edge="zeros").status) == (True, "passed")


def test_an_edge_case_of_literal_values_says_why_there_is_none(tmp_path):
    trace = write_trace(tmp_path / "m.txt", "aten.relu.default", "((T([1], f32, values=[2.0]),), {})")
    done = opgauge("run", trace, "--kernels", "aten", "--edge", "zeros", "--out", tmp_path / "run")
    assert (done.returncode, "tensors are drawn" in done.stderr) == (2, True)


def test_edge_cases_that_did_not_count_are_not_counted_as_resumed(tmp_path):
    trace = write_trace(tmp_path / "m.txt", "aten.relu.default", "((T([9], f32),), {})")
    for _ in range(2):
        done = opgauge("run", trace, "--kernels", "aten", "--device", "cpu", "--no-timing", "--out", tmp_path / "run")
    assert "more did not apply" in done.stdout
    assert f"Resumed: {len(json_rows('results', tmp_path / 'run'))} results" in done.stdout
