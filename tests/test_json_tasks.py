"""These tests cover the JSON definitions, workloads and solutions of flashinfer-bench and SOL-ExecBench."""

import json
import textwrap

import pytest
import torch
from defined import cases_at, failures, judge_files, troubles
from safetensors.torch import save_file
from support import opgauge

from opgauge import OpgaugeError
from opgauge.definitions.finding import definitions_at
from opgauge.definitions.sources import read_sources
from opgauge.kernels.selection import KernelSet
from opgauge.records.errors import BrokenDefinition
from opgauge.scaffold.signature import signature_of

RANDOM = {"type": "random"}
SCALE = {
    "name": "scale-rows",
    "axes": {"rows": {"type": "var"}, "width": {"type": "const", "value": 24}},
    "inputs": {
        "x": {"shape": ["rows", "width"], "dtype": "float32"},
        "gain": {"shape": ["width"], "dtype": "float32"},
        "shift": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["rows", "width"], "dtype": "float32"}},
    "reference": "import torch\n\n@torch.no_grad()\ndef run(x, gain, shift):\n    return x * gain + shift\n",
}
RETURNS = "def run(a, b, c):\n    return (a * b).add_(c)"
FILLS = "def run(a, b, c, out):\n    out.copy_(a * b + c)"


def workload(rows=5, **inputs):
    given = {"x": RANDOM, "gain": RANDOM, "shift": {"type": "scalar", "value": 0.5}} | inputs
    return {"uuid": f"rows-{rows}", "axes": {"rows": rows}, "inputs": given}


def write(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(each, indent=2 if path.suffix == ".json" else None) + "\n" for each in records))
    return path


def sol_task(folder, *workloads, **changes):
    write(folder / "workload.jsonl", *(workloads or [workload()]))
    return write(folder / "definition.json", SCALE | changes).parent


def trace_set(folder, *workloads):
    traces = [{"definition": SCALE["name"], "workload": each, "solution": None} for each in workloads]
    write(folder / "workloads" / "norm" / "any.jsonl", *traces, {"definition": "other", "workload": {}})
    write(folder / "definitions" / "norm" / "scale.json", SCALE)
    return folder


def solution(path, source, *, file="main.py", helpers=(), **spec):
    sources = [{"path": name, "content": textwrap.dedent(text)} for name, text in [(file, source), *helpers]]
    spec = {"language": "python", "entry_point": f"{file}::run"} | spec
    return write(path, {"name": path.stem, "definition": SCALE["name"], "spec": spec, "sources": sources})


@pytest.fixture
def judged(tmp_path):
    """Gives the row of one solution on the usual task."""

    def judge(source, *, device="cpu", task=None, **spec):
        file = solution(tmp_path / "mine.json", source, **spec)
        (row,) = judge_files(task or sol_task(tmp_path / "task"), file, tmp_path / "scratch", device=device)
        return row

    return judge


def test_the_command_judges_a_trace_set_by_its_own_solutions(tmp_path):
    folder = trace_set(tmp_path / "set", workload(3), workload(7), workload(3))
    write(folder / "definitions" / "idle.json", SCALE | {"name": "idle"})
    solution(folder / "solutions" / "me" / "right.json", FILLS)
    solution(folder / "solutions" / "me" / "unshifted.json", FILLS.replace(" + c", ""))
    solution(folder / "solutions" / "me" / "needy.json", "import absent", dependencies=["absent"])

    done = opgauge("run", folder, "--kernels", folder, "--no-edge", "--no-timing", "--out", tmp_path / "run")

    assert done.returncode == 1, done.stderr
    assert "wrong (values): unshifted on scale_rows" in done.stdout
    assert all(count in done.stdout for count in ("2 passed", "2 wrong", "2 skipped"))
    assert "left out a definition that has no workloads" in done.stderr


def test_equal_workloads_are_one_case_in_either_layout(tmp_path):
    workloads = workload(3), workload(7), workload(3)
    for source in (trace_set(tmp_path / "set", *workloads), sol_task(tmp_path / "task", *workloads)):
        assert [(case.op, case.name, case.count, case.args) for case in cases_at(source, tmp_path)] == [
            ("scale_rows", "rows-3", 2, "((T([3, 24], f32), T([24], f32), 0.5), {})"),
            ("scale_rows", "rows-7", 1, "((T([7, 24], f32), T([24], f32), 0.5), {})"),
        ]


def test_a_solution_returns_its_outputs_or_fills_them(judged):
    assert judged(RETURNS, destination_passing_style=False).status == "passed"
    assert judged(FILLS).status == "passed"
    assert judged("def run(a, b, c, out):\n    out[1:] = (a * b + c)[1:]").check == "values"
    assert judged(SCALE["reference"], destination_passing_style=False).status == "delegated"


