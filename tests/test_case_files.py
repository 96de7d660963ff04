import json

import pyarrow
import pyarrow.parquet
import pytest

from opgauge import OpgaugeError, load_cases
from opgauge.cases.readers.webgpu.metric import evaluate_metric

RELU = "((T([2, 3], f16),), {})"
ADD = "((T([4], f32), 2), {'alpha': 1})"
TRACE = f"Operator: aten.relu.default\ncnt: 5, {RELU}\nOperator: aten.add.Tensor\ncnt: 2, {ADD}\n"
BOTH = [("aten.relu.default", RELU), ("aten.add.Tensor", ADD)]


def bench(**changes):
    ports = {
        "initial_state": {"dtype": "float32", "shape": [4]},
        "scan_input": {"dtype": "float32", "shape": [9, 4], "dist": "normal", "seed": 3, "scale": 0.5},
    }
    metrics = [{"type": "bandwidth", "value": "8 * numel(shapes.scan_input)"}]
    case = {"name": "small", "preset": "smoke", "attrs": {"reverse": 1}, "inputs": ports}
    return {
        "op": "ai.onnx.Scan",
        "cases": [case | {"bench": {"primary": True, "metrics": metrics}} | changes],
    }


def load(tmp_path, text, name="cases.txt", **filters):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_cases(tmp_path / name, **filters)


@pytest.mark.parametrize(
    "text",
    [
        TRACE,
        "\ufeff" + TRACE.replace("\n", "\r\n"),
        "My model's operators\n\n" + TRACE.replace("\n", "  \n\n") + "# the end",
        TRACE.replace("Operator:", "OPERATOR :").replace("cnt: ", "  Cnt:").replace("relu.default", "relu"),
        f"Datasets:\nargs\n19\naten.relu.default\nm\n{RELU}\n\naten.add.Tensor\nm\n{ADD}\nNext page",
        f"op | model | args |\n|---|---|---|\n| aten.relu.default | m | {RELU} |\naten.add.Tensor | m | {ADD} |",
        f"{RELU}\tm\taten.relu.default\n{ADD}\tm\taten.add.Tensor\n",
    ],
)
def test_text_as_people_save_it(tmp_path, text):
    assert [(case.op, case.args) for case in load(tmp_path, text)] == BOTH


def test_a_trace_is_named_for_its_family_and_file(tmp_path):
    load(tmp_path, TRACE, "hf_train/Bert_training.txt")
    load(tmp_path, TRACE, "mine.txt")
    relu, _ = load_cases(tmp_path, tmp_path / "mine.txt")
    assert (relu.models, relu.count) == (["HuggingFace/Bert", "mine"], 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TRACE + "cnt: 1, ((T([2], f61),), {})\n", "line 5: unknown dtype or name 'f61'"),
        (TRACE + "cnt: many, ((), {})\n", "line 5: expected `Operator: NAME` or `cnt"),
        (f"\ncnt: 1, {RELU}\n", "line 2: a case comes before any `Operator:`"),
        ("Operator: rm -rf\n", "line 1: .* is not an operator's name"),
        (
            f"aten.relu.default\nm\naten.add.Tensor\nm\n{ADD}",
            "line 1: the row of aten.relu.default has no arg",
        ),
        (f"aten.relu.default\nm\n{RELU}\nm\n{ADD}", "line 5: these arguments have no operator"),
        (f"aten.relu.default | m | {RELU[:-5]}...", "line 1: cannot parse"),
        ("aten.relu.default\nm\n", "line 1: the row of aten.relu.default has no arguments"),
        ('{\n"cases": [\n{"name": }\n]}', "line 3: not valid JSON"),
        ('{"op": "ai.onnx.Scan", "cases": [\n\n{"name": "x"}]}', "line 3: case 'x': .*`inputs`"),
        (TRACE.encode() + b"\xff\n", "line 5: not UTF-8"),
    ],
)
def test_a_bad_file_names_itself_the_line_and_the_cause(tmp_path, text, message):
    with pytest.raises(OpgaugeError, match=f"cases.txt, {message}"):
        load(tmp_path, text)


