import csv
import io
import json
import shlex
import subprocess
import sys

import pytest
import torch
from support import json_rows, opgauge, relu_trace, write_kernel, write_trace


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A run with a pass, a wrong answer, a delegation, a hostile message, and a case without a kernel."""
    folder = tmp_path_factory.mktemp("mixed up")
    relu_trace(folder, 1)
    write_trace(folder / "other.txt", "aten.neg.default", "((T([3], f32),), {})")
    write_kernel(folder / "k", "return x.clamp_min(0)", name="good")
    write_kernel(folder / "k", "return x + 1", name="bad")
    write_kernel(folder / "k", "return x.relu()", name="lazy")
    write_kernel(folder / "k", r"raise ValueError('\x1b[2J[bold]')", name="loud")
    return folder, opgauge(
        "run", ".", "--kernels", "k", "--device", "cpu", "--seed", "5", "--no-edge", "--out", "run", cwd=folder
    )


def test_the_summary_counts_every_job(mixed):
    _, done = mixed
    assert done.returncode == 1
    assert "4/4" in done.stderr and "many minutes" not in done.stderr
    assert done.stdout.startswith("2 of the 4 kernels failed: relu_implementation_bad on aten.relu.default and ")
    assert "passed  failed  not judged" in done.stdout
    assert next(line for line in done.stdout.splitlines() if line.startswith("all")).split()[1:4] == [
        "1",
        "2",
        "1",
    ]
    assert "No kernel for 1 case of 1 operator" in done.stdout


def test_the_summary_and_the_scores_as_markdown(mixed):
    flags = ["--kernels", "k", "--device", "cpu", "--seed", "5", "--no-edge", "--out", "run", "--format", "markdown"]
    done = opgauge("run", ".", *flags, cwd=mixed[0])
    assert (done.returncode, done.stdout.startswith("2 of the 4 kernels failed: `relu_implementation_bad`")) == (
        1,
        True,
    )
    table = opgauge("scores", mixed[0] / "run", "--format", "markdown").stdout
    assert "\n| all |  | 1 | 2 | 1 | 50% |" in table and table in done.stdout


def test_result_rows(mixed):
    bad, good, lazy, _ = json_rows("results", mixed[0] / "run")
    assert [good[name] for name in ("op", "args", "kernel", "edge", "status", "check")] == [
        "aten.relu.default", "((T([1], f32),), {})", "relu_implementation_good", None, "passed", None,
    ]  # fmt: skip
    assert good["speedup"] == good["baseline_s"] / good["kernel_s"]
    assert good["over_floor"] == good["kernel_s"] / good["floor_s"]
    assert good["verdict"] in ("faster", "slower", "same", "unclear")
    assert (bad["check"], bad["kernel_s"], lazy["status"]) == ("values", None, "delegated")


def test_a_failure_reproduces_from_any_folder(mixed, tmp_path):
    folder, done = mixed
    bad = json_rows("results", folder / "run")[0]
    assert bad["reproduce"] in done.stdout
    assert bad["reproduce"] in bad["message"]
    assert opgauge(*shlex.split(bad["reproduce"])[1:], cwd=tmp_path).returncode == 1
    assert json_rows("results", folder / "run" / "reproduce") == [bad]
    assert not list(tmp_path.iterdir())


def test_users_text_stays_text(mixed, tmp_path):
    folder, done = mixed
    for text in (done.stdout, opgauge("results", folder / "run").stdout):
        assert r"\x1b[2J[bold]" in text
    trace = relu_trace(tmp_path, 1).rename(tmp_path / "=SUM(1).txt")
    (row,) = csv.DictReader(io.StringIO(opgauge("cases", trace, "--format", "csv").stdout))
    assert json.loads(row["models"]) == ["=SUM(1)"]
    port = {"dtype": "float32", "shape": [1]}
    (tmp_path / "b.json").write_text(
        json.dumps({"op": "ai.onnx.Abs", "cases": [{"name": "=1", "inputs": {"x": port}}]})
    )
    (row,) = csv.DictReader(io.StringIO(opgauge("cases", tmp_path / "b.json", "--format", "csv").stdout))
    assert row["name"] == "'=1"


def test_case_rows():
    (row,) = json_rows("cases", "starter", "--ops", "new_full", "--topn", "1")
    assert (row["op"], row["models"], row["count"]) == (
        "aten.new_full.default",
        ["TorchBench/vision_maskrcnn"],
        1,
    )
    assert opgauge("cases", "starter", "--case", row["id"]).stdout.splitlines()[1].endswith(row["args"])


def test_names_survive_an_ascii_locale(tmp_path):
    trace = tmp_path / "page.txt"
    trace.write_text("aten.relu.default | Zoë | ((T([1], f32),), {})", encoding="utf-8")
    assert "Zoë" in opgauge("cases", trace, env={"PYTHONIOENCODING": "ascii"}).stdout


def test_the_parent_never_imports_torch(tmp_path):
    script = (
        "import sys; from opgauge.cli import main\n"
        "for line in ['cases starter', 'run --sample 1 --max-bytes 1MB --device cpu', 'results opgauge-run']:\n"
        "    main(line.split(), standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True).returncode == 0


def test_bench_jsons_metric_gives_the_bandwidth(tmp_path):
    assert opgauge("run", "--case", "f68a59b4", "--no-edge", "--device", "cpu", "--out", tmp_path).returncode == 0
    (row,) = json_rows("results", tmp_path)
    assert row["gb_per_s"] == pytest.approx(256 * 512 * 4 * 2 / row["kernel_s"] / 1e9)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("cases bad.txt", "bad.txt, line 2: unknown dtype or name 'f15'"),
        ("run bad.txt", "bad.txt, line 2"),
        ("run absent.txt", "no such file or folder"),
        ("run --ops nothing", "no case is left"),
        ("run --kernels absent", "no such kernel directory"),
        ("run --kernels k", "has no kernel for"),
        ("run model.txt --kernels k --device cpu", "nothing was judged"),
        ("run model.txt --kernels aten --device cpu --edge parameters", "`parameters` applies to none of these cases"),
        ("run --timeout 0", "the timeout must be over 0"),
        ("run --workers 0", "workers"),
        ("run --out bad.txt", "cannot use this run folder"),
        ("results k", "not a run folder"),
    ],
)
def test_bad_input_exits_with_2(tmp_path, arguments, words):
    write_trace(tmp_path / "bad.txt", "aten.relu.default", "((T([1], f15),), {})")
    relu_trace(tmp_path, 1)
    write_kernel(tmp_path / "k", "return x.relu()")
    done = opgauge(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, words in done.stderr, "Traceback" in done.stderr) == (2, True, False), done.stderr


def test_asking_for_a_gpu_that_is_not_there(tmp_path):
    done = opgauge("run", "--device", "cuda", "--out", tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, f"PyTorch {torch.__version__} sees no CUDA device" in done.stderr) == (2, True)
