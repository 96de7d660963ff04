"""These tests compare each model-written imitation of a reported bug with ATen. They do not use the judge."""

import copy
import runpy
import tomllib
from pathlib import Path

import pytest
import torch

import opgauge
from opgauge.records.argument_text import parse_arguments
from opgauge.records.arguments import TensorSpec

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/cases.txt"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    torch.manual_seed(0)
    return request.param


def kernel(folder, *, bug):
    (path,) = folder.glob("kernels/*/*.py")
    function = runpy.run_path(str(path))[f"{path.parent.name}_kernel_impl"]
    assert function.__globals__["BUG"] is True
    function.__globals__["BUG"] = bug
    return function


def recorded_cases(folder):
    return opgauge.load_cases(folder / "cases.txt")


def trigger(folder):
    return runpy.run_path(str(folder / "trigger.py"))["arguments"]()


def drawn(value):
    if not isinstance(value, TensorSpec):
        return value
    dtype = getattr(torch, value.dtype.torch_name)
    if not dtype.is_floating_point:
        # No value repeats in a row, so these can also be indices to write to.
        return torch.rand(value.shape).argsort(-1).to(dtype)
    # A vector may be a variance, which cannot be negative.
    return (torch.rand if len(value.shape) == 1 else torch.randn)(value.shape, dtype=dtype)


def difference_from_aten(folder, function, args, kwargs, *, half_tolerance):
    """Says how the outputs, or the arguments after the call, differ from ATen's. Gives None if they agree."""
    _, name, overload = recorded_cases(folder)[0].op.split(".")
    aten = getattr(getattr(torch.ops.aten, name), overload)
    ours, theirs = copy.deepcopy((args, kwargs)), copy.deepcopy((args, kwargs))
    expected = aten(*theirs[0], **theirs[1])
    tolerance = half_tolerance if args[0].dtype == torch.bfloat16 else 1e-4
    try:
        actual = function(*ours[0], **ours[1])
        torch.testing.assert_close((actual, ours), (expected, theirs), rtol=tolerance, atol=tolerance, equal_nan=True)
    except (AssertionError, RuntimeError) as error:
        return str(error)
    return None


# This is below one step of bfloat16 near 1, so that a wrong rounding shows.
ON_TRIGGER = 1e-3
# ATen rounds to bfloat16 inside some operators, so on random values it is itself a few steps off.
ON_RECORDED = 2e-2


def test_the_bug_shows_on_its_trigger(folder):
    assert difference_from_aten(folder, kernel(folder, bug=True), *trigger(folder), half_tolerance=ON_TRIGGER)


def test_without_the_bug_the_trigger_is_right(folder):
    assert difference_from_aten(folder, kernel(folder, bug=False), *trigger(folder), half_tolerance=ON_TRIGGER) is None


@pytest.mark.parametrize("bug", [True, False])
def test_the_recorded_cases_are_small_and_do_not_show_the_bug(folder, bug):
    for case in recorded_cases(folder):
        assert case.nbytes < 200_000
        arguments = parse_arguments(case.args).map(drawn)
        call = arguments.positional, arguments.keyword
        assert difference_from_aten(folder, kernel(folder, bug=bug), *call, half_tolerance=ON_RECORDED) is None


def test_each_folder_describes_a_report_of_its_own():
    sources = [tomllib.loads((folder / "source.toml").read_text()) for folder in FOLDERS]
    assert all(source.keys() == {"url", "project", "fault", "trigger"} for source in sources)
    assert len({source["url"] for source in sources}) == len(FOLDERS) >= 20
