"""Timing under graph replay, with a graph of PyTorch's CPU operators and with a real CUDA graph."""

import pytest
import torch
from defined import judge_defined
from support import judge, runtime, write_kernel, write_trace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import opgauge
from opgauge.judge.candidate.in_process import InProcessKernel
from opgauge.judge.timing.sampler import FunctionSampler
from opgauge.runtimes.runtime import Graph

RELU = ("aten.relu.default", "((T([40, 50], f32),), {})", "x")


class Tape(TorchDispatchMode):
    """Like a capture, this sees only the operators that are launched, and refuses to wait for a value."""

    def __init__(self):
        super().__init__()
        self.launches = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        outputs = func(*args, **kwargs or {})
        if not (func.is_view or "empty" in func.__name__):
            self.launches.append((func, args, kwargs or {}, outputs))
        return outputs

    @torch.no_grad()
    def replay(self):
        for func, args, kwargs, outputs in self.launches:
            for captured, now in zip(tree_leaves(outputs), tree_leaves(func(*args, **kwargs)), strict=True):
                if captured is not None:
                    captured.copy_(now)


class TapedGraph(Graph):
    def warm_up(self, stage):
        stage()()

    def capture(self, stage, *, has_preparation):
        with Tape() as self.preparation:
            work = stage()
        assert has_preparation or not self.preparation.launches
        with Tape() as self.call:
            self.outputs = work()

    def stage(self):
        self.preparation.replay()
        return lambda: self.call.replay() or self.outputs


@pytest.fixture
def replaying(monkeypatch):
    monkeypatch.setattr(runtime("cpu"), "replays", True)
    monkeypatch.setattr(runtime("cpu"), "has_slow_waits", True)
    monkeypatch.setattr(runtime("cpu"), "graph", TapedGraph)


@pytest.mark.parametrize(
    ("op", "body"), [(RELU[0], "return x.clamp_min(0)"), ("aten.relu_.default", "return x.clamp_min_(0)")]
)
def test_a_right_kernels_replays_are_timed_in_place_of_its_calls(replaying, op, body):
    # Two checks, a warm-up, the capture and a last check.
    outcome = judge(
        op, *RELU[1:], f"calls.append(0)\nassert len(calls) <= 5\n{body}", prelude="calls = []", timing=True
    )
    assert (outcome.status, outcome.warnings) == ("passed", {}), outcome.message
    assert len(outcome.timing.samples["kernel"]) >= 8


def test_a_kernel_that_waits_for_a_value_cannot_be_captured(replaying):
    outcome = judge(*RELU, "return x.clamp(0, x.max().item())", timing=True)
    assert (outcome.status, outcome.check) == ("error", "graph")
    assert "cannot be captured" in outcome.message and "of the kernel's file" in outcome.message


def test_work_that_the_capture_misses_replays_wrongly(replaying):
    body = "y = torch.empty_like(x)\ny.numpy()[:] = x.numpy().clip(0)\nreturn y"
    outcome = judge(*RELU, body, timing=True)
    assert (outcome.status, outcome.check, "replays wrongly" in outcome.message) == ("wrong", "graph", True)


def test_a_peers_replays_are_checked(replaying, monkeypatch):
    def in_numpy(x):
        return torch.from_numpy(x.numpy().clip(0))

    assert judge(*RELU[:2], timing=True).timing.speedup
    monkeypatch.setattr(InProcessKernel, "sampler", lambda _: FunctionSampler(in_numpy, runtime("cpu")))
    assert judge(*RELU[:2], timing=True).check == "graph"


@pytest.mark.parametrize(
    ("op", "args", "reason"),
    [
        ("aten._local_scalar_dense.default", "((T([1], f32),), {})", "the baseline cannot be captured"),
        ("aten.unsqueeze_.default", "((T([3], f32), 0), {})", "an argument's shape"),
    ],
)
def test_a_case_that_no_graph_can_replay_passes_without_a_time(replaying, op, args, reason):
    outcome = judge(op, args, timing=True)
    assert (outcome.status, outcome.timing, reason in outcome.warnings["graph"]) == ("passed", None, True)


def test_a_backward_pass_is_replayed_after_its_forward_pass(replaying, tmp_path):
    definition = "def reference(x): return x.sin() * x\ndef cases(): yield (torch.randn(9, 9, requires_grad=True),)"
    rows = judge_defined(tmp_path, definition, "def kernel(x): return x * x.sin()", timing=True)
    assert [(row.status, bool(row.timing)) for row in rows] == [("passed", True)] * 2, [row.message for row in rows]


@pytest.mark.gpu
def test_real_graphs(tmp_path):
    stale = """
        if torch.cuda.current_stream() == torch.cuda.default_stream():
            return x.clamp_min(0)
        y = torch.empty_like(x)
        y[:1] = 0
        return y
    """
    bodies = {"right": "return x.clamp_min(0)", "stale": stale, "waits": "return x.clamp(0, x.abs().max().item())"}
    for name, body in bodies.items():
        write_kernel(tmp_path / "k", body, name=name)
    cases = opgauge.load_cases(write_trace(tmp_path / "relu.txt", *RELU[:2], "((T([4096, 1024], f16),), {})"))
    results = opgauge.run(cases, kernels=tmp_path / "k", device="cuda", edge=False, cuda_graph=True, out=tmp_path / "r")
    found = {(each.kernel.rpartition("_")[2], each.status, each.check, bool(each.timing)) for each in results}
    expected = {("right", "passed", None, True), ("stale", "wrong", "graph", False), ("waits", "error", "graph", False)}
    assert found == expected, [each.message for each in results]
    assert "graph replay" in results[0].timer


@pytest.mark.gpu
def test_aten_and_a_backward_pass_under_real_graphs(tmp_path):
    (definition := tmp_path / "wave.py").write_text(
        "import torch\ndef reference(x): return x.sin() * x\n"
        "def cases(): yield (torch.randn(99, 99, requires_grad=True),)"
    )
    sources = [
        write_trace(tmp_path / "mm.txt", "aten.mm.default", "((T([64, 64], f16), T([64, 64], f16)), {})"),
        write_trace(tmp_path / "view.txt", "aten._unsafe_view.default", "((T([2, 4], f32), [8]), {})"),
        write_trace(tmp_path / "item.txt", "aten._local_scalar_dense.default", "((T([1], f32),), {})"),
    ]
    cases = opgauge.load_cases(definition, *sources)
    for each in opgauge.run(cases, kernels="aten", device="cuda", edge=False, cuda_graph=True, out=tmp_path / "run"):
        assert (each.status, each.timing is None) == ("passed", "scalar" in each.op), (
            each.op,
            each.message,
            each.warnings,
        )
        assert "scalar" in each.op or each.timing.launches_nothing == ("view" in each.op)
