"""A kernel is a snapshot of every file that it can load, and its imports are its own."""

import sys

import pytest
import torch
from support import relu_trace, write_kernel, write_trace

import opgauge
from opgauge.kernels import reachable
from opgauge.kernels.directory import LIBRARY
from opgauge.kernels.snapshot import read_kernel

HERE = "from pathlib import Path\nHERE = Path(__file__).parent\n"
# Each way to get LOW from another file: the kernel's prelude, and that file's path from the kernel directory.
WAYS = {
    "beside": ("from helper import LOW", "relu/helper.py"),
    "package": ("from common import LOW", "common/__init__.py"),
    "submodule": ("import common.limits\nLOW = common.limits.LOW", "common/limits.py"),
    "relative": ("from ..common.limits import LOW", "common/limits.py"),
    "by the directory's name": ("from mine.common import LOW", "common/__init__.py"),
    "by its longer name": ("import project.mine.limits as limits\nLOW = limits.LOW", "limits.py"),
    "another kernel": ("from abs.abs_implementation_v1 import LOW", "abs/abs_implementation_v1.py"),
    "by a computed name": ("import importlib\nLOW = importlib.import_module('lim' + 'its').LOW", "limits.py"),
    "on sys.path": (f"{HERE}sys.path.insert(0, str(HERE / 'lib'))\nfrom limits import LOW", "relu/lib/limits.py"),
    "above the directory": (f"{HERE}sys.path.append(str(HERE.parent.parent))\nfrom limits import LOW", "../limits.py"),
    "a source file": (f"{HERE}exec(Path(__file__).with_suffix('.cpp').read_text())", "relu/relu_implementation_v1.cpp"),
    "a folder of data": (f"{HERE}exec((HERE / f'tuned/{{\"cpu\"}}').read_text())", "relu/tuned/cpu"),
    "a pattern": (f"{HERE}exec(next(HERE.glob('*.toml')).read_text())", "relu/limits.toml"),
}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize(("prelude", "helper"), WAYS.values(), ids=WAYS)
def test_an_edit_to_any_file_that_it_loads_changes_the_kernel(tmp_path, prelude, helper):
    root = tmp_path / "project" / "mine"
    file, digests, modules = write_kernel(root, "return x.clamp_min(LOW)", prelude=prelude), set(), set(sys.modules)
    for low in (0, 9):
        write(root / helper, f"LOW = {low}")
        digests.add(read_kernel(file).digest)
        with opgauge.enable(file, device="cpu"):
            assert torch.zeros(1).relu().item() == low
    assert len(digests) == 2
    assert not {"helper", "common", "limits", "mine", "project"} & (sys.modules.keys() - modules)


def test_a_file_that_it_cannot_load_is_no_part_of_it(tmp_path):
    file = write_kernel(tmp_path, "return x", prelude=f"{HERE}import used")
    write(tmp_path / "used.py", "")
    for other in ("unused.py", "relu/relu_implementation_v2.py", "relu/notes.md", "relu/run/results.db", "abs/a.cu"):
        write(tmp_path / other, "")
    write(tmp_path / "relu/run/kernel.cu", "")
    assert [path for path, _ in read_kernel(file).snapshot.files] == ["relu/relu_implementation_v1.py", "used.py"]


def test_a_library_kernel_holds_only_its_own_helpers():
    def files(op):
        return {path for path, _ in read_kernel(LIBRARY / op / f"{op}_implementation_triton.py").snapshot.files}

    cat, norm = files("cat"), files("native_batch_norm")
    assert cat & norm and not [path for path in cat if "norm" in path] and len(norm - cat) > 1


def test_includes_are_followed_through_folders(tmp_path):
    file = write(tmp_path / "neg/neg_implementation_v1.cpp", '#include "../common/a.h"')
    write(tmp_path / "common/a.h", '# include "deep/b.inc"')
    write(tmp_path / "common/deep/b.inc", "")
    assert {path for path, _ in read_kernel(file).snapshot.files} > {"common/a.h", "common/deep/b.inc"}


def test_a_helper_that_is_edited_during_a_run_does_not_reach_it(tmp_path):
    helper = write(tmp_path / "k/common/__init__.py", "LOW = 0")
    body = f"""
        open({str(helper)!r}, "w").write("LOW = 9")
        if len(x) == 1: os.abort()
        from common import LOW
        return x.clamp_min(LOW)
    """
    write_kernel(tmp_path / "k", body)
    cases, options = opgauge.load_cases(relu_trace(tmp_path, 2)), {"device": "cpu", "edge": False, "timing": False}
    runs = [opgauge.run(cases, kernels=tmp_path / "k", out=tmp_path / "run", **options) for _ in range(2)]
    assert [results[1].status for results in runs] == ["passed", "wrong"]
    assert str(tmp_path / "k/relu/relu_implementation_v1.py") in runs[0][0].message


def test_helpers_of_one_name_stay_apart(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "helper", users_own := object())
    for op, body in (("abs", "x.maximum(-x)"), ("relu", "x.clamp_min(0)")):
        write_kernel(tmp_path, "import helper\nreturn helper.apply(x)", folder=op)
        write(tmp_path / op / "helper.py", f"def apply(x): return {body}")
    with opgauge.enable(tmp_path, device="cpu"):
        x = torch.tensor([-1.0, 2.0])
        assert (x.relu().tolist(), x.abs().tolist()) == ([0, 2], [1, 2])
    assert sys.modules["helper"] is users_own


def test_an_operators_folder_does_not_hide_an_installed_module(tmp_path):
    write_kernel(tmp_path, "return copy.copy(x) + numpy.ones(1)[0]", prelude="import copy, numpy")
    for name in ("copy/__init__.py", "numpy.py"):
        write(tmp_path / name, "raise KeyError")
    with opgauge.enable(tmp_path, device="cpu"):
        assert torch.zeros(1).relu().item() == 1


def test_too_much_to_load_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reachable, "MAX_BYTES", 1000)
    file = write_kernel(tmp_path, "pass", prelude=f"{HERE}HERE / 'weights'")
    write(tmp_path / "relu/weights/large", "x" * 1000)
    with pytest.raises(opgauge.OpgaugeError, match=r"weights/large among them, are past the limit"):
        read_kernel(file)


def test_several_directories_are_judged_side_by_side_and_a_stray_folder_is_named(tmp_path, caplog):
    write_kernel(tmp_path / "a", "return x.clamp_min(0)")
    write_kernel(tmp_path / "b", "return x - 9")
    write_kernel(tmp_path / "b", "return x", folder="gleu")
    gelu = write_trace(tmp_path / "other.txt", "aten.gelu.default", "((T([3], f32),), {})")
    kernels = [tmp_path / "a", tmp_path / "b", "aten", tmp_path / "a"]
    options = {"device": "cpu", "edge": False, "timing": False, "out": tmp_path / "run"}
    results = opgauge.run(opgauge.load_cases(relu_trace(tmp_path, 1), gelu), kernels=kernels, **options)
    assert [(each.kernel, each.status) for each in opgauge.load_results(tmp_path / "run")] == [
        ("a/relu_implementation_v1", "passed"),
        ("b/relu_implementation_v1", "wrong"),
        *[("aten", "passed")] * 2,
    ]
    assert str(tmp_path / "b/relu/relu_implementation_v1.py") in results[1].reproduce
    assert "gleu/ (did you mean gelu/?)" in caplog.text
