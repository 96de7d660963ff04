import pytest
from support import write_kernel

from opgauge import OpgaugeError
from opgauge.kernels.layout import kernel_files
from opgauge.kernels.selection import KernelSet

OPS = [
    "aten.add.Tensor",
    "aten.add_.Tensor",
    "aten.max.default",
    "aten.max.dim",
    "aten._softmax.default",
    "ai.onnx.Scan",
]


def folders(root, *names):
    for name in names:
        write_kernel(root, "pass", folder=name)
    assigned = KernelSet(root).assign(OPS)
    return {op: [kernel.function.removesuffix("_kernel_impl") for kernel in found] for op, found in assigned.items()}


def test_a_folder_stands_for_one_overload(tmp_path):
    assert folders(tmp_path, "add___Tensor", "max", "_softmax__default", "ai__onnx__Scan") == {
        "aten.add_.Tensor": ["add___Tensor"],
        "aten.max.default": ["max"],
        "aten._softmax.default": ["_softmax__default"],
        "ai.onnx.Scan": ["ai__onnx__Scan"],
    }


@pytest.mark.parametrize("left", ["__pycache__/relu_implementation_a.cpython-312.pyc", "build/relu_implementation_a.o"])
def test_an_operators_folder_is_still_found_once_its_kernel_has_been_imported_or_built(tmp_path, left):
    kernel, other = tmp_path / "relu" / "relu_implementation_a.py", tmp_path / "relu" / left
    other.parent.mkdir(parents=True)
    kernel.touch()
    other.touch()
    assert kernel_files(kernel.parent) == [kernel]


def test_in_the_older_layout_it_stands_for_all(tmp_path):
    assert folders(tmp_path, "add", "max") == {
        "aten.add.Tensor": ["add"],
        "aten.max.default": ["max"],
        "aten.max.dim": ["max"],
    }


def test_every_implementation_is_found_and_one_can_be_chosen(tmp_path):
    first, _ = (write_kernel(tmp_path, "pass", name=name, folder="max") for name in "ab")
    (tmp_path / "max" / "notes.py").touch()

    def names(choice):
        return [kernel.name for kernel in KernelSet(choice).assign(OPS)["aten.max.default"]]

    assert names(tmp_path) == names(tmp_path / "max") == ["max_implementation_a", "max_implementation_b"]
    assert names(first) == ["max_implementation_a"]


def test_a_directory_without_kernels_says_what_it_expects(tmp_path):
    with pytest.raises(OpgaugeError, match=r"relu/relu_implementation_v1\.py"):
        KernelSet(tmp_path)


def test_a_kernel_directory_named_compile_is_not_the_peer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert KernelSet("compile").assign(["aten.relu.default"])["aten.relu.default"][0].name == "compile"
    write_kernel(tmp_path / "compile", "return x")
    assert KernelSet("compile").assign(["aten.relu.default"])["aten.relu.default"][0].name == "relu_implementation_v1"
