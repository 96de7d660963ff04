"""The bundled kernels, judged by opgauge itself."""

import importlib
import json
import re
import shutil
from itertools import groupby

import pytest
import torch
from support import DATA, THOROUGH, json_rows, opgauge, write_trace

from opgauge import load_cases
from opgauge.cases.sources import FUSED_FOLDER
from opgauge.kernels.directory import LIBRARY

ON_A_GPU_ONLY = re.compile("wgsl|cudnn")
INTERPRETER = {"TRITON_INTERPRET": "1"}
LOG_LAUNCHES = """
import json

def _logged(self, *first, call=Launch.__call__):
    arguments = dict(zip(self._kernel.arg_names, (*first, *self._last), strict=True))
    with open({log!r}, "a") as log:
        print(json.dumps(arguments | dict(kernel=self._kernel.fn.__name__), default=lambda _: "given"), file=log)
    call(self, *first)

Launch.__call__ = _logged
"""


def is_clean(row):
    """Outside training, ATen's batch norm on a GPU gives a channels-last image a contiguous gradient. Ours does not."""
    keeps_layout = row["op"] == "aten.native_batch_norm_backward.default" and list(row["warnings"]) == ["strides"]
    if row["status"] == "declined" and "left to ATen" in row["message"]:
        return row["edge"] is not None
    if row["status"] == "declined":
        is_documented = "dtype" in row["cause"] or "is longer than 16,384" in row["message"]
        return (row["edge"] or "").startswith("search") and is_documented
    # A float32 convolution follows cuDNN's flag, which allows TF32 by default.
    follows_flag = "convolution" in row["op"] and "f32" in row["args"] and list(row["warnings"]) == ["tf32"]
    return row["status"] == "passed" and (row["edge"] or not row["warnings"] or keeps_layout or follows_flag)


def passes(folder, *arguments, env=None):
    done = opgauge("run", *arguments, "--no-timing", "--out", folder / "run", env=env)
    rows = json_rows("results", folder / "run")
    trouble = [f"{row['kernel']} {row['edge']} {row['args']}: {row['message']}" for row in rows if not is_clean(row)]
    assert not trouble, "\n".join(trouble)
    assert done.returncode == 0, done.stderr
    return [row["kernel"] for row in rows if row["edge"] is None]


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), flags=re.MULTILINE)
    assert count == 1, f"{path.name} has {count} matches for {pattern}"
    path.write_text(text)


def zeroed(constant, file=None):
    """An edit of a constant, in a helper's file or else in the kernel's own."""
    return file, rf"^{constant} = .*", f"{constant} = 0"


def test_pytorch_references_on_the_small_starter_cases(tmp_path):
    kernels = passes(tmp_path, "--device", "cpu", "--max-bytes", "2MB", *([] if THOROUGH else ["--search", 32]))
    assert len(kernels) == len(load_cases(max_bytes="2MB"))
    assert not [name for name in kernels if name.endswith("_triton")]


def test_triton_kernels_and_pytorch_references_on_awkward_layouts_in_the_interpreter(tmp_path):
    copy = shutil.copytree(LIBRARY, tmp_path / "k", ignore=shutil.ignore_patterns("*_wgsl*"))
    # The interpreter is too slow for the search, which the GPU's test runs.
    options = ("--kernels", copy, "--device", "cpu", *(["--search", 0] if THOROUGH else ["--no-edge"]))
    cases = sorted(load_cases(DATA / "layouts.txt"), key=lambda case: (case.op, case.nbytes))
    smaller = [case for _, own in groupby(cases, lambda case: case.op) for case in list(own)[:4]]
    options += () if THOROUGH else tuple(f"--case={case.id}" for case in smaller)
    kernels = passes(tmp_path, DATA / "layouts.txt", *options, env=INTERPRETER)
    files = [
        path
        for path in LIBRARY.glob("*/*_implementation_*.py")
        if not (FUSED_FOLDER / f"{path.parent.name}.py").exists()
    ]
    assert set(kernels) == {path.stem for path in files if not ON_A_GPU_ONLY.search(path.stem)}


