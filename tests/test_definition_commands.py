"""Definitions through the commands, the warm judge and the pytest plugin, with real workers."""

import json
import subprocess
import sys

import pytest
from defined import write_python
from scripted_server import serving
from support import json_rows, opgauge
from test_module_definitions import SOLUTION, TASK

import opgauge as api

CUBE = """
    def reference(x, shift=1.0):
        return x**3 + shift

    def cases():
        yield (torch.randn(8, 50, requires_grad=True),)

    calls = [{"tiny": 7}]
"""
QUICK = ["--device", "cpu", "--no-edge"]


def write_cube_kernel(root, body, name="v1"):
    source = f"import time\ndef cube_kernel_impl(x, shift=1.0):\n    {body}\n"
    return write_python(root / "cube" / f"cube_implementation_{name}.py", source)


def test_kernels_are_ranked_and_an_edit_to_the_definition_supersedes_their_results(tmp_path):
    source = write_python(tmp_path / "cube.py", CUBE)
    write_cube_kernel(tmp_path / "quick", "return x * x * x + shift")
    write_cube_kernel(tmp_path / "slow", "time.sleep(0.05); return x * x * x + shift")
    write_cube_kernel(tmp_path / "slow", "return x * x * x.detach() + shift", "half_right")
    command = ["run", source, "--kernels", "quick", "--kernels", "slow", *QUICK, "--out", "run"]
    done = opgauge(*command, cwd=tmp_path)
    assert done.returncode == 1 and "First or tied for first" in done.stdout, done.stderr
    assert "peak memory" in done.stdout and 'In the model "tiny", the calls that passed take' in done.stdout
    ranks = {(row["op"], row["kernel"]): row["rank"] for row in json_rows("results", tmp_path / "run")}
    assert ranks["cube", "quick/cube_implementation_v1"] == 1 < ranks["cube", "slow/cube_implementation_v1"]
    assert ranks["cube.backward", "cube_implementation_half_right"] is None
    query = "SELECT count(*) AS timed FROM results WHERE kernel_peak_bytes >= 1600"
    assert json_rows("sql", query, tmp_path / "run") == [{"timed": 5}]
    assert opgauge("report", tmp_path / "run").returncode == 0

    assert "Resumed: 6 results" in opgauge(*command, cwd=tmp_path).stdout
    write_python(source, CUBE.replace("x**3", "x**2"))
    assert "Resumed" not in opgauge(*command, cwd=tmp_path).stdout
    assert [row.status for row in api.load_results(tmp_path / "run")] == ["wrong"] * 6
    assert len(api.load_results(tmp_path / "run", superseded=True)) == 12


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("x**3 + shift", "x**3 +", "cube.py, line 7: SyntaxError"),
        ("def cases", "def examples", "a definition needs `reference` and `cases`"),
        ("torch.randn(8, 50", "torch.randn(8, missing", "cube.py, line 10: NameError"),
        ("x**3 + shift", "x @ x", "cube.py, line 7: RuntimeError"),
    ],
)
def test_a_broken_definition_is_exit_2_and_no_kernels_fault(tmp_path, old, new, message):
    write_python(tmp_path / "cube.py", CUBE.replace(old, new))
    write_cube_kernel(tmp_path / "k", "return x")
    done = opgauge("run", "cube.py", "--kernels", "k", *QUICK, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr, done.stderr
    assert "wrong" not in done.stdout


def test_a_kernelbench_run_is_exported(tmp_path):
    for number in (1, 2, 3):
        write_python(tmp_path / "level1" / f"{number}_Block{number}.py", TASK)
    for name, text in {"1_sample_0": SOLUTION, "1_sample_3": "import missing", "2_sample_0": SOLUTION}.items():
        text = text.replace(".clamp_min(0)", "") if name.startswith("2") else text
        write_python(tmp_path / "samples" / f"level_1_problem_{name}_kernel.py", text)
    done = opgauge("run", "level1", "--kernels", "samples", "--device", "cpu", "--search", 0, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    done = opgauge("kernelbench", "opgauge-run", cwd=tmp_path)
    assert "3 tasks, 2 with a solution" in done.stdout and "fast_0: 0.333" in done.stdout
    exported = json.loads((tmp_path / "opgauge-run" / "eval_results.json").read_text())
    found = {
        task: [(each["sample_id"], each["compiled"], each["correctness"], each["runtime"] > 0) for each in samples]
        for task, samples in exported.items()
    }
    assert found == {"1": [(0, True, True, True), (3, False, False, False)], "2": [(0, True, False, False)]}
    stats = exported["1"][0]["runtime_stats"]
    assert stats["min"] <= exported["1"][0]["runtime"] <= stats["max"] and stats["num_trials"] >= 8


@pytest.mark.thorough
def test_new_writes_skeletons_that_the_warm_judge_and_the_plugin_take(tmp_path):
    write_python(tmp_path / "ops" / "cube.py", CUBE)
    write_python(tmp_path / "ops" / "1_Block.py", TASK)
    done = opgauge("new", "ops", "--language", "pytorch", cwd=tmp_path)
    assert done.returncode == 0 and "cube.py --kernels kernels" in done.stderr, done.stderr
    cube = tmp_path / "kernels" / "cube" / "cube_implementation_v1.py"
    assert "def cube_kernel_impl(x, shift=1.0):" in cube.read_text() and "#     return x**3" in cube.read_text()
    cases = api.load_cases(tmp_path / "ops")
    with api.Judge(device="cpu") as judge:
        results = judge.submit(tmp_path / "kernels", cases, edge=False).results()
    assert sorted((row.op, row.status) for row in results) == [
        (op, "declined") for op in ("1_Block", "cube", "cube.backward")
    ]
    write_cube_kernel(tmp_path / "kernels", "return x * x * x.detach() + shift")
    mark = '@pytest.mark.opgauge("ops/cube.py", kernels="kernels/cube", edge=False)'
    (tmp_path / "test_mine.py").write_text(f"import pytest\n{mark}\ndef test_it(): pass\n")
    command = [sys.executable, "-m", "pytest", "-v", "--opgauge-device", "cpu"]
    output = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path).stdout
    assert "test_it[cube] PASSED" in output and "test_it[cube.backward] FAILED" in output


@pytest.mark.thorough
def test_generate_learns_of_a_wrong_backward_pass(tmp_path):
    write_python(tmp_path / "cube.py", CUBE)
    bodies = ("x * x * x.detach() + shift", "x * x * x + shift")
    script = [f"```python\ndef cube_kernel_impl(x, shift=1.0):\n    return {body}\n```" for body in bodies]
    options = ["--language", "pytorch", "--device", "cpu", "--search", 0, "--attempts", 2]
    with serving(script) as (env, requests):
        done = opgauge("generate", "cube.py", "--model", "claude-test", *options, cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    task, feedback = (request["messages"][-1]["content"] for request in requests)
    assert "x**3 + shift" in task and "the gradient of `x` is wrong" in feedback
    assert (tmp_path / "generated_kernels" / "cube" / "cube_implementation_a2.py").exists()


@pytest.mark.cpp
def test_torch_compile_is_a_peer_for_both_passes(tmp_path, device):
    cases = api.load_cases(write_python(tmp_path / "cube.py", CUBE))
    results = api.run(cases, kernels="compile", device=device, edge=False, out=tmp_path / "run")
    assert [(row.status, bool(row.timing.speedup)) for row in results] == [("passed", True)] * 2
