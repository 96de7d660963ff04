"""The plugin, in a kernel project's own pytest run."""

import re
import subprocess
import sys

import pytest
from support import relu_trace, write_kernel, write_trace


def run_pytest(folder, tests):
    (folder / "test_mine.py").write_text(f"import sys, pytest\n{tests}")
    command = [sys.executable, "-m", "pytest", "-v", "--strict-markers", "--opgauge-device", "cpu", folder]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder.parent)
    return dict(re.findall(r"test_mine.py::(\S+) ([A-Z]+)", done.stdout)), done.stdout


def test_one_test_for_each_operator_or_case(tmp_path):
    (tmp_path / "cases").mkdir()
    relu_trace(tmp_path / "cases", 3)
    for op in ("neg", "abs", "tanh", "exp"):
        write_trace(tmp_path / "cases" / f"{op}.txt", f"aten.{op}.default", "((T([4, 5], f32),), {})")
    write_kernel(tmp_path / "k", "return x.clamp_min(0) + (x.numel() == 2)")
    write_kernel(tmp_path / "k", "return x * -1", folder="neg")
    write_kernel(tmp_path / "k", "raise NotImplementedError('not yet')", folder="abs")
    write_kernel(tmp_path / "k", "return x.tanh()", folder="tanh")
    outcomes, output = run_pytest(
        tmp_path,
        """
@pytest.mark.opgauge("cases", kernels="k")
def test_all(): pass

@pytest.mark.opgauge("cases", kernels="k", ops="relu", per="case", edge=False, timing=True)
def test_each(opgauge_results):
    (result,) = opgauge_results
    assert result.timing.speedup > 0 and "torch" not in sys.modules
""",
    )
    assert {name: outcome for name, outcome in outcomes.items() if "test_all" in name} == {
        "test_all[aten.relu.default]": "FAILED",
        "test_all[aten.neg.default]": "PASSED",
        "test_all[aten.abs.default]": "SKIPPED",
        "test_all[aten.tanh.default]": "FAILED",
    }
    assert [outcome for name, outcome in outcomes.items() if "test_each" in name] == ["PASSED", "FAILED", "PASSED"]
    assert "relu_implementation_v1: wrong (values)" in output


@pytest.mark.parametrize(
    ("arguments", "words"), [("kernels='k', ops='gelu'", "no case is left"), ("kernels='absent'", "no such kernel")]
)
def test_a_mark_that_would_test_nothing_is_an_error(tmp_path, arguments, words):
    write_kernel(tmp_path / "k", "return x")
    outcomes, output = run_pytest(tmp_path, f"@pytest.mark.opgauge('starter', {arguments})\ndef test_it(): pass")
    assert (outcomes, words in output, "1 error" in output) == ({}, True, True)


def test_it_imports_nothing_until_used(tmp_path):
    loaded = "sys.modules.keys() & {'pytest_opgauge', 'opgauge', 'torch'}"
    outcomes, _ = run_pytest(tmp_path, f"def test_it(): assert {loaded} == {{'pytest_opgauge'}}")
    assert outcomes == {"test_it": "PASSED"}
