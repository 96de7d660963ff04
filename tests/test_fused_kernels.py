"""The library's kernels for the `fused` suite."""

import importlib
import os
import shutil
import subprocess
import sys

import fused_checks
import pytest
import torch
from ahead_of_time import compiled_for_h100
from defined import cases_at
from fused_checks import kernel_of, tensors_in
from support import THOROUGH, json_rows, opgauge

from opgauge.cases.sources import FUSED_FOLDER
from opgauge.kernels.directory import LIBRARY
from opgauge.kernels.selection import KernelSet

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
    options = ("--kernels", library / name, "--device", "cpu", "--max-bytes", "30kB", "--search", 0)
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
    definition = importlib.import_module(f"opgauge.cases.suites.fused.{name}")
    with torch.device("meta"):
        cases = list(definition.cases())
    for arguments in cases[1:] or cases:
        for launch in launches_of(name, arguments):
            assert launch.resident_blocks and launch.spilled_bytes == 0, str(launch)
            # One label's logit is a narrow load, and `_mean_loss` reads only a few numbers for each row.
            assert launch.loads.get(2, 0) <= 1 and (16 in launch.loads or launch.name == "_mean_loss"), str(launch)
        if not THOROUGH:
            break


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
