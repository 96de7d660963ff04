"""`enable` still trusts a run that the release made, for exactly the kernel that was judged there."""

from pathlib import Path

import pytest
import torch

import opgauge

POW, WINNER = "aten.pow.Tensor_Scalar", "pow__Tensor_Scalar_implementation_v1"


@pytest.fixture(scope="module")
def this_hardware(warm_judge):
    cases = opgauge.load_cases("starter", ops="threshold_backward", max_bytes="1MB", sample=1)
    declines = "def threshold_backward_kernel_impl(*_): raise NotImplementedError"
    return warm_judge.submit(declines, cases, timing=False, edge=False).results()[0].hardware


@pytest.fixture(autouse=True)
def old_run(restore_run, this_hardware):
    restore_run("after", this_hardware)


def test_an_unchanged_kernel_gets_the_calls_that_it_won():
    with opgauge.enable("kernels", run="after", device="cpu") as session:
        won, other = torch.full((64, 512), 3.0).pow(4), torch.full((2,), 3.0).pow(4)
    assert won.unique().tolist() == other.unique().tolist() == [81]
    assert {(route.op, route.kernel, route.calls) for route in session.routes} == {(POW, WINNER, 1), (POW, "aten", 1)}
    assert set(session.left_out) == {
        ("aten.relu.default", "relu_implementation_v1"),
        ("aten.neg.default", "neg_implementation_v1"),
    }


@pytest.mark.parametrize(
    "file", [f"pow__Tensor_Scalar/{WINNER}.py", "pow__Tensor_Scalar/exponents.py", "arithmetic.py"]
)
def test_an_edit_to_the_kernel_or_a_helper_voids_its_win(file):
    with Path("kernels", file).open("a") as source:
        source.write("EDITED = True\n")
    with opgauge.enable("kernels", run="after", device="cpu") as session:
        torch.ones(64, 512).pow(4)
    assert session.routes == []
    assert "changed" in session.left_out[POW, WINNER]