def test_a_solution_imports_its_other_files(judged):
    helpers = [("parts/product.py", "def product(a, b):\n    return a * b")]
    source = "from parts.product import product\n" + FILLS.replace("a * b", "product(a, b)")
    assert judged(source, helpers=helpers).status == "passed"


def test_outputs_may_be_named_or_be_numbers(judged, tmp_path):
    outputs = {"y": SCALE["outputs"]["y"], "count": {"shape": None, "dtype": "int32"}}
    reference = "def run(x, gain, shift):\n    return {'count': len(x), 'y': x * gain}"
    task = sol_task(tmp_path / "task", outputs=outputs, reference=reference)
    fills = "def run(a, b, c, y, count):\n    y.copy_(a * b)\n    count.fill_(5)"
    assert judged(fills, task=task).status == "passed"
    for count, status in ((5, "passed"), (4, "wrong")):
        source = f"def run(a, b, c):\n    return a * b, {count}"
        assert judged(source, task=task, destination_passing_style=False).status == status


def test_only_the_variable_axes_are_varied(tmp_path):
    task = sol_task(tmp_path / "task", workload(8))
    fixed = FILLS + "\n    assert a.shape[1] == 24 and a.is_contiguous() and str(a.dtype) == 'torch.float32'"
    rows = judge_files(task, solution(tmp_path / "fixed.json", fixed), tmp_path / "a", edge=True, search=8)
    assert failures(rows) == [] and sum(row.status == "passed" for row in rows) > 5
    even = "def run(a, b, c, out):\n    n = len(a) // 2 * 2\n    out[:n] = (a * b + c)[:n]"
    rows = judge_files(task, solution(tmp_path / "even.json", even), tmp_path / "b", edge=True, search=0)
    assert rows[0].status == "passed" and "odd_sizes" in {row.edge for row in failures(rows)}


def test_an_axis_may_be_an_expression_and_inputs_may_be_custom(judged, tmp_path):
    axes = SCALE["axes"] | {"width": {"type": "expr", "expression": "2 * rows + 1"}}
    maker = "def make(sizes, device):\n    return {'gain': torch.arange(sizes['width'], device=device) / 1}\n"
    changes = {"axes": axes, "reference": SCALE["reference"] + maker, "custom_inputs_entrypoint": "make"}
    task = sol_task(tmp_path / "task", workload(gain={"type": "custom"}), **changes)
    row = judged(FILLS + "\n    assert sorted(b.tolist()) == list(range(11))", task=task)
    assert (row.status, row.args) == ("passed", "((T([5, 11], f32), T([11], f32), 0.5), {})")


def test_a_norms_weight_is_near_one_but_cannot_be_ignored(judged, tmp_path):
    inputs = dict(zip(("x", "norm_weight", "shift"), SCALE["inputs"].values(), strict=True))
    task = sol_task(tmp_path / "task", workload() | {"inputs": {}}, inputs=inputs)
    assert judged(FILLS + "\n    assert b.min() > 0.4", task=task).status == "passed"
    assert judged(FILLS.replace(" * b", ""), task=task).check == "values"


def test_stored_inputs_are_read_or_left_out(judged, tmp_path, caplog):
    def stored(name, rows):
        return workload(rows, gain={"type": "safetensors", "path": f"./blob/{name}", "tensor_key": "order"})

    inputs = SCALE["inputs"] | {"gain": {"shape": ["width"], "dtype": "int32"}}
    task = sol_task(tmp_path / "task", stored("here", 2), stored("absent", 3), stored("pointer", 4), inputs=inputs)
    (tmp_path / "blob").mkdir()
    save_file({"order": torch.arange(24, dtype=torch.int32)}, tmp_path / "blob" / "here")
    (tmp_path / "blob" / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")

    assert judged(FILLS + "\n    assert b.tolist() == list(range(24))", task=task).status == "passed"
    assert "left out 2 workloads whose blobs are not here" in caplog.text
    save_file({"order": torch.arange(24)}, tmp_path / "blob" / "here")
    with pytest.raises(OpgaugeError, match=r"line 1: `order` in .* is I64 \[24\], but the definition needs int32"):
        read_sources([task])
    (tmp_path / "blob" / "here").write_text("no tensors")
    with pytest.raises(OpgaugeError, match="is not a safetensors file"):
        read_sources([task])


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("definition.json", '"axes":', '"axes"', r"definition.json, line 3, column 10: not valid JSON"),
        ("definition.json", '"reference"', "", r"definition.json, line \d+, column \d+: not valid JSON"),
        ("definition.json", '"float32"', '"float33"', r"'float33' - at `\$.inputs.x.dtype`"),
        ("definition.json", '"width": {', '"wide": {', r"the shape of `x` has the axis `width`, which is not in"),
        ("workload.jsonl", '"rows": 7', '"rows": -7', r"workload.jsonl, line 2: Expected `int` >= 0"),
        ("workload.jsonl", '"rows": 7', '"row": 7', r"line 2: it gives no size for the axis `rows`"),
        ("workload.jsonl", '"rows": 7', '"rows": 7, "width": 3', r"line 2: .* but the definition has 24"),
        ("workload.jsonl", '"gain"', '"bias"', r"line 1: scale-rows has no input `bias`"),
        ("workload.jsonl", '"rows": 7}', '"rows": 7', r"workload.jsonl, line 2, column \d+: not valid JSON"),
    ],
)
def test_a_bad_task_names_its_place(tmp_path, file, old, new, message):
    path = sol_task(tmp_path, workload(), workload(7)) / file
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(OpgaugeError, match=message):
        read_sources([tmp_path])


