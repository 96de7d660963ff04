"""A profile gives the cases that the tracer would, and says what it lacks."""

import codecs
import gzip
import json

import pytest
import torch
from support import judge_case
from torch.profiler import ExecutionTraceObserver, profile

import opgauge as api
from opgauge.cases.readers.profiles import binding, schemas, stream
from opgauge.records.errors import OpgaugeError
from opgauge.records.kernel import Kernel


def profiled(step, folder, **options):
    observer = ExecutionTraceObserver().register_callback(str(folder / "execution.json"))
    with profile(execution_trace_observer=observer, **{"record_shapes": True} | options) as profiler:
        step()
    profiler.export_chrome_trace(str(folder / "net.pt.trace.json"))
    return folder / "net.pt.trace.json", folder / "execution.json"


def calls_in(cases):
    return {(case.op.removeprefix("aten."), case.args): case.count for case in cases}


def written(path, value):
    path.write_text(json.dumps(value))
    return path


def event(name, start, duration, *tensors, thread=1):
    args = {"Input Dims": list(tensors), "Input type": ["float"] * len(tensors)}
    return {
        "ph": "X",
        "cat": "cpu_op",
        "name": name,
        "pid": 1,
        "tid": thread,
        "ts": start,
        "dur": duration,
        "args": args,
    }


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    nn = torch.nn
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5)]
    model, images, labels = nn.Sequential(*layers), torch.randn(2, 3, 8, 8), torch.tensor([1, 4])

    def step():
        for _ in range(2):
            model.zero_grad()
            scores = model(images)
            nn.functional.cross_entropy(torch.cat([scores, scores.clamp(min=-torch.inf)], 1), labels).backward()

    with api.trace() as recording:
        step()
    return calls_in(recording.cases), *profiled(step, tmp_path_factory.mktemp("training"))


@pytest.mark.parametrize("kind", [1, 2], ids=["chrome", "execution"])
def test_a_profile_gives_the_calls_that_the_tracer_does(training, kind):
    # The tracer sees the 1 that batch norm adds to its count of batches, and a profile does not.
    expected = {(op, args.replace("i64), 1), {}", "i64), 2), {}")): count for (op, args), count in training[0].items()}
    found = calls_in(api.load_cases(training[kind]))
    assert found == expected
    assert found["addmm.default", "((T([5], f32), T([2, 36], f32), T([36, 5], f32, stride=(1, 36))), {})"] == 2


def test_aten_passes_the_cases_of_a_profile(training):
    cases = api.load_cases(training[1])
    assert {judge_case(case, Kernel(name="aten")).status for case in cases} == {"passed"}


@pytest.mark.parametrize("kind", [1, 2], ids=["chrome", "execution"])
def test_a_profile_reads_the_same_however_it_was_saved(training, kind, tmp_path):
    raw = training[kind].read_bytes()
    reordered = json.loads(raw)
    (reordered.get("traceEvents") or reordered["nodes"]).reverse()
    forms = {
        "net.pt.trace.json.gz": gzip.compress(raw),
        "net.json.gz": raw,
        "net.json": codecs.BOM_UTF8 + raw.replace(b"\n", b"\r\n"),
        "net": json.dumps(reordered, sort_keys=True).encode(),
    }
    expected = calls_in(api.load_cases(training[kind]))
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
        cases = api.load_cases(tmp_path / name)
        assert (calls_in(cases), cases[0].calls[0][0]) == (expected, "net")
    (tmp_path / "notes.json.gz").write_bytes(gzip.compress(b"{}"))
    assert calls_in(api.load_cases(tmp_path)) == {call: 3 * count for call, count in expected.items()}


def test_autocast_counts_the_product_once_in_its_own_dtype(tmp_path):
    x = torch.ones(4, 4)
    for path in profiled(torch.autocast("cpu", torch.bfloat16)(lambda: x.mm(x)), tmp_path):
        found = calls_in(api.load_cases(path))
        assert found.pop(("mm.default", "((T([4, 4], bf16), T([4, 4], bf16)), {})")) == 1
        assert [(op, count) for (op, _), count in found.items()] == [("_to_copy.default", 2)]


