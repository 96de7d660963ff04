"""Fused kernels in a model, eagerly and under torch.compile. The model's results must stay what they were."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from test_patterns import SMALL
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten
from torch.utils.checkpoint import checkpoint
from tuned import SWIGLU, Mlp, calls, compiled, copying, deployed, training, write, write_kernels

from opgauge.deploy.patterns.reference import Call

pytestmark = pytest.mark.filterwarnings("ignore:.*when there are global hooks")

EAGER_OR_SLOWLY_COMPILED = [lambda each: each, pytest.param(compiled, marks=pytest.mark.thorough)]
both_modes = pytest.mark.parametrize("wrap", [lambda each: each, compiled], ids=["eager", "compiled"])


@both_modes
@pytest.mark.parametrize("setting", ["plain", "autocast", "checkpoint"])
def test_a_fused_kernel_gets_its_pattern_forward_and_backward(tmp_path, device, wrap, setting):
    model, x = Mlp().to(device), torch.randn(2, 5, 8, device=device)

    def run(x):
        with torch.autocast(device, torch.bfloat16, enabled=setting == "autocast"):
            return checkpoint(model, x, use_reentrant=False) if setting == "checkpoint" else model(x)

    step, expected = training(model, wrap(run), x), training(model, run, x)()
    with deployed(step, write_kernels(tmp_path, swiglu=SWIGLU), device=device) as deployment:
        assert_close(step(), expected, **{"rtol": 0.03, "atol": 0.003} if setting == "autocast" else {})
        assert calls(deployment) == {"swiglu": 2 if setting == "checkpoint" else 1}
    assert "forward" in vars(Mlp) and not hasattr(Mlp.forward, "__wrapped__")


@pytest.mark.parametrize("first", [5, 7])
@pytest.mark.parametrize(
    "wrap", [lambda each: each, lambda each: compiled(each, dynamic=True)], ids=["eager", "compiled"]
)
def test_a_shape_that_was_not_judged_goes_to_pytorch(tmp_path, wrap, first):
    model = Mlp()
    run, inputs = wrap(model), {size: torch.randn(size, 8) for size in (5, 7, 9)}
    expected = {size: training(model, model, x)() for size, x in inputs.items()}
    with deployed(training(model, model, inputs[5]), write_kernels(tmp_path, swiglu=SWIGLU)) as deployment:
        for size in (first, 5, 9, 5):
            before = calls(deployment)["swiglu"]
            torch._dynamo.mark_dynamic(inputs[size], 0) if run is not model else None
            assert_close(training(model, run, inputs[size])(), expected[size])
            assert calls(deployment)["swiglu"] - before == (size == 5)


def test_a_hook_that_is_added_later_still_runs_in_eager_mode(tmp_path):
    model, x = Mlp(), torch.randn(5, 8)
    with deployed(lambda: model(x), write_kernels(tmp_path, swiglu=SWIGLU)) as deployment:
        model(x)
        model.up.register_forward_hook(lambda *args: 0 * args[-1])
        assert_close(model(x), model.gate(x))
    assert calls(deployment) == {"swiglu": 2}


OVERWRITING = """
import torch

class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate.clone(), up.clone())
        out = torch.nn.functional.silu(gate) * up
        gate.data.fill_(7)
        return out.mT.contiguous().mT

    @staticmethod
    def backward(ctx, grad):
        gate, up = ctx.saved_tensors
        found = torch.ops.aten.silu_backward(grad * up, gate), grad * torch.nn.functional.silu(gate)
        grad.data.fill_(7)
        return found

def swiglu_kernel_impl(gate, up):
    return SwiGLU.apply(gate, up)
