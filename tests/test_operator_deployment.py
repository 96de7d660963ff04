"""Kernels for ATen's operators in a model: through the gate in eager mode, and in Inductor's graphs."""

import sys
from contextlib import closing

import pytest
import torch
from support import write_kernel
from torch import nn
from torch.testing import assert_close
from tuned import calls, compiled, training

import opgauge
from opgauge.deploy.deployment import Deployment
from opgauge.deploy.inductor import forget_compiled_code
from opgauge.deploy.loading import Loader
from opgauge.deploy.placement import Placement
from opgauge.deploy.router import NOT_WON
from opgauge.kernels.selection import KernelSet
from opgauge.tracing.recording import Recording
from opgauge.tuning.survey import CompiledCalls


@pytest.fixture
def marked_relu(tmp_path):
    """Its kernel adds 100, and has only tensors of five elements."""
    write_kernel(tmp_path, "return torch.from_numpy(x.detach().numpy().clip(0) + 100)")
    [kernel] = KernelSet(tmp_path).assign(["aten.relu.default"])["aten.relu.default"]
    with closing(Loader("cpu")) as loader:
        yield Deployment([Placement("aten.relu.default", kernel, ["((T([5], f32),), {})"])], loader)
    forget_compiled_code()


@pytest.mark.cpp
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_inductor_leaves_an_operator_to_its_kernel_for_as_long_as_it_is_installed(marked_relu, dynamic):
    function = torch.compile(lambda x: (x + 1).relu() * 2, fullgraph=True, dynamic=dynamic)
    with marked_relu.installed():
        assert [function(torch.zeros(size)).tolist() for size in (4, 5)] == [[2] * 4, [202] * 5]
    assert function(torch.zeros(5)).tolist() == [2] * 5


@pytest.mark.cpp
def test_a_call_without_a_kernel_does_not_enter_python(marked_relu):
    entered, tensors = [], [torch.zeros(4), torch.zeros(10)[::2], torch.zeros(5).double(), torch.zeros(5)]
    with marked_relu.installed():
        for each in tensors:
            sys.setprofile(lambda _, event, __: event == "call" and entered.append(len(entered)))
            result = each.relu()
            sys.setprofile(None)
            assert (bool(entered), float(result[0])) == ((True, 100) if each is tensors[-1] else (False, 0))
    assert marked_relu.counts["aten.relu.default"] == {
        ("aten", "no kernel won this case"): 3,
        ("relu_implementation_v1", ""): 1,
    }
    assert not tensors[-1].relu().any()


@pytest.mark.cpp
def test_installing_a_kernel_prints_no_warning(marked_relu, capfd):
    """PyTorch warns of the first override in a process, which may be the gate's."""
    torch.set_warn_always(True)
    try:
        with marked_relu.installed():
            assert "Overriding" not in capfd.readouterr().err
    finally:
        torch.set_warn_always(False)


@pytest.mark.cpp
@pytest.mark.parametrize(
    "layer", [nn.Conv2d(2, 3, 3), nn.MaxPool2d(2), nn.AvgPool2d(2)], ids=lambda each: type(each).__name__
)
def test_convolution_and_pooling_pass_the_gate_in_both_directions(tmp_path, layer):
    judged, other = (training(layer, layer, torch.randn(2, 2, side, side, requires_grad=True)) for side in (6, 8))
    with Recording("m") as recording:
        judged()
    expected, placements = [judged(), other()], []
    for case in (each for each in recording.cases if "conv" in each.op or "pool" in each.op):
        write_kernel(tmp_path, f"return torch.ops.{case.op}(*args)", folder=case.op.split(".")[1], parameters="*args")
        placements.append(Placement(case.op, KernelSet(tmp_path).assign([case.op])[case.op][0], [case.args]))
    with closing(Loader("cpu")) as loader, (deployment := Deployment(placements, loader)).installed():
        assert_close([judged(), other()], expected)
    assert calls(deployment) == {each.op: 1 for each in placements}
    assert [each[NOT_WON] for each in deployment.counts.values()] == [1, 1]
    # No router has seen the other call.
    assert [len(each._decisions) for each in deployment._routers.by_op.values()] == [1, 1]


def test_a_gradient_that_is_not_asked_for_stays_absent_in_a_compiled_graph(tmp_path):
    op, model, x = "aten.convolution_backward.default", nn.Conv2d(2, 3, 1, bias=False), torch.randn(2, 2, 4, 4)
    write_kernel(tmp_path, f"return torch.ops.{op}(*args)", folder="convolution_backward", parameters="*args")
    with (survey := CompiledCalls("cpu")).installed():
        expected = training(model, compiled(model), x)()
    [kernel], cases = KernelSet(tmp_path).assign([op])[op], [each.args for each in survey.cases("m") if each.op == op]
    with (
        closing(Loader("cpu")) as loader,
        (deployment := Deployment([Placement(op, kernel, cases)], loader)).installed(),
    ):
        assert_close(training(model, compiled(model), x)(), expected)
    forget_compiled_code()
    assert calls(deployment) == {op: 1}


def test_dynamo_does_not_look_into_a_kernel_that_was_enabled_without_a_run(tmp_path):
    write_kernel(tmp_path, "return x.clamp_min(0) + (1 if torch.compiler.is_compiling() else 100)")
    graphs = []

    @torch.compiler.disable(recursive=False)
    def uncompiled(x):
        return x.relu()

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    with opgauge.enable(tmp_path, device="cpu"):
        assert torch.compile(lambda x: uncompiled(x + 1), backend=backend)(torch.zeros(1)).tolist() == [101]
    assert len(graphs) == 1
