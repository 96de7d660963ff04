"""A kernel project's own tests, written for the release's pytest plugin, keep their ids and outcomes."""

import re
import subprocess
import sys

TESTS = """
import pytest

@pytest.mark.opgauge("cases", kernels="kernels", models="small", edge=False)
def test_all(): pass

@pytest.mark.opgauge("cases", kernels="kernels", ops="neg", per="case", timing=True, seed=2, other_dtypes=True)
def test_each(opgauge_results, opgauge_judge):
    assert opgauge_results[0].timing.speedup > 0 and opgauge_results[0].seed == 2
    assert "float16" in {result.edge for result in opgauge_results} and opgauge_judge.device == "cpu"
"""


def test_marks_fixtures_and_options(project):
    (project / "test_mine.py").write_text(TESTS)
    options = ["-v", "--strict-markers", "--opgauge-device", "cpu", "--opgauge-timeout", "60"]
    done = subprocess.run([sys.executable, "-m", "pytest", *options], capture_output=True, text=True)
    assert dict(re.findall(r"^test_mine.py::(\S+) ([A-Z]+)", done.stdout, re.MULTILINE)) == {
        "test_all[aten.pow.Tensor_Scalar]": "PASSED",
        "test_all[aten.relu.default]": "FAILED",
        "test_all[aten.neg.default]": "PASSED",
        "test_all[aten.no_such_operator.default]": "SKIPPED",
        "test_each[aten.neg.default-e14b587725fa1763]": "PASSED",
    }, done.stdout