@pytest.mark.parametrize(("name", "text"), [("a.txt", ""), ("a.txt", "just words"), ("a.parquet", "PAR1 no")])
def test_a_file_without_cases_is_refused(tmp_path, name, text):
    with pytest.raises(OpgaugeError, match=f"{name}: (no cases|not a readable Parquet)"):
        load(tmp_path, text, name)


def test_parquet_leaves_out_synthetic_rows_and_says_so(tmp_path, caplog):
    columns = {
        "ARGS": [RELU, ADD],
        "Op_Name": [op for op, _ in BOTH],
        "count": [3, 0],
        "is_synthetic": [False, True],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    assert [(case.args, case.count) for case in load_cases(tmp_path)] == [(RELU, 3)]
    assert "left out 1 synthetic" in caplog.text
    assert [case.count for case in load_cases(tmp_path, synthetic=True)] == [3, 0]


def test_parquet_names_a_bad_row(tmp_path):
    table = pyarrow.table({"op_name": ["aten.relu.default"] * 2, "args": [RELU, None]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(OpgaugeError, match=r"a.parquet, row 2: .*`args`"):
        load_cases(tmp_path)


def test_bench_json_keeps_what_it_says_of_a_case(tmp_path):
    (case,) = load(tmp_path, json.dumps(bench()), "bench.json")
    assert case.args == "((T([4], f32), T([9, 4], f32, seed=3, scale=0.5)), {'reverse': 1})"
    assert (case.name, case.preset, case.primary, case.metric_bytes) == ("small", "smoke", True, 288)


def test_bench_json_in_any_key_order_or_amid_a_page(tmp_path):
    (clean,) = load(tmp_path, json.dumps(bench()), "bench.json")
    turned = bench(inputs=dict(reversed(bench()["cases"][0]["inputs"].items())))
    (copied,) = load(tmp_path, f"File size: 1 kB\nabc | 1 2 3 | {json.dumps(turned, indent=1)}\n|")
    (unnamed,) = load(tmp_path, json.dumps({"cases": bench()["cases"]}), "ai.onnx.Scan/build/bench.json")
    assert clean.id == copied.id == unnamed.id


@pytest.mark.parametrize("spelling", [0, 0.0, "0", False, "false"])
def test_an_attribute_is_one_value_however_it_is_typed(tmp_path, spelling):
    (case,) = load(tmp_path, json.dumps(bench(attrs={"reverse": spelling})), "bench.json")
    assert case.args.endswith("{'reverse': 0})")


def test_bench_json_names_what_is_unsupported(tmp_path, caplog):
    load(
        tmp_path,
        json.dumps(bench(colour=1, bench={"metrics": [{"type": "joules", "value": "1"}]})),
        "b.json",
    )
    assert "unsupported: colour, metric joules" in caplog.text
    odd = bench()
    odd["cases"][0]["inputs"]["scan_input"]["dist"] = "zipf"
    with pytest.raises(OpgaugeError, match="'zipf' is unsupported"):
        load(tmp_path, json.dumps(odd), "b.json")


def test_metric_expressions():
    text = "ceilDiv(dim(shapes.x, -1), 4) * pow(2, attrs.n) + max(1, floor(7 / 2)) - numel(shapes.x) % 4"
    assert evaluate_metric(text, {"x": [3, 9]}, {"n": 3}) == 3 * 8 + 3 - 3


@pytest.mark.parametrize("text", ["pow(9, pow(9, 9))", "9**9", "open('x')", "1 / 0", "numel(shapes.y)", "'a' * 9"])
def test_metric_expressions_are_not_code(text):
    with pytest.raises(ValueError, match="metric"):
        evaluate_metric(text, {"x": [3]}, {})


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-7 % 4", -3),
        (".5 * 2. + 1.25e2", 126),
        ("attrs.values + shapes.x[1]", 11),
        ("2 if attrs.values > 1 else 3", 2),
    ],
)
def test_metric_expressions_are_as_their_authors_mean_them(text, value):
    assert evaluate_metric(text, {"x": [3, 9]}, {"values": 2}) == value


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("numel(shapes.y)", "there is no 'y'"),
        ("absent", "'absent' is undefined"),
        ("[1] * 999999999999", "expected a number"),
        ("numel(['a', 999999999999])", "expected a number"),
        ("'%999999999999d' % 1", "expected a number"),
        ("'a' | center(999999999999)", "No filter named 'center'"),
        ("'a'.center(999999999999)", "there is no 'center'"),
        ("numel.__globals__", "there is no '__globals__'"),
        ("range(9)", "'range' is undefined"),
        ("lipsum(999999999)", "'lipsum' is undefined"),
        ("1 }}{% for x in shapes.x %}{% endfor %}{{ 1", "chunk after expression"),
        ("1e20 * 1e20 / 1e20", "beyond 1e\\+30"),
        ("(" * 400 + "1" + ")" * 400, "nested too deeply"),
        ("1+" * 600 + "1", "the limit is 1,000"),
        ("shapes.x", "expected a number"),
    ],
)
def test_a_metric_expression_reaches_nothing_and_stays_small(text, cause):
    with pytest.raises(ValueError, match=f"metric .*{cause}"):
        evaluate_metric(text, {"x": [3]}, {})