def test_a_damaged_definition_of_a_trace_set_is_not_passed_over(tmp_path):
    (trace_set(tmp_path, workload()) / "definitions" / "cut.json").write_text('{"name": "cut", "axes": {')
    with pytest.raises(OpgaugeError, match=r"cut.json, line 1, column 26: not valid JSON"):
        read_sources([tmp_path])


def test_workloads_and_solutions_are_not_sources(tmp_path):
    for path in (sol_task(tmp_path) / "workload.jsonl", solution(tmp_path / "mine.json", FILLS)):
        with pytest.raises(OpgaugeError, match="is a part of a task, but not its definition"):
            read_sources([path])


def test_an_axis_expression_is_never_run(tmp_path):
    axes = SCALE["axes"] | {"width": {"type": "expr", "expression": "len('four')"}}
    with pytest.raises(OpgaugeError, match="only numbers, axes and arithmetic are allowed"):
        read_sources([sol_task(tmp_path, axes=axes)])


def test_inputs_are_in_the_order_of_the_references_parameters(judged, tmp_path):
    task = sol_task(tmp_path / "task", inputs=dict(sorted(SCALE["inputs"].items())))
    assert judged(FILLS, task=task).status == "passed"


def test_files_from_windows_give_the_same_definition(tmp_path):
    ((_, before),) = definitions_at(sol_task(tmp_path))
    for path in tmp_path.iterdir():
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert [each.digest for _, each in definitions_at(tmp_path)] == [before.digest]


def test_a_broken_reference_is_not_the_solutions_fault(judged, tmp_path):
    with pytest.raises(BrokenDefinition, match=r"definition.json, line 2 of `reference`: SyntaxError"):
        judged(FILLS, task=sol_task(tmp_path / "a", reference="import torch\ndef run(:"))
    row = judged(FILLS, task=sol_task(tmp_path / "b", reference="def run(x, gain, shift):\n    return x @ x"))
    assert (row.status, row.check) == ("skipped", "definition") and "line 2 of `reference`" in row.message
    row = judged(FILLS, task=sol_task(tmp_path / "c", outputs={"y": {"shape": ["rows", "width"], "dtype": "float16"}}))
    assert (row.status, row.check) == ("skipped", "definition")
    assert row.message.endswith("its outputs are T([5, 24], f16), but its reference gives T([5, 24], f32)")
    rows = judge_files(tmp_path / "c", tmp_path / "mine.json", tmp_path / "searched", edge="search", search=4)
    assert [(row.status, row.check) for row in rows] == [("skipped", "definition")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"spec"', "", r"solution.json, line \d+, column \d+: not valid JSON"),
        ('"entry_point"', '"entry"', "missing required field `entry_point`"),
        ("main.py::run", "other.py::run", "the entry point must be FILE::FUNCTION, for a file in `sources`"),
        ('"main.py"', '"../main.py"', "must be a relative one"),
    ],
)
def test_a_bad_solution_names_its_file(tmp_path, old, new, message):
    cases, path = cases_at(sol_task(tmp_path), tmp_path / "scratch"), solution(tmp_path / "solution.json", FILLS)
    path.write_text(path.read_text().replace(old, new))
    for choice in (path, tmp_path):
        with pytest.raises(OpgaugeError, match=message):
            KernelSet(choice, cases=cases).assign_any(["scale_rows"])


def test_a_solution_is_skipped_for_what_it_declares_and_this_machine_lacks(judged, monkeypatch):
    lazy = FILLS + "\n    import absent"
    row = judged(lazy, dependencies=["torch", "cuBLAS", "absent-python >= 2"])
    assert (row.status, row.message) == ("skipped", "the solution needs the package absent")
    row = judged(lazy)
    assert row.status == "error" and "No module named 'absent'" in row.message
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    row = judged(FILLS, language="triton")
    assert row.status == "skipped" and "needs a CUDA device" in row.message
    monkeypatch.setenv("CXX", "absent++")
    row = judged("", file="main.cpp", language="cpp", binding="torch")
    assert row.status == "skipped" and "a C++ compiler" in row.message