def test_a_notice_says_what_each_kind_of_profile_lacks(tmp_path, caplog):
    x, rows = torch.ones(3, 4, dtype=torch.float16), torch.tensor([0, 2])

    def step():
        torch.nn.functional.gelu(torch.cat([x, x]) * 0.1, approximate="tanh")[:, rows]
        torch.layer_norm(x, [4], eps=1e-12)

    chrome, execution = profiled(step, tmp_path)
    assert list(calls_in(api.load_cases(chrome))) == [
        ("cat.default", "(([T([3, 4], f16), T([3, 4], f16)],), {})"),
        ("mul.Tensor", "((T([6, 4], f16), 0.5), {})"),
        ("gelu.default", "((T([6, 4], f16),), {})"),
        ("native_layer_norm.default", "((T([3, 4], f16), [4], None, None, 1e-12), {})"),
    ]
    for words in ("2 or 0.5: mul (1)", "defaults: gelu (1)", "their shapes: cat (1)", "left out: index (1)"):
        assert words in caplog.text
    caplog.clear()
    assert list(calls_in(api.load_cases(execution)))[2:] == [
        ("gelu.default", "((T([6, 4], f16),), {'approximate': 'tanh'})"),
        ("index.Tensor", "((T([6, 4], f16), [None, T([2], i64)]), {})"),
        ("native_layer_norm.default", "((T([3, 4], f16), [4], None, None, 1e-07), {})"),
    ]
    assert "1e-7: native_layer_norm (1)" in caplog.text
    assert "left out" not in caplog.text


def test_a_profile_without_shapes_says_how_to_record_them(tmp_path):
    chrome, _ = profiled(lambda: torch.ones(2).relu(), tmp_path, record_shapes=False)
    with pytest.raises(OpgaugeError, match=r"has no shapes.*record_shapes=True"):
        api.load_cases(chrome)


def test_events_nest_by_thread_and_rounded_time(tmp_path, caplog):
    events = [
        event("aten::sin", 10, 0, [2, 2]),
        event("aten::mm", 0, 10, [2, 2], [2, 2]),
        event("aten::matmul", 0, 10.5, [2, 2], [2, 2]),
        event("aten::cos", 2, 3, [2, 2], thread=2),
        event("mine::fused", 10.5, 9),
        event("aten::tan", 11, 1, [2, 2]),
    ]
    found = calls_in(api.load_cases(written(tmp_path / "old.json", events)))
    assert [op for op, _ in found] == ["mm.default", "tan.default", "cos.default"]
    assert "taken as contiguous" in caplog.text
    assert "mine::fused (1)" in caplog.text


def test_a_call_is_left_out_if_an_old_trace_lacks_a_value_that_it_was_given(tmp_path, caplog):
    events = [event("aten::clamp", 0, 1, [2], [], []), event("aten::add", 2, 1, [2], [2], [])]
    events[0]["args"]["Input type"] = ["float", "Scalar", ""]
    events[1]["args"]["Input type"] = ["float", "float", "Scalar"]
    found = calls_in(api.load_cases(written(tmp_path / "old.json", {"traceEvents": events})))
    assert found == {("add.Tensor", "((T([2], f32), T([2], f32)), {})"): 1}
    assert "left out: clamp (1)" in caplog.text


def test_events_that_span_chunks_are_read_whole(training, monkeypatch):
    expected = api.load_cases(training[1])
    monkeypatch.setattr(stream, "_CHUNK", 97)
    assert api.load_cases(training[1]) == expected


def test_an_execution_trace_of_the_first_schema(tmp_path):
    def node(name, number, parent):
        inputs = {"inputs": [[7, 8, 0, 6, 4, "cuda:0"]], "input_shapes": [[2, 3]], "input_types": ["Tensor(float)"]}
        return {"name": name, "id": number, "parent": parent, "op_schema": f"{name}(Tensor self) -> Tensor", **inputs}

    nodes = [node("aten::neg", 9, 5), node("aten::relu", 5, 1)]
    path = written(tmp_path / "et.json", {"schema": "1.0.1", "nodes": nodes})
    assert calls_in(api.load_cases(path)) == {("relu.default", "((T([2, 3], f32),), {})"): 1}


def test_the_schemas_agree_with_the_dispatcher():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in schemas._declarations():
        for schema in schemas.overloads_of(name):
            overload = schema.op.replace("aten.", "aten::").removesuffix(".default")
            if torch._C._dispatch_has_kernel(overload):
                is_composite = has_kernel(overload, "CompositeImplicitAutograd") and not has_kernel(overload, "CPU")
                assert ("cpu" in schema.composite_on) == is_composite, overload
    for number, dtype in binding._ENUMERATIONS["ScalarType"].items():
        assert torch.ops.aten.empty([0], dtype=number).dtype == getattr(torch, dtype.torch_name)