def test_a_line_is_found_past_braces_in_strings_and_nested_objects(tmp_path):
    good = json.dumps(bench(name='}{"{\\', note=float("nan"))["cases"][0], indent=1)
    text = f'Title\n{{"op": "ai.onnx.Scan", "cases": [{good},\n{{"name": "x", "attrs": {{\n}}}}]}}'
    with pytest.raises(OpgaugeError, match=f"line {len(good.splitlines()) + 2}: case 'x'"):
        load(tmp_path, text, "bench.json")


def test_the_suffix_chooses_the_reader(tmp_path):
    """The title alone would pass for the start of a trace."""
    title, record = "Operator: relu\n", json.dumps({"op": "aten.relu", "args": RELU})
    for name, text in [("a.jsonl", record), ("a.json", f"[{record}]"), ("a.tsv", f"op\targs\naten.relu\t{RELU}")]:
        assert [case.args for case in load(tmp_path, title + text, name)] == [RELU]


@pytest.mark.parametrize("name", ["a.md", "a.csv", "a.json", "a.log"])
def test_a_file_with_nothing_of_its_suffixes_format_is_read_like_a_txt(tmp_path, name):
    for text in (TRACE, f"{RELU}\tm\taten.relu.default\n{ADD}\tm\taten.add.Tensor\n"):
        assert [(case.op, case.args) for case in load(tmp_path, text, name)] == BOTH


def test_every_format_of_the_corpus_gives_the_same_cases(data):
    def facts(source, *names):
        return {case.id: [getattr(case, name) for name in names] for case in load_cases(data / source)}

    traces = facts("traces", "op", "count", "models")
    assert (len(traces), len({op for op, _, _ in traces.values()})) == (18208, 179)
    assert facts("hub", "op", "count", "models") == traces
    assert facts("hub/backend_bench_problems.parquet").keys() == traces.keys()
    assert facts("hub/operator_input_models_mapping.parquet").keys() == traces.keys()
    scan = ("name", "preset", "primary", "metric_bytes")
    assert facts("pages/scan_bench.txt", *scan) == facts("webgpu/ai.onnx.Scan.bench.json", *scan)
    assert len(facts("pages").keys() & traces.keys()) == 331
    assert facts("pages", "models") == {case.id: [case.models] for case in load_cases("starter")}
