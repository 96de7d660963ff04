"""A kernel still finds its own files in each of the ways that the release allowed."""

import pytest
import torch

import opgauge
from release.surface import command, json_rows

# Each layout has a kernel's imports, its expression for -1, and the files that it takes the number from.
LAYOUTS = {
    "helper_beside": ("import beside", "beside.SIGN", {"neg/beside.py": "SIGN = -1"}),
    "helper_at_the_top": ("from top import SIGN", "SIGN", {"top.py": "SIGN = -1"}),
    "helper_of_a_helper": (
        "from outer import SIGN",
        "SIGN",
        {"neg/outer.py": "from inner import SIGN", "inner.py": "SIGN = -1"},
    ),
    "package_at_the_top": (
        "import common.signs",
        "common.signs.SIGN * common.ONE",
        {"common/__init__.py": "ONE = 1", "common/signs.py": "from . import ONE\nSIGN = -ONE"},
    ),
    "package_beside": (
        "from parts import SIGN",
        "SIGN",
        {"neg/parts/__init__.py": "from parts.signs import SIGN", "neg/parts/signs.py": "SIGN = -1"},
    ),
    "package_without_init": ("from loose.signs import SIGN", "SIGN", {"loose/signs.py": "SIGN = -1"}),
    "another_operators_kernel": (
        "from sign.sign_implementation_v1 import SIGN",
        "SIGN",
        {"sign/sign_implementation_v1.py": "SIGN = -1"},
    ),
    "import_during_the_call": (
        "def sign():\n    from late import SIGN\n    return SIGN",
        "sign()",
        {"neg/late.py": "SIGN = -1"},
    ),
    "import_module": (
        "import importlib\nnamed = importlib.import_module('by_' + 'name')",
        "named.SIGN",
        {"by_name.py": "SIGN = -1"},
    ),
    "import_module_during_the_call": (
        "import importlib",
        "importlib.import_module('late_' + 'by_name').SIGN",
        {"neg/late_by_name.py": "SIGN = -1"},
    ),
    "data_file_beside": (
        "from pathlib import Path",
        "int(Path(__file__).with_name('sign.txt').read_text())",
        {"neg/sign.txt": "-1"},
    ),
    "data_file_in_a_folder_at_the_top": (
        "import json, pathlib\nTUNED = json.loads((pathlib.Path(__file__).parents[1] / 'tuned/neg.json').read_text())",
        "TUNED['sign']",
        {"tuned/neg.json": '{"sign": -1}'},
    ),
    "folder_put_on_the_path": (
        "import os, sys\nsys.path.insert(0, os.path.join(os.path.dirname(__file__), 'vendor'))\nimport vendored",
        "vendored.SIGN",
        {"neg/vendor/vendored.py": "SIGN = -1"},
    ),
}


def write_layout(folder, name):
    imports, sign, files = LAYOUTS[name]
    kernel = f"neg/neg_implementation_{name}.py"
    for path, text in {kernel: f"{imports}\ndef neg_kernel_impl(x):\n    return x * {sign}\n", **files}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder / kernel


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_judged_as_a_directory_an_operators_folder_or_a_file(project, warm_judge, name):
    file, cases = write_layout(project / "mine", name), opgauge.load_cases("cases", ops="neg")
    for kernels in (file.parent.parent, file.parent, file):
        submission = warm_judge.submit(kernels, cases, timing=False, edge=False)
        assert submission.passed(), (kernels, submission.feedback())


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_can_be_enabled(project, name):
    file = write_layout(project / "mine", name)
    with opgauge.enable("mine", device="cpu", ops="neg") as session:
        assert torch.ones(2).neg().tolist() == [-1, -1]
    assert [(route.kernel, route.calls) for route in session.routes] == [(file.stem, 1)]


def test_a_run_takes_them_all_in_one_directory(project):
    expected = {write_layout(project / "mine", name).stem: "passed" for name in LAYOUTS}
    done = command("run", "cases", "--kernels", "mine", "--device", "cpu", "--no-timing", "--no-edge")
    assert done.exit_code == 0, done
    assert {row["kernel"]: row["status"] for row in json_rows("results", "opgauge-run")} == expected


def test_in_the_older_backendbench_layout_a_folder_stands_for_every_overload(project, warm_judge):
    (project / "mine/add").mkdir(parents=True)
    (project / "mine/add/add_implementation_v1.py").write_text("def add_kernel_impl(x, y): return x - -y")
    (project / "adds.txt").write_text(
        "Operator: aten.add.Tensor\ncnt: 1, ((T([8], f32), T([8], f32)), {})\n"
        "Operator: aten.add.Scalar\ncnt: 1, ((T([8], f32), 2), {})\n"
    )
    submission = warm_judge.submit(project / "mine", opgauge.load_cases("adds.txt"), timing=False, edge=False)
    assert {each.op: each.status for each in submission} == {"aten.add.Tensor": "passed", "aten.add.Scalar": "passed"}