"""


@both_modes
def test_a_kernel_that_overwrites_its_scratch_or_has_other_strides_harms_nothing(tmp_path, wrap):
    """`Mlp` needs the gate afterwards, and its last sum hands one gradient to both of its terms."""
    model, x = Mlp(), torch.randn(5, 8)
    step, expected = training(model, wrap(model), x), training(model, model, x)()
    with deployed(step, write_kernels(tmp_path, swiglu=OVERWRITING)) as deployment:
        assert_close(step(), expected)
    assert calls(deployment) == {"swiglu": 1}


@both_modes
def test_a_call_that_the_kernel_declines_gets_the_reference(tmp_path, wrap):
    fussy = SWIGLU.replace(
        "    return SwiGLU", "    if gate.abs().max() > 50: raise NotImplementedError\n    return SwiGLU"
    )
    model, x = Mlp(), torch.randn(5, 8)
    run, expected = wrap(model), training(model, model, 1000 * x)()
    with deployed(training(model, run, x), write_kernels(tmp_path, swiglu=fussy)) as deployment:
        assert_close(training(model, run, 1000 * x)(), expected, rtol=1e-4, atol=0)
    assert deployment.counts == {"swiglu": {("aten", "swiglu_implementation_v1 declined"): 1}}


def test_each_compiled_call_keeps_its_own_numbers_until_its_backward_pass(tmp_path):
    scaled = SWIGLU.replace(
        "save_for_backward(gate, up, sigmoid)",
        "top = float(up.abs().max())\n        ctx.save_for_backward(gate, up / ctx.top, sigmoid)",
    )
    scaled = scaled.replace("ctx.saved_tensors", "ctx.saved_tensors\n        up = up * ctx.top")
    model, x = Mlp(), torch.randn(5, 8)
    run, expected = compiled(model), training(model, lambda x: model(x) + model(3 * x), x)()
    step = training(model, lambda x: run(x) + run(3 * x), x)
    with deployed(step, write_kernels(tmp_path, swiglu=scaled)) as deployment:
        assert_close(step(), expected)
    assert calls(deployment) == {"swiglu": 2}


def test_a_kernel_that_hides_a_tensor_from_autograd_is_kept_out_of_compiled_code(tmp_path):
    hiding = SWIGLU.replace("ctx.save_for_backward(gate, up, sigmoid)", "ctx.kept = gate, up, sigmoid")
    model, x = Mlp(), torch.randn(5, 8)
    with deployed(
        lambda: model(x), write_kernels(tmp_path, swiglu=hiding.replace("saved_tensors", "kept"))
    ) as deployment:
        assert_close(compiled(model)(x), model(x))
    assert calls(deployment) == {"swiglu": 1}
    assert "save_for_backward" in deployment.limits["swiglu", "swiglu_implementation_v1"]


NORM_RELU = """
import torch

def reference(x, mean, variance, weight, bias, momentum, eps):
    return torch.nn.functional.batch_norm(x, mean, variance, weight, bias, True, momentum, eps).relu()

def cases():
    trained = [torch.randn(3, requires_grad=True) for _ in range(2)]
    yield torch.randn(2, 3, 4, 4, requires_grad=True), torch.randn(3), torch.rand(3), *trained, 0.1, 1e-5
"""


@pytest.mark.parametrize("wrap", EAGER_OR_SLOWLY_COMPILED, ids=["eager", "compiled"])
def test_a_users_definition_updates_running_statistics_once(tmp_path, wrap):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4, 1e-3, 0.3), nn.ReLU(inplace=True), nn.Conv2d(4, 2, 1))
    x, definition = torch.randn(2, 3, 5, 5), write(tmp_path / "norm_relu.py", NORM_RELU)
    step, expected = training(model, wrap(model), x), training(model, model, x)()
    with deployed(step, write_kernels(tmp_path, norm_relu=copying("norm_relu")), [definition]) as deployment:
        assert_close(step(), expected)
    assert (calls(deployment), deployment.limits) == ({"norm_relu": 1}, {})


SCALED = """
import torch

