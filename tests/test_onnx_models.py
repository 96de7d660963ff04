"""Tracing an .onnx file gives a case for every node that does work, or says what it has left out."""

from collections import Counter
from pathlib import Path

import numpy
import onnx
import onnx.parser
import onnxruntime
import pytest
from support import judge_case, opgauge

from opgauge import OpgaugeError, load_cases
from opgauge.cases.readers import onnx_values
from opgauge.cases.readers.onnx_model import read_onnx_model
from opgauge.records.argument_text import parse_arguments
from opgauge.records.kernel import Kernel

RESNET = Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx"
# One layer of BERT as PyTorch exports it: the end of the Slice comes from a Shape, and layer norm is written out.
ENCODER = """
    net (int64[batch, tokens] input_ids) => (float[batch, tokens, 8] y)
    <int64[1] zero = {0}, int64[1] one = {1}, int64 second = {1}, float two = {2}, float epsilon = {1e-12},
     float root = {1.4142135}, float unit = {1}, float half = {0.5}> {
        sizes = Shape(input_ids)
        length = Gather(sizes, second)
        end = Unsqueeze<axes = [0]>(length)
        places = Slice(positions, zero, end, one)
        words = Gather(vocabulary, input_ids)
        x = Add(words, places)
        mean = ReduceMean<axes = [-1]>(x)
        centred = Sub(x, mean)
        squares = Pow(centred, two)
        variance = ReduceMean<axes = [-1]>(squares)
        padded = Add(variance, epsilon)
        deviation = Sqrt(padded)
        normalised = Div(centred, deviation)
        scaled = Mul(normalised, gamma)
        h = Add(scaled, gamma)
        keys = Transpose<perm = [0, 2, 1]>(h)
        products = MatMul(h, keys)
        scores = Mul(products, half)
        mixed = MatMul(scores, h)
        z = MatMul(mixed, weight)
        argument = Div(z, root)
        error = Erf(argument)
        shifted = Add(error, unit)
        gated = Mul(z, shifted)
        y = Mul(gated, half)
    }"""
ENCODER_WEIGHTS = {"positions": (1, 40, 8), "vocabulary": (30, 8), "gamma": (8,), "weight": (8, 8)}
DECODER = """
    net (float[batch, tokens, 32] x, int64[batch, total] attention_mask, int64[batch, tokens] position_ids,
         float[batch, 1, past, head] past_key, float[batch, 1, past, head] past_value) => (float[] y)
    <int64[1] one = {1}, int64 second = {1}> {
        kept = ReduceSum<keepdims = 0>(attention_mask, one)
        wide_last = Sub(kept, one)
        last = Cast<to = 6>(wide_last)
        sizes = Shape(attention_mask)
        wide_total = Gather(sizes, second)
        length = Cast<to = 6>(wide_total)
        h = SimplifiedLayerNormalization(x, gamma)
        q = com.microsoft.RotaryEmbedding(h, position_ids, angles, angles)
        k = com.microsoft.MatMulNBits<K = 32, N = 16, bits = 4, block_size = 16>(h, packed, scales)
        mixed, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(
            q, k, k, past_key, past_value, last, length)
        y = com.microsoft.SkipLayerNormalization(mixed, x, gamma)
    }"""
DECODER_WEIGHTS = {"gamma": (32,), "angles": (20, 8), "packed": (16, 2, 8), "scales": (16, 2)}


def save(folder, graph, weights=None, opset=18):
    imports = f'"": {opset}, "com.microsoft": 1, "acme": 1'
    model = onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{imports}]> {graph}")
    for name, shape in (weights or {}).items():
        values = numpy.random.default_rng(0).uniform(0.5, 2, shape).astype("uint8" if name == "packed" else "float32")
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, folder / "net.onnx")
    return folder / "net.onnx"


@pytest.fixture
def whole(caplog):
    """Traces a model of which nothing may be left out."""

    def trace(path, **options):
        cases, shortfall = read_onnx_model(path, "net", **{"batch": 2, "length": 5} | options)
        assert (shortfall, caplog.messages) == (None, [])
        return cases

    return trace