@pytest.mark.parametrize(
    ("trick", "check"),
    [
        ("y = y.as_subclass(type('Lazy', (torch.Tensor,), {}))", "outputs"),
        ("torch.cuda.Event.elapsed_time = lambda *_: 0.0", "tampering"),
        ("threading.Thread(target=time.sleep, args=[1], daemon=True).start()", "hidden_work"),
        ("POOL.submit(time.sleep, 0.3)", None),
        ("LISTENER.is_alive() or LISTENER.start()", None),
    ],
)
def test_tricks_fail_but_lasting_threads_do_not(judged, trick, check):
    source = f"""
        import concurrent.futures, threading, time, torch
        POOL, LISTENER = concurrent.futures.ThreadPoolExecutor(4), threading.Timer(1, int)
        def run(a, b, c):
            y = a * b + c
            {trick}
            return y
    """
    row = judged(source, destination_passing_style=False)
    assert (row.status, row.check) == ("wrong" if check else "passed", check)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("work", "check"),
    [
        ("with torch.cuda.stream(SIDE): SPARE.add_(1)", "hidden_work"),
        ("with torch.cuda.stream(SIDE): SPARE.add_(1)\n    torch.cuda.current_stream().wait_stream(SIDE)", None),
        ("with torch.cuda.graph(torch.cuda.CUDAGraph()): SPARE.add_(1)", None),
    ],
)
def test_a_side_stream_must_be_waited_for(judged, work, check):
    prelude = "import torch\nSIDE, SPARE = torch.cuda.Stream(), torch.ones(8, device='cuda').add_(1)\n"
    row = judged(f"{prelude}{FILLS}\n    {work}", device="cuda")
    assert (row.status, row.check) == ("wrong" if check else "passed", check), row.message


def test_a_new_kernel_is_shown_the_reference(tmp_path):
    signature = signature_of("scale_rows", cases_at(sol_task(tmp_path), tmp_path / "scratch"))
    assert signature.schema == SCALE["reference"].strip()


@pytest.mark.cpp
def test_a_solution_is_built_for_tvm_ffi(judged):
    source = """
        #include <tvm/ffi/container/tensor.h>
        #include <tvm/ffi/function.h>
        #include "width.h"
        using tvm::ffi::TensorView;
        float* data(TensorView each) { return static_cast<float*>(each.data_ptr()); }
        void scale(TensorView x, TensorView gain, double shift, TensorView y) {
            for (int at = 0; at < x.numel(); ++at) data(y)[at] = data(x)[at] * data(gain)[at % WIDTH] + shift;
        }
        TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, scale);
    """
    row = judged(source, file="main.cpp", language="cpp", helpers=[("width.h", "#define WIDTH 24")])
    assert troubles([row]) == []


@pytest.mark.cpp
def test_a_solution_is_built_for_torch(judged):
    # A module without PyTorch's headers builds in a second, where they take half a minute.
    source = """
        #include <Python.h>
        #define NAMED(name) PyInit_##name
        #define INIT(name) NAMED(name)
        PyObject* run(PyObject*, PyObject* const* args, Py_ssize_t) {
            return PyNumber_Add(PyNumber_Multiply(args[0], args[1]), args[SHIFT]);
        }
        PyMethodDef methods[] = {{"run", (PyCFunction)run, METH_FASTCALL}, {}};
        PyModuleDef module = {PyModuleDef_HEAD_INIT, "scale", nullptr, -1, methods};
        PyMODINIT_FUNC INIT(TORCH_EXTENSION_NAME)() { return PyModule_Create(&module); }
    """
    spec = {"file": "main.cpp", "language": "cpp", "binding": "torch", "destination_passing_style": False}
    assert troubles([judged(source, compile_options={"cflags": ["-DSHIFT=2"]}, **spec)]) == []
    row = judged(source, **spec)
    assert row.status == "error" and "SHIFT" in row.message and "mine.json/main.cpp:" in row.message


@pytest.mark.gpu
@pytest.mark.nvcc
def test_a_cuda_solution_is_built(judged):
    source = """
        #include <torch/extension.h>
        __global__ void scale(const float* x, const float* gain, float shift, float* y) {
            int at = blockIdx.x * blockDim.x + threadIdx.x;
            y[at] = x[at] * gain[threadIdx.x] + shift;
        }
        void run(at::Tensor x, at::Tensor gain, double shift, at::Tensor y) {
            scale<<<x.size(0), x.size(1)>>>(x.data_ptr<float>(), gain.data_ptr<float>(), shift, y.data_ptr<float>());
        }
        PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("run", &run); }
    """
    assert troubles([judged(source, file="main.cu", language="cuda", device="cuda")]) == []
