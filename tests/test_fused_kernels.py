"""The library's kernels for the `fused` suite."""

import importlib
import os
import shutil
import subprocess
import sys
import weakref

import fused_checks
import pytest
import torch
from ahead_of_time import compiled_for_h100, meta
from defined import cases_at
from fused_checks import kernel_of, reference_of, tensors_in
from support import THOROUGH, json_rows, opgauge
from torch.utils._python_dispatch import TorchDispatchMode

from opgauge.cases.sources import FUSED_FOLDER
from opgauge.kernels.directory import LIBRARY
from opgauge.kernels.selection import KernelSet
from opgauge.library._common.launch import Launch

NAMES = sorted(file.stem for file in FUSED_FOLDER.glob("*.py") if (LIBRARY / file.stem).is_dir())
INTERPRETER = {"TRITON_INTERPRET": "1"}


def assigned(cases, ops=()):
    found = KernelSet("library", cases=cases).assign([*(case.op for case in cases), *ops], "cuda")
    return {op: [kernel.name for kernel in kernels] for op, kernels in found.items()}


def test_the_library_serves_a_bundled_definition_but_not_atens_operator_of_that_name(tmp_path):
    cases = cases_at(FUSED_FOLDER / "rms_norm.py", tmp_path)
    assert assigned(cases, ["aten.rms_norm.default"]) == {
        op: ["rms_norm_implementation_triton"] for op in ("rms_norm", "rms_norm.backward")
    }


def test_it_serves_no_definition_of_a_users_even_if_that_is_a_copy(tmp_path):
    own = shutil.copytree(FUSED_FOLDER, tmp_path / "fused")
    shutil.copy(own / "swiglu.py", own / "cat.py")
    cases = [case for name in ("swiglu", "cat") for case in cases_at(own / f"{name}.py", tmp_path / name)]
    assert cases and assigned(cases) == {}


@pytest.mark.parametrize("checks", ["rules blocks_that_cannot_wait", pytest.param("loops", marks=pytest.mark.thorough)])
def test_in_the_interpreter(checks):
    command = [sys.executable, fused_checks.__file__, *checks.split()]
    done = subprocess.run(command, env=os.environ | INTERPRETER, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_batch_norms_blocks_do_each_others_work_on_the_gpu():
    command = [sys.executable, fused_checks.__file__, "blocks_that_cannot_wait"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def assert_all_pass(folder, *options, env=None):
    done = opgauge("run", "fused", *options, "--no-timing", "--out", folder / "run", env=env)
    rows = json_rows("results", folder / "run")
    wrong = [
        row
        for row in rows
        if row["status"] != "passed" and not (row["edge"] and row["status"] in ("declined", "skipped"))
    ]
    assert not wrong, "\n".join(f"{row['op']} {row['edge']} {row['args']}: {row['message']}" for row in wrong)
    assert done.returncode == 0, done.stderr
    return {row["op"] for row in rows}


@pytest.mark.thorough
@pytest.mark.parametrize("name", NAMES)
def test_the_judge_passes_the_small_case_in_the_interpreter(tmp_path, name):
    library = shutil.copytree(LIBRARY, tmp_path / "k")
    options = ("--kernels", library / name, "--device", "cpu", "--max-bytes", "30kB", "--search", 0, "--timeout", 900)
    assert assert_all_pass(tmp_path, *options, env=INTERPRETER) == {name, f"{name}.backward"}


def launches_of(name, arguments):
    kernel = kernel_of(name)
    with compiled_for_h100() as launches:
        outputs = tensors_in(kernel(*arguments))
        if outputs[0].requires_grad:
            torch.autograd.backward(outputs, [torch.empty_like(each) for each in outputs])
    return launches


@pytest.mark.parametrize(
    "name", [name if name == "rms_norm" else pytest.param(name, marks=pytest.mark.thorough) for name in NAMES]
)
def test_every_models_case_compiles_to_wide_loads_and_spills_nothing(name):
    # No model in the suite has a residual before SiLU, so that kernel gets the shapes of the one with ReLU.
    definition = importlib.import_module(f"opgauge.cases.suites.fused.{name.replace('add_silu', 'add_relu')}")
    with torch.device("meta"):
        cases = list(definition.cases())
    for arguments in cases[1:] or cases:
        for launch in launches_of(name, arguments):
            assert launch.resident_blocks and launch.spilled_bytes == 0, str(launch)
            # One label's logit is a narrow load, and `_mean_loss` reads only a few numbers for each row.
            assert launch.loads.get(2, 0) <= 1 and (16 in launch.loads or launch.name == "_mean_loss"), str(launch)
        if not THOROUGH:
            break


class PeakMemory(TorchDispatchMode):
    """Counts the most bytes that new tensors hold at once. It works on meta tensors."""

    def __init__(self, *given):
        super().__init__()
        self.live, self.peak = {each.untyped_storage()._cdata: 0 for each in given}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for storage in (each.untyped_storage() for each in tensors_in(result)):
            if storage._cdata not in self.live:
                self.live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage._cdata)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize(
    ("tokens", "width", "vocabulary"),
    [(2048, 2048, 50304), (2048, 3584, 152064), (2048, 3072, 32064), (4096, 2048, 128256), (8192, 768, 50257)],
)
def test_linear_cross_entropy_takes_a_third_of_eagers_memory(monkeypatch, tokens, width, vocabulary):
    monkeypatch.setattr(Launch, "__call__", lambda *_: None)
    arguments = meta(tokens, width, grad=True), meta(vocabulary, width, grad=True), meta(tokens, dtype=torch.int64)
    peaks = []
    for function in (kernel_of("linear_cross_entropy"), reference_of("linear_cross_entropy")):
        with PeakMemory(*arguments) as memory:
            torch.autograd.grad(function(*arguments), arguments[:2])
        peaks.append(memory.peak)
    assert arguments[1].nbytes < peaks[0] <= peaks[1] / 3


@pytest.mark.gpu
def test_the_judge_and_its_search_pass_them_on_the_gpu(tmp_path):
    options = ("--kernels", "library", "--device", "cuda", "--max-bytes", "30kB", "--search", 32)
    assert assert_all_pass(tmp_path, *options) == {*NAMES, *(f"{name}.backward" for name in NAMES)}


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1, 700])
def test_the_rules_on_the_gpu(scale):
    with torch.device("cuda"):
        fused_checks.check_rules(scale)


@pytest.mark.gpu
def test_both_passes_in_a_replayed_graph_see_new_values():
    def both_passes(name, arguments):
        outputs = tensors_in(kernel_of(name)(*arguments))
        return [*outputs, *fused_checks.gradients(outputs, arguments, [each.detach() for each in outputs])]

    with torch.device("cuda"):
        calls = [(name, fused_checks.copied(arguments)) for name, arguments in fused_checks.calls(50)]
    for name, arguments in calls:
        # Autograd ties a leaf to the stream of its first use, so the capture gets leaves of its own.
        both_passes(name, fused_checks.copied(arguments))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = both_passes(name, arguments)
        arguments[0].data.normal_()
        graph.replay()
        assert all(map(torch.equal, captured, both_passes(name, fused_checks.copied(arguments)))), name