def calls(cases):
    return sum((Counter({case.op.rpartition(".")[2]: case.count}) for case in cases), Counter())


def inputs_of(cases, name):
    return [parse_arguments(case.args).positional for case in cases if case.op.endswith(f".{name}")]


def shapes_of(cases, name):
    return [[spec.shape for spec in inputs] for inputs in inputs_of(cases, name)]


def not_passed(cases):
    outcomes = ((case, judge_case(case, Kernel(name="onnxruntime"))) for case in cases)
    return [f"{case.op} {case.args[:200]}: {each.message[:200]}" for case, each in outcomes if each.status != "passed"]


def test_a_slice_that_ends_at_an_open_size_keeps_every_product(tmp_path, whole):
    cases = whole(save(tmp_path, ENCODER, ENCODER_WEIGHTS, opset=11))
    assert shapes_of(cases, "MatMul") == [[(2, 5, 8), (2, 8, 5)], [(2, 5, 5), (2, 5, 8)], [(2, 5, 8), (8, 8)]]
    assert inputs_of(cases, "Slice")[0][2].values == (5,)
    # Only the three nodes that compute the length are folded.
    assert calls(cases).total() == 22
    assert not_passed(cases) == []


def test_a_model_that_onnx_runtime_has_optimised(tmp_path, whole):
    """It puts LayerNormalization in a model whose opset does not have that operator yet."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(save(tmp_path, ENCODER, ENCODER_WEIGHTS, opset=11), options)
    cases = whole(tmp_path / "fused.onnx")
    assert {"ai.onnx.LayerNormalization", "com.microsoft.FusedMatMul", "com.microsoft.Gelu"} < {c.op for c in cases}
    assert not_passed(cases) == []


def test_a_quantised_model(tmp_path, whole):
    graph = """
        net (float[batch, 24] x) => (float[] y) <uint8 zero = {128}, float scale = {0.01}> {
            bytes, step, middle = DynamicQuantizeLinear(x)
            sums = MatMulInteger(bytes, packed, middle, zero)
            real = Cast<to = 1>(sums)
            small = Mul(real, step)
            again = QuantizeLinear(small, scale, zero)
            doubled = com.microsoft.QLinearAdd(again, scale, zero, again, scale, zero, scale, zero)
            y = DequantizeLinear(doubled, scale, zero)
        }"""
    cases = whole(save(tmp_path, graph, {"packed": (24, 9)}))
    assert (len(cases), shapes_of(cases, "DequantizeLinear")) == (7, [[(2, 9), (), ()]])
    assert not_passed(cases) == []


@pytest.mark.parametrize(("decodes", "new", "cached"), [(False, 5, 0), (True, 1, 5)])
def test_a_decoder_reads_a_prompt_or_adds_one_token_to_its_cache(tmp_path, whole, decodes, new, cached):
    cases = whole(save(tmp_path, DECODER, DECODER_WEIGHTS), decodes=decodes)
    ((query, _, _, cache, _, last, total),) = inputs_of(cases, "GroupQueryAttention")
    assert (query.shape, cache.shape) == ((2, new, 32), (2, 1, cached, 16))
    assert (last.values, total.values) == ((cached + new - 1,) * 2, (cached + new,))
    assert shapes_of(cases, "SkipLayerNormalization") == [[(2, new, 32), (2, new, 32), (32,)]]
    assert not_passed(cases) == []


def test_a_size_that_does_not_fit_is_named(tmp_path, caplog):
    cases, _ = read_onnx_model(save(tmp_path, DECODER, DECODER_WEIGHTS), "net", batch=1, length=5, sizes={"head": 8})
    assert "GroupQueryAttention" not in calls(cases)
    assert "left out 1 GroupQueryAttention for inputs that do not fit" in caplog.text
    assert "head=8" in caplog.text


def test_onnxs_resnet_is_traced_whole_and_onnx_runtime_is_right_on_its_batch_norms_and_pools(whole):
    cases = whole(RESNET)
    nodes = Counter(node.op_type for node in onnx.load(RESNET).graph.node if node.op_type != "ConstantOfShape")
    assert calls(cases) == nodes
    assert (
        not_passed([case for case in cases if "Conv" not in case.op and ("7, 7" in case.args or "Pool" in case.op)])
        == []
    )


def test_a_shape_that_follows_from_data_and_the_branch_that_is_taken(tmp_path, whole):
    graph = """
        net (int64[batch, tokens] attention_mask) => (int64[] y) <int64 nine = {9}> {
            kept = NonZero(attention_mask)
            count = Size(kept)
            many = Greater(count, nine)
            y = If(many) <then_branch = a () => (int64[] z) { z = Abs(kept) },
                          else_branch = b () => (int64[] z) { z = Neg(kept) }>
        }"""
    assert shapes_of(whole(save(tmp_path, graph)), "Abs") == [[(2, 10)]]
    assert calls(whole(save(tmp_path, graph), length=2)) == {"NonZero": 1, "Neg": 1}


def test_weights_in_a_missing_file_are_not_needed(tmp_path, whole):
    model = onnx.load(save(tmp_path, ENCODER, ENCODER_WEIGHTS, opset=11))
    onnx.save(model, tmp_path / "split.onnx", save_as_external_data=True, location="weights", size_threshold=200)
    (tmp_path / "weights").unlink()
    assert [case.id for case in whole(tmp_path / "split.onnx")] == [case.id for case in whole(tmp_path / "net.onnx")]


def test_a_loop_that_never_ends_is_stopped(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(onnx_values, "MOST_SECONDS", 0.1)
    graph = """
        net (float[3] x) => (float[] y) <bool yes = {1}> {
            last = Loop("", yes, x) <body = b (int64 i, bool go, float[3] s) => (bool on, float[3] t) {
                on = Identity(go)
                t = Neg(s)
            }>
            y = Abs(last)
        }"""
    assert read_onnx_model(save(tmp_path, graph), "net", batch=1, length=1)[0] == []
    assert "left out 1 Loop for a subgraph" in caplog.text
    assert "ran for over 0.1 s" in caplog.text


def test_losing_most_of_the_work_is_an_error_and_the_rest_is_written(tmp_path):
    graph = """
        net (float[batch, channels, height, width] x) => (float[] y) {
            a = Relu(x)
            b = Abs(a)
            c = Neg(b)
            d = acme.Mystery(c)
            y = MatMul(d, weight)
        }"""
    save(tmp_path, graph, {"weight": (7, 7)})
    done = opgauge("trace", "net.onnx", "--batch", "2", "--length", "7", "--size", "height=4", cwd=tmp_path)
    assert done.returncode == 2
    assert "left out 1 Mystery for another domain, 1 MatMul for an unknown shape" in done.stderr
    assert "the cases leave out most of its work: 2 of its 5 nodes, which use 100% of its weights" in done.stderr
    assert shapes_of(load_cases(tmp_path / "net.jsonl"), "Relu") == [[(2, 3, 4, 7)]]


def test_a_size_that_the_model_lacks_is_refused_with_those_that_it_has(tmp_path):
    with pytest.raises(OpgaugeError, match="--size height: the model's open sizes are batch, tokens"):
        read_onnx_model(save(tmp_path, ENCODER, ENCODER_WEIGHTS), "net", batch=1, length=1, sizes={"height": 1})


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not an ONNX model: it has no nodes"),
        (RESNET.read_bytes()[:5000], "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90\n", "a Git LFS pointer"),
    ],
    ids=["empty", "cut short", "pointer"],
)
def test_a_file_that_is_no_model_is_refused(tmp_path, content, cause):
    (tmp_path / "net.onnx").write_bytes(content)
    with pytest.raises(OpgaugeError, match=cause):
        read_onnx_model(tmp_path / "net.onnx", "net", batch=1, length=1)


def test_a_model_given_as_a_case_file_is_pointed_to_trace():
    with pytest.raises(OpgaugeError, match=r"record its cases with `opgauge trace .*light_resnet50\.onnx"):
        load_cases(RESNET)