class reference(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x.tanh() * self.weight

def cases():
    yield torch.randn(3, 8, requires_grad=True)
"""
AS_A_FUNCTION = "def scaled_kernel_impl(x, weight): return weight * (2 * (2 * x).sigmoid() - 1)"
AS_A_MODULE = SCALED.replace("reference", "ModelNew").replace("weight", "gain").partition("def cases")[0]


@pytest.mark.parametrize("kernel", [AS_A_FUNCTION, AS_A_MODULE], ids=["function", "module"])
def test_a_kernel_for_a_module_gets_the_models_weights(tmp_path, kernel):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.randn(8))

        def forward(self, x):
            return torch.tanh(x + self.scale).mul(self.scale)

    model = Model()
    step = training(model, model, torch.randn(5, 8))
    expected, definition = step(), write(tmp_path / "scaled.py", SCALED)
    with deployed(step, write_kernels(tmp_path, scaled=kernel), [definition]) as deployment:
        assert_close(step(), expected)
    assert calls(deployment) == {"scaled": 1}


@pytest.mark.parametrize("wrap", EAGER_OR_SLOWLY_COMPILED, ids=["eager", "compiled"])
def test_an_unchanged_llama_gets_every_kernel_and_the_larger_pattern_wins(tmp_path, wrap):
    model, tokens = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)), torch.randint(30, (2, 5))
    run, wanted = wrap(model), {"add_rms_norm": 2, "rms_norm": 1, "rotary_embedding": 1, "cross_entropy": 1}
    expected = training(model, lambda: model(tokens, labels=tokens).loss)()
    step = training(model, lambda: run(tokens, labels=tokens).loss)
    with deployed(
        step, write_kernels(tmp_path, swiglu=SWIGLU, **{each: copying(each) for each in wanted})
    ) as deployment:
        assert_close(step(), expected)
    assert calls(deployment) == wanted | {"swiglu": 1}


@pytest.mark.parametrize("wrap", EAGER_OR_SLOWLY_COMPILED, ids=["eager", "compiled"])
def test_phi_3_gets_the_kernel_for_the_part_of_each_head_that_it_rotates(tmp_path, wrap):
    config = transformers.Phi3Config(**SMALL | {"head_dim": 8}, partial_rotary_factor=0.5, eos_token_id=1)
    model, tokens = transformers.Phi3ForCausalLM(config), torch.randint(30, (2, 5))
    run, expected = wrap(model), training(model, lambda: model(tokens).logits)()
    step = training(model, lambda: run(tokens).logits)
    with deployed(step, write_kernels(tmp_path, rotary_embedding=copying("rotary_embedding"))) as deployment:
        assert_close(step(), expected)
    assert calls(deployment) == {"rotary_embedding": 1}


def test_a_rewritten_eager_llama_still_needs_no_mask(tmp_path):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL))
    tokens = torch.randint(30, (2, 5))

    def attention_inputs():
        with torch.profiler.profile(record_shapes=True) as profiler:
            model(tokens, labels=tokens)
        return [each.input_shapes for each in profiler.events() if each.name == "aten::scaled_dot_product_attention"]

    expected, wanted = attention_inputs(), {"add_rms_norm": 4, "cross_entropy": 2}
    kernels = write_kernels(tmp_path, **{each: copying(each) for each in wanted})
    with deployed(lambda: model(tokens, labels=tokens), kernels) as deployment:
        model(tokens, labels=tokens)
        assert attention_inputs() == expected != []
        torch.compile(model, backend="eager", fullgraph=True)(tokens)
    assert calls(deployment) == wanted


@pytest.mark.gpu
def test_cuda_graphs_replay_a_fused_kernel_on_new_values(tmp_path):
    on_the_device = SWIGLU.replace("gate.detach().float().cpu().sigmoid().numpy()", "gate.sigmoid()")
    on_the_device = on_the_device.replace("torch.from_numpy(numpy.array(sigmoid)).to(gate.device)", "sigmoid")
    model, inputs = Mlp().cuda(), torch.randn(6, 5, 8, device="cuda")
    run, expected = compiled(model, mode="reduce-overhead"), [training(model, model, x)() for x in inputs]
    step = training(model, model, inputs[0])
    with deployed(step, write_kernels(tmp_path, swiglu=on_the_device), device="cuda") as deployment:
        assert_close([training(model, run, x)() for x in inputs], expected)
    # A replay runs no Python, and so is not counted.
    assert 0 < calls(deployment)["swiglu"] < len(inputs)


RANK = """
import sys, torch, tuned
from pathlib import Path

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
torch.manual_seed(0)
model, inputs = tuned.Mlp(), torch.randn(2, 5, 8)
expected = tuned.training(model, model, inputs)()[1:]
alone = tuned.training(model, model, inputs[rank])
with tuned.deployed(alone, tuned.write_kernels(folder / str(rank), swiglu=tuned.SWIGLU)) as deployment:
    shared = torch.nn.parallel.DistributedDataParallel(model)
    runs = [shared, *([torch.compile(shared)] if tuned.THOROUGH else [])]
    for run in runs:
        torch.testing.assert_close(tuned.training(model, run, inputs[rank])()[1:], expected)
assert tuned.calls(deployment) == {"swiglu": len(runs)}, deployment.counts
torch.distributed.destroy_process_group()
"""


def test_two_processes_average_a_kernels_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-c", RANK, str(tmp_path)]
    ranks = [
        subprocess.Popen([*command, rank], cwd=Path(__file__).parent, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        errors = [each.communicate(timeout=240)[1] for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    assert [each.returncode for each in ranks] == [0, 0], errors


@pytest.mark.parametrize("weights", [0, 1])
@pytest.mark.parametrize(
    "arguments",
    [
        lambda a, b: ((a, 0.5, None, b), {}),
        lambda a, b: ((3, a), {"other": b, "eps": 0.5}),
        lambda a, b: ((a,), {"other": b}),
        lambda a, b: (([a, b], [8], ()), {"dim": 1}),
    ],
)
def test_a_bound_kernel_gets_each_argument_in_its_place(arguments, weights):
    leaves, structure = tree_flatten(arguments(torch.ones(1), torch.ones(1)))
    function = Call([*leaves, torch.ones(1), torch.ones(1)], structure).bound(lambda *a, **k: (a, k), weights)
    positional, keyword = arguments("a", "b")
    assert function("a", "b", "weight", "buffer") == ((*positional, *["weight"] * weights), keyword)
