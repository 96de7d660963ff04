"""The library's WGSL Scan as a package of Hugging Face's format, and the command that keeps its digests true."""

import base64
import hashlib
import json
import shutil

import pytest
from support import SCAN_PACKAGE, judge_case, write_kernel

from opgauge import load_cases
from opgauge.cli import main
from opgauge.kernels.selection import KernelSet

SCAN = "ai.onnx.Scan"


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(SCAN_PACKAGE, tmp_path / "scan") / "build" / "webgpu"


def digest(package):
    return main(["digest", str(package)], standalone_mode=False)


def test_its_metadata_is_true(copy):
    shipped = json.loads((copy / "metadata.json").read_text())
    files = {file.name: file.read_bytes() for file in copy.iterdir() if file.name != "metadata.json"}
    digests = {name: base64.b64encode(hashlib.sha256(content).digest()).decode() for name, content in files.items()}
    assert shipped["digest"] == {"algorithm": "sha256", "files": digests}, f"run `opgauge digest {SCAN_PACKAGE}`"
    # The loader fetches only the files that are listed for a variant, so its includes must be among them.
    assert shipped["webgpu"]["variants"]["one_pass"] == ["scan.wgsl.jinja", "tile.wgsl.jinja"]
    assert (digest(copy), json.loads((copy / "metadata.json").read_text())) == (0, shipped)


def test_digest_ends_the_notice_that_an_edit_causes(copy, caplog):
    with (copy / "tile.wgsl.jinja").open("a") as template:
        template.write("// edited\n")
    KernelSet(copy).assign([SCAN])
    assert "the digest does not match for tile.wgsl.jinja" in caplog.text
    assert digest(copy) == 0
    caplog.clear()
    KernelSet(copy).assign([SCAN])
    assert (caplog.text, json.loads((copy / "metadata.json").read_text())["license"]) == ("", "Apache-2.0")


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("tile.wgsl.jinja", b"", b"\xef\xbb\xbf", "tile.wgsl.jinja: it starts with a byte order mark"),
        ("manifest.json", b"copy-state", b"absent", "has no template absent.wgsl.jinja"),
        ("metadata.json", b"{", b"", "metadata.json, line 2"),
    ],
)
def test_digest_refuses_what_the_loader_would(copy, capsys, file, old, new, words):
    (copy / file).write_bytes((copy / file).read_bytes().replace(old, new, 1))
    assert (digest(copy), words in capsys.readouterr().err) == (2, True)


def test_a_kernel_directory_has_its_packages_beside_its_other_kernels(tmp_path, copy):
    write_kernel(tmp_path, "return x", folder="ai__onnx__Scan")
    kernels = KernelSet(tmp_path)
    assert [each.name for each in kernels.assign([SCAN], "webgpu")[SCAN]] == [
        "ai__onnx__Scan_implementation_v1",
        "scan",
    ]
    assert (kernels.device("cpu"), len(kernels.assign([SCAN], "cpu")[SCAN])) == ("cpu", 1)


@pytest.mark.webgpu
def test_its_own_test_cases_pass_and_reach_every_variant():
    (kernel,) = KernelSet("library").assign([SCAN], "webgpu")[SCAN]
    cases = load_cases(SCAN_PACKAGE / "build" / "webgpu" / "test.json")
    outcomes = [judge_case(case, kernel, device="webgpu") for case in cases]
    assert {(each.status, each.message) for each in outcomes} == {("passed", "")}
    assert {each.variant for each in outcomes} == {"no_steps", "one_pass", "two_passes", "scanned_sums"}
