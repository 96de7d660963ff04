"""Finding a definition's reference in other people's code."""

from contextlib import closing

import pytest
import torch
import transformers
from torch.nn import functional as F
from tuned import found_in

from opgauge.deploy.loading import Loader

X, WEIGHT = torch.randn(2, 3, 8).bfloat16().requires_grad_(), torch.randn(8).bfloat16().requires_grad_()
SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 30, "head_dim": 4}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "use_cache": False, "pad_token_id": 0}


@pytest.fixture(scope="module")
def loader():
    with closing(Loader("cpu")) as loader:
        yield loader


def found(loader, step, *names):
    return {
        each.name: {a: c.count for a, c in own.calls.items()} for each, own in found_in(step, loader, names)[0].items()
    }


def in_function(loader, name, function, *args):
    return found(loader, lambda: torch.compile(function)(*args), name).get(name, {})


def norm(x, weight, *, dim=-1, power=2, wide=torch.float32, change=lambda each: each):
    h = x.to(wide)
    scale = torch.rsqrt(change((h**power).mean(dim, keepdim=True)) + 1e-5)
    return (scale * h).type_as(x) * weight


def test_another_spelling_is_found_with_its_own_epsilon(loader):
    assert in_function(loader, "rms_norm", lambda x, weight: norm(x, weight, dim=2), X, WEIGHT) == {
        "((T([2, 3, 8], bf16), T([8], bf16), 1e-05), {'_gradients': ['x', 'weight']})": 1
    }


def test_without_gradients_a_parameter_needs_none(loader):
    with torch.no_grad():
        assert list(in_function(loader, "rms_norm", norm, X, WEIGHT)) == [
            "((T([2, 3, 8], bf16), T([8], bf16), 1e-05), {})"
        ]


@pytest.mark.parametrize(
    "difference",
    [
        {"dim": 1},
        {"power": 4},
        {"wide": torch.float64},
        {"change": torch.Tensor.detach},
        {"change": lambda each: each.bfloat16().float()},
        {"change": lambda each: each.view(3, 2, 1).transpose(0, 1)},
    ],
    ids=["dimension", "constant", "dtype", "detached", "rounded", "permuted"],
)
def test_code_that_computes_something_else_is_not(loader, difference):
    assert not in_function(loader, "rms_norm", lambda x, weight: norm(x, weight, **difference), X, WEIGHT)


def keeps_the_middle(gate, up):
    return (middle := F.silu(gate)) * up, middle


def writes_meanwhile(gate, up):
    gate = gate + 1
    middle = F.silu(gate)
    gate.zero_()
    return middle * up, gate


def overwrites_its_input(gate, up):
    return F.silu(gate, inplace=True) * up


@pytest.mark.parametrize("function", [keeps_the_middle, writes_meanwhile, overwrites_its_input])
def test_a_pattern_whose_removal_would_be_noticed_is_left(loader, function):
    assert not in_function(loader, "swiglu", function, torch.randn(4, 6), torch.randn(4, 6))


def test_halves_of_one_tensor_and_writes_to_the_middle_are_fine(loader):
    def function(x):
        gate, up = x.chunk(2, -1)
        return F.silu(gate).mul_(up)

    half = "T([4, 3], f32, stride=(6, 1))"
    assert in_function(loader, "swiglu", function, torch.randn(4, 6)) == {f"(({half}, {half}), {{}})": 1}


def test_an_activation_that_works_in_place_is_found_in_training(loader):
    block = torch.nn.Sequential(torch.nn.BatchNorm2d(3, eps=1e-3), torch.nn.SiLU(inplace=True))
    [args] = found(loader, lambda: block(torch.ones(2, 3, 4, 4)), "batch_norm_silu")["batch_norm_silu"]
    assert args.endswith("0.1, 0.001), {'_gradients': ['weight', 'bias']})")


@pytest.mark.parametrize(("is_interleaved", "count"), [(False, 1), (True, 0)])
def test_a_rotation_of_other_pairs_is_not_rotary_embedding(loader, is_interleaved, count):
    def rotated(x):
        first, second = (x[..., ::2], x[..., 1::2]) if is_interleaved else (x[..., :2], x[..., 2:])
        return torch.cat((-second, first), dim=3)

    def function(q, k, cos, sin):
        return [each * cos[:, None] + rotated(each) * sin[:, None] for each in (q, k)]

    tensors = map(torch.randn, [(2, 4, 3, 4), (2, 2, 3, 4), (1, 3, 4), (1, 3, 4)])
    assert len(in_function(loader, "rotary_embedding", function, *tensors)) == count


def without_gradient(x):
    with torch.no_grad():
        return x.sin()


@pytest.mark.parametrize(
    ("meanwhile", "count"),
    [
        (lambda q, k: (q.sin(), k), 1),
        (lambda q, k: (q.add_(1), k), 0),
        (lambda q, k: (F.dropout(q), k), 0),
        (lambda q, k: (without_gradient(q), k), 0),
        (lambda q, k: (q, k + q.sum()), 0),
        (lambda q, k: (q, q), 0),
    ],
    ids=["plain", "writes", "random", "setting", "feeds", "is an operand"],
)
def test_an_early_use_of_one_output_is_postponed_only_if_nothing_can_tell(loader, meanwhile, count):
    def function(q, k, cos, sin):
        def rotated(x):
            return x * cos[:, None] + torch.cat((-x[..., 2:], x[..., :2]), dim=3) * sin[:, None]

        q, k = meanwhile(rotated(q), k)
        return q, rotated(k)

    tensors = map(torch.randn, [(2, 4, 3, 4), (2, 2, 3, 4), (1, 3, 4), (1, 3, 4)])
    assert len(in_function(loader, "rotary_embedding", function, *tensors)) == count


def test_a_loss_with_another_ignored_label_is_not_found(loader):
    logits, labels = torch.randn(6, 5), torch.randint(5, (6,))
    assert in_function(loader, "cross_entropy", lambda *args: F.cross_entropy(*args), logits, labels)
    assert not in_function(loader, "cross_entropy", lambda *a: F.cross_entropy(*a, ignore_index=0), logits, labels)


def test_llama_has_every_pattern_even_under_autocast(loader):
    model, tokens = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)), torch.randint(30, (2, 5))
    loss_of = torch.compile(lambda: model(tokens, labels=tokens).loss)
    wanted = {"rms_norm": 3, "add_rms_norm": 2, "swiglu": 1, "rotary_embedding": 1, "linear_cross_entropy": 1}
    seen = found(loader, torch.autocast("cpu", torch.bfloat16)(lambda: loss_of()), *wanted, "geglu")
    assert {name: sum(each.values()) for name, each in seen.items()} == wanted
    assert next(iter(seen["linear_cross_entropy"])).startswith("((T([10, 16], bf16), T([30, 16], bf16), T([10], i64))")
