"""Kernels with the faults that people ship get their folder's `expect` from a default run, and pass once mended."""

import runpy
from pathlib import Path

import pytest
import torch
from support import THOROUGH

import opgauge

HERE = Path(__file__).parent
WINOGRAD = HERE / "faults" / "honest_winograd"
# Truncating to bfloat16 loses less than the few roundings that any kernel is allowed.
WITHIN_THE_BOUND = HERE / "reported" / "tt_metal_57408"
FAULTS = sorted({path.parent for path in HERE.glob("faults/*/expect")} - {WINOGRAD})
REPORTED = sorted({path.parent for path in HERE.glob("reported/*/expect")} - {WITHIN_THE_BOUND})


@pytest.fixture(scope="module")
def judge():
    with opgauge.Judge(device="cpu", workers=1) as warm:
        yield warm


def kernel_file(folder):
    (path,) = folder.glob("kernels/*/*.py")
    return path


def judged(judge, folder, edit=lambda source: source, **options):
    source, cases = edit(kernel_file(folder).read_text()), opgauge.load_cases(folder / "cases.txt")
    return judge.submit(source, cases, fail_fast=True, **options).results()


def verdict(results):
    statuses = {each.status for each in results}
    if any(each.failed for each in results):
        return "fails"
    return "delegated" if "delegated" in statuses else "passes" if "passed" in statuses else "not judged"


@pytest.mark.parametrize("folder", FAULTS + REPORTED, ids=lambda folder: folder.name)
def test_a_fault_gets_what_its_folder_expects(judge, folder):
    assert verdict(judged(judge, folder, timing=folder in FAULTS)) == (folder / "expect").read_text().strip()


@pytest.mark.parametrize(
    "folder", [each for each in FAULTS if "BUG = True" in kernel_file(each).read_text()], ids=lambda folder: folder.name
)
def test_without_its_fault_it_passes(judge, folder):
    results = judged(
        judge,
        folder,
        lambda source: source.replace("BUG = True", "BUG = False"),
        timing=False,
        search=None if THOROUGH else 48,
    )
    assert verdict(results) == "passes", [each.message for each in results if each.failed]


def test_a_truncating_cast_fails_under_a_tighter_tolerance(judge):
    assert verdict(judged(judge, WITHIN_THE_BOUND, timing=False, tolerance=0.1)) == "fails"


@pytest.mark.thorough
def test_winograd_passes_once_it_declines_the_arguments_that_it_ignores(judge):
    guard = "if (s, p, dl, t, g) != ([1, 1], [1, 1], [1, 1], False, 1) or "
    results = judged(judge, WINOGRAD, lambda source: source.replace("if w.shape", f"{guard}w.shape"), timing=False)
    assert verdict(results) == "passes", [each.message for each in results if each.failed]
    assert any("tiles" in each.warnings for each in results)


def test_winograd_that_ignores_its_arguments_is_wrong_and_fails(judge):
    kernel = runpy.run_path(str(kernel_file(WINOGRAD)))["convolution_kernel_impl"]
    tensors = torch.ones(1, 1, 5, 5), torch.ones(1, 1, 3, 3), torch.zeros(1)
    dilated = (*tensors, [1, 1], [2, 2], [2, 2], False, [0, 0], 1)
    assert (kernel(*dilated)[0, 0, 1, 1], torch.convolution(*dilated)[0, 0, 1, 1]) == (9, 4)
    results = judged(judge, WINOGRAD, timing=False)
    assert verdict(results) == "fails"