@pytest.mark.parametrize(
    ("folder", "op", "edits", "kernels", "is_on_path", "args"),
    [
        (
            "embedding_dense_backward",
            "aten.embedding_dense_backward.default",
            [zeroed("MANY_INDICES"), zeroed("SEARCH_LIMIT", "_embedding/lane_search.py")],
            {"_embedding_backward"},
            lambda launch: launch["order"] is not None,
            [
                "((T([60, 9], f32), T([60], i64), 5, 1, True), {})",
                "((T([12, 4], f16), T([12], i32), 70, -1, False), {})",
            ],
        ),
        (
            "ai__onnx__Scan",
            "ai.onnx.Scan",
            [(None, r"^def _plan\(.*", r"\g<0>\n    return _Plan(64, 2, 2, 1)")],
            {"_scan"},
            lambda launch: 0 < 2 * launch["WINDOW"] * launch["GROUPS"] * launch["RUN"] < launch["steps"],
            ["((T([70], f32), T([90, 70], f32)), {})", "((T([3], f32), T([65, 3], f32)), {'reverse': 1})"],
        ),
        (
            "embedding_dense_backward",
            "aten.embedding_dense_backward.default",
            [zeroed("FEW_ROWS")],
            {"_mark", "_marked_rows"},
            lambda launch: launch["workspace"] is not None,
            [
                "((T([60, 9], f32), T([60], i64), 25, 1, False), {})",
                "((T([12, 4], f16), T([12], i32), 70, -1, False), {})",
            ],
        ),
        (
            "native_layer_norm_backward",
            "aten.native_layer_norm_backward.default",
            [zeroed("CACHED_SHARE")],
            {"_persistent_rows", "_add_partial_sums"},
            lambda launch: any(launch["sums"]),
            [
                f"((T([{rows}, 24], f32), T([{rows}, 24], f32), [24], T([{rows}, 1], f32), T([{rows}, 1], f32), "
                f"T([24], f32), T([24], f32), {mask}), {{}})"
                for rows, mask in ((70, [True, True, True]), (3, [False, False, True]))
            ],
        ),
    ],
    ids=["sorted indices", "several windows", "marked rows", "persistent blocks"],
)
@pytest.mark.thorough
def test_paths_for_large_cases_in_the_interpreter(tmp_path, folder, op, edits, kernels, is_on_path, args):
    """The interpreter is too slow for large cases, so a copy of the library is edited to treat small ones alike."""
    library, log = shutil.copytree(LIBRARY, tmp_path / "k"), tmp_path / "launches.jsonl"
    copy = library / folder / f"{folder}_implementation_triton.py"
    for file, pattern, replacement in edits:
        edit(library / file if file else copy, pattern, replacement)
    launcher = library / "_common" / "launch.py"
    launcher.write_text(launcher.read_text() + LOG_LAUNCHES.format(log=str(log)))
    trace = write_trace(tmp_path / "model.txt", op, *args)
    assert len(passes(tmp_path, trace, "--kernels", copy, "--device", "cpu", "--no-edge", env=INTERPRETER)) == 2
    launches = [json.loads(line) for line in log.read_text().splitlines()]
    assert {launch["kernel"] for launch in launches} == kernels
    assert [launch for launch in launches if not is_on_path(launch)] == []


def test_arguments_that_must_not_be_specialized_exist():
    """Triton ignores a name that is no parameter, and a cached launch would then keep its first value's code."""
    kernels = {}
    for path in LIBRARY.glob("*/*.py"):
        if "do_not_specialize" in path.read_text():
            module = importlib.import_module(f"opgauge.library.{path.parent.name}.{path.stem}")
            kernels |= {(path, name): each for name, each in vars(module).items() if hasattr(each, "do_not_specialize")}
    assert kernels
    for name, kernel in kernels.items():
        assert set(kernel.do_not_specialize) <= set(kernel.arg_names), name


@pytest.mark.gpu
def test_triton_kernels_on_the_gpu(tmp_path):
    sources = [DATA / "layouts.txt", DATA / "large_layouts.txt"]
    kernels = passes(tmp_path, *sources, "--device", "cuda", "--other-dtypes")
    assert len(kernels) == len(load_cases(*sources))
    assert not [name for name in kernels if name.endswith("_torch")]


@pytest.mark.gpu
def test_scan_in_a_replayed_graph_sees_new_values():
    from opgauge.library.ai__onnx__Scan.ai__onnx__Scan_implementation_triton import ai__onnx__Scan_kernel_impl

    state, rows = torch.zeros(8, device="cuda"), torch.ones(50000, 8, device="cuda")
    ai__onnx__Scan_kernel_impl(state, rows)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        final, _ = ai__onnx__Scan_kernel_impl(state, rows)
    for value in (2, 3):
        rows.fill_(value)
        graph.replay()
        assert final.tolist() == [50000 * value] * 8


@pytest.mark.webgpu
def test_wgsl_kernels_on_awkward_shapes(tmp_path):
    assert len(
        passes(
            tmp_path, DATA / "wgsl_shapes.txt", "--device", "webgpu", *(["--search", 64] if THOROUGH else ["--no-edge"])
        )
    ) == len(load_cases(DATA / "wgsl_shapes.txt"))


@pytest.mark.thorough
@pytest.mark.webgpu
def test_wgsl_scan_on_the_starter_suite_and_awkward_layouts(tmp_path):
    kernels = passes(tmp_path, "starter", DATA / "layouts.txt", "--device", "webgpu", "--search", 0)
    assert kernels == ["ai__onnx__Scan_implementation_wgsl"] * (11 + 7)


@pytest.mark.webgpu
def test_wgsl_add_on_hugging_faces_tests(tmp_path, data):
    assert len(passes(tmp_path, data / "webgpu" / "ai.onnx.Add.test.json", "--device", "webgpu", "--search", 0)) == 51