GOOD = json.dumps({"traceEvents": [event("aten::relu", 0, 1, [2])] * 2}).encode()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.json", GOOD[:-30], "after event 1: the profile is cut short"),
        ("cut.json.gz", gzip.compress(GOOD)[:-4], "cut short"),
        ("cut.json.gz", gzip.compress(GOOD)[:12], "cut short"),
        ("a.json", GOOD.replace(b'"ts"', b'"when"'), "events 1 to 1: an event is not as PyTorch's"),
        ("a.json", GOOD.replace(b"[2]", b'["two"]'), "not as PyTorch's"),
        ("a.json", b'{"traceEvents": [{"ph": "X", "cat": "cpu_op", "name": null, "ts": 0, "dur": 1}]}', "not as"),
        ("a.json", GOOD.replace(b"[2]", b"[-2]"), "a call of aten::relu"),
        ("a.json", GOOD.replace(b"cpu_op", b"kernel"), "no calls of ATen's operators"),
        ("a.json", b'{"schema": "1", "nodes": [], "ctrl_deps": 1}', "no calls of ATen's operators"),
        ("a.json", b'[{"cat": "Session", "pid": 1, "ph": "X"}]', "ONNX Runtime profile"),
        ("a.csv.gz", gzip.compress(b"op,args"), "unpack it"),
        ("a.nsys-rep", b"\0", "Nsight Systems"),
        ("a.safetensors", b"\0", "opgauge trace"),
        ("a.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.txt", b"------  ------\n  Name    Self CPU %\n", "printed table"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(OpgaugeError, match=message):
        api.load_cases(tmp_path / name)


def test_an_endless_event_is_refused(tmp_path):
    (tmp_path / "a.json.gz").write_bytes(
        gzip.compress(b'{"traceEvents": [' + b" " * (stream.MAX_EVENT_CHARACTERS + 2**21), 1)
    )
    with pytest.raises(OpgaugeError, match="an event has over"):
        api.load_cases(tmp_path / "a.json.gz")


def test_tritonbench_rows_become_matrix_products(tmp_path, caplog):
    def rows(strides, dtype="bf16", **sizes):
        named = {"dtype": dtype, "strides": str(strides), "M": "2", "N": "3", "K": "4", **sizes}
        return [{"count": 5, "duration_ms": 0.1, "inputs": str(((), named))}]

    lists = {
        "metadata": {"tritonbench_loader": "builtin"},
        "gemm": rows([[4, 1], [1, 4]], "fp16"),
        "addmm": rows([[0, 1], [4, 1], [3, 1]], "fp32"),
        "bmm": rows([[8, 4, 1], [0, 3, 1]], B="6"),
        "aten.relu.default": [{"count": 2.0, "inputs": "((T([7], f16),), {})"}],
        "jagged_sum": rows([]),
    }
    assert calls_in(api.load_cases(written(tmp_path / "shapes.json", lists))) == {
        ("mm.default", "((T([2, 4], f16), T([4, 3], f16, stride=(1, 4))), {})"): 5,
        ("addmm.default", "((T([2, 3], f32, stride=(0, 1)), T([2, 4], f32), T([4, 3], f32)), {})"): 5,
        ("bmm.default", "((T([6, 2, 4], bf16), T([6, 4, 3], bf16, stride=(0, 3, 1))), {})"): 5,
        ("relu.default", "((T([7], f16),), {})"): 2,
    }
    assert "jagged_sum" in caplog.text
    (tmp_path / "pasted.json").write_text(f"```json\n{json.dumps(lists)}\n```")
    assert len(api.load_cases(tmp_path / "pasted.json")) == 4
    for bad, message in (
        ({"bmm": rows([[8, 4, 1], [0, 3, 1]])}, "line 1: the inputs of bmm lack 'B'"),
        ({"gemm": rows([[4, 1]])}, "strides of 2 tensors"),
        ({"gemm": rows([[4, 1], [3, 1]], 16)}, "unknown dtype"),
        ({"jagged_sum": rows([])}, "not for an ATen operator"),
    ):
        with pytest.raises(OpgaugeError, match=message):
            api.load_cases(written(tmp_path / "shapes.json", bad))
