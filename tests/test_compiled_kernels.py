"""C++ and CUDA files, through the real compilers."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support import json_rows, opgauge, write_kernel, write_trace

import opgauge as api
from opgauge.kernels.selection import KernelSet
from opgauge.sandbox.support import missing_support

SUBTRACT = """
#include "sign.h"
at::Tensor sub__Tensor(const at::Tensor& left, const at::Tensor& right, double alpha) {
    TORCH_CHECK_NOT_IMPLEMENTED(left.dim() == 1, "vectors only");
    return left + right * (SIGN * alpha);
}
"""
NEGATE = """
#include <c10/cuda/CUDAStream.h>
__global__ void negate(const float* source, float* target, int64_t count) {
    int64_t at = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (at < count) target[at] = -source[at];
}
at::Tensor neg(const at::Tensor& given) {
    auto source = given.contiguous(), target = at::empty_like(source);
    if (int64_t count = source.numel()) {
        negate<<<(count + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
            source.data_ptr<float>(), target.data_ptr<float>(), count);
    }
    return target;
}
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def write(root, folder, name, text):
    (root / folder).mkdir(parents=True, exist_ok=True)
    (root / folder / name.replace("*", f"{folder}_implementation")).write_text(text)


@pytest.mark.cpp
def test_a_cpp_kernel_is_built_once_and_a_failure_has_the_compilers_message(tmp_path, monkeypatch):
    write(tmp_path / "k", "sub__Tensor", "*_v1.cpp", SUBTRACT)
    write(tmp_path / "k", "sub__Tensor", "*_v2.cpp", '\n#include "absent.h"')
    write(tmp_path / "k", "sub__Tensor", "sign.h", "#define SIGN -1")
    pair = "T([9], f32), T([9], f32)"
    calls = [f"(({pair}), {{}})", f"(({pair}), {{'alpha': 3}})", "((T([2, 2], f32), T([2], f32)), {})"]
    cases = write_trace(tmp_path / "model.txt", "aten.sub.Tensor", *calls)
    options = ["--device", "cpu", "--no-edge", "--timeout", "5", "--out", tmp_path / "run"]
    assert opgauge("run", cases, "--kernels", tmp_path / "k", *options).returncode == 1
    rows = json_rows("results", tmp_path / "run")
    assert [row["status"] for row in rows] == ["passed", "passed", "declined", *["error"] * 3]
    assert "sub__Tensor_implementation_v2.cpp:2:10: fatal error: absent.h" in rows[3]["message"]
    assert "-DTORCH_EXTENSION_NAME" not in rows[3]["message"]

    monkeypatch.setenv("CXX", "false")
    with api.enable(tmp_path / "k/sub__Tensor/sub__Tensor_implementation_v1.cpp", device="cpu") as session:
        assert torch.sub(torch.ones(2), torch.ones(2), alpha=4).tolist() == [-3, -3]
    assert [route.kernel for route in session.routes] == ["sub__Tensor_implementation_v1"]


@pytest.mark.thorough
@pytest.mark.cpp
def test_a_skeleton_builds_even_with_the_name_of_a_c_function(tmp_path):
    cases = write_trace(tmp_path / "model.txt", "aten.tanh.default", "((T([9], f32),), {})")
    file = Path(opgauge("new", "tanh", cases, "--language", "cpp", "--out", tmp_path / "k").stdout.strip())
    finished = file.read_text().replace(
        'TORCH_CHECK_NOT_IMPLEMENTED(false, "not written yet")', "return self.sinh() / self.cosh()"
    )
    with api.Judge(device="cpu", sandbox=missing_support() is None) as judge:
        submission = judge.submit(f"#include <math.h>\n{finished}", api.load_cases(cases), language="cpp", edge=False)
        assert submission.passed(), submission.feedback()


def test_files_with_one_stem_are_one_kernel_and_headers_are_part_of_it(tmp_path):
    for name in ("*_pair.cu", "*_pair.cpp", "*_own.cu", "util.cuh"):
        write(tmp_path, "neg", name, "")
    write_kernel(tmp_path, "pass", folder="neg", name="own")

    def found():
        return KernelSet(tmp_path).assign(["aten.neg.default"])["aten.neg.default"]

    assert [(each.path.rpartition("_")[2], each.function) for each in found()] == [
        ("own.py", "neg_kernel_impl"),
        ("pair.cu", "neg"),
    ]
    assert [KernelSet(tmp_path).runs_on(each, "cpu") for each in found()] == [True, False]
    for part in ("util.cuh", "*_pair.cpp"):
        before = found()
        write(tmp_path, "neg", part, "// edited")
        assert [old.digest == new.digest for old, new in zip(before, found(), strict=True)] == [True, False]


@pytest.mark.gpu
@pytest.mark.cpp
@pytest.mark.nvcc
def test_cuda_kernels_from_a_directory(tmp_path):
    write(tmp_path / "k", "neg", "*_pair.cu", NEGATE)
    write(tmp_path / "k", "neg", "*_pair.cpp", "at::Tensor neg(const at::Tensor& given);")
    write(tmp_path / "k", "neg", "*_overruns.cu", NEGATE.replace("at < count", "at <= count"))
    write(tmp_path / "k", "neg", "*_typo.cu", NEGATE.replace("-source", "-sauce"))
    cases = api.load_cases(write_trace(tmp_path / "model.txt", "aten.neg.default", "((T([300, 1001], f32),), {})"))
    assert opgauge("new", "neg", "--language", "cuda", "--out", tmp_path / "k").returncode == 0
    results = api.run(cases, kernels=tmp_path / "k", device="cuda", workers=4, search=0, out=tmp_path / "run")
    recorded = {each.kernel.rpartition("_")[2]: each for each in results if each.edge is None}
    assert {each.status for each in results if each.kernel.endswith("pair")} == {"passed"}, recorded["pair"]
    assert recorded["pair"].timing.speedup > 0
    assert (recorded["overruns"].check, recorded["v1"].status) == ("out_of_bounds", "declined"), recorded
    assert 'typo.cu(5): error: identifier "sauce"' in recorded["typo"].message


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("language", "package", "body"),
    [
        ("helion", "helion", "return _elementwise(self)"),
        (
            "cutedsl",
            "cutlass",
            "out = torch.empty_like(self); _launch(from_dlpack(self), from_dlpack(out)); return out",
        ),
    ],
)
def test_a_skeleton_in_another_compilers_language_can_be_finished(tmp_path, language, package, body):
    """Helion traces the operator's own name on fake tensors, which is not delegating."""
    if find_spec(package) is None:
        pytest.skip(f"needs {package}")
    cases = write_trace(tmp_path / "model.txt", "aten.neg.default", "((T([3001], f32),), {})")
    file = Path(opgauge("new", "neg", cases, "--language", language, "--out", tmp_path / "k").stdout.strip())
    text = file.read_text().replace('raise NotImplementedError("not written yet")', body)
    file.write_text(text.replace("= source[", "= -source["))
    (result,) = api.run(api.load_cases(cases), kernels=file, device="cuda", edge=False, timeout=300, out=tmp_path / "r")
    assert (result.status, result.message) == ("passed", "")
