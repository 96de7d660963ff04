"""The search around a definition's case stays among the calls that its author could have meant, and reaches those."""

import ast

import pytest
import torch
from defined import failures, judge_defined, troubles
from support import judge

from opgauge.judge.accuracy.dithering import Dithering

SOFTMAX = """
    def reference(logits):
        return logits.softmax(-1)

    def cases():
        yield (torch.randn(8, 64).mul(3).round() + 4000,)
"""
RECURRENCE = """
    def reference(decay, gain, x):
        return torch.stack([decay[:, step] * gain[:, step] * x[:, step] for step in range(x.shape[1])], 1)

    def cases():
        yield tuple(torch.randn(3, 8) for _ in range(3))
"""
ATTENTION = """
    def reference(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    def cases():
        yield tuple(torch.randn(1, 2, 32, 16) for _ in range(3))
"""
EAGER_ATTENTION = ATTENTION.replace(
    "F.scaled_dot_product_attention(q, k, v)",
    "(q @ k.mT * q.shape[-1] ** -0.5).softmax(-1, dtype=torch.float32).to(q.dtype) @ v",
)
# As FlashAttention-2 rounds: the weights and their gradients before each product, and the output before its row sums.
FLASH = """
    class Flash(torch.autograd.Function):
        @staticmethod
        def forward(context, q, k, v):
            scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
            top = scores.amax(-1, keepdim=True)
            total = (weights := (scores - top).exp()).sum(-1, keepdim=True)
            out = (weights.to(v.dtype).float() @ v.float() / total).to(q.dtype)
            context.save_for_backward(q, k, v, out, top + total.log())
            return out

        @staticmethod
        def backward(context, grad):
            dtype, grad = grad.dtype, grad.float()
            q, k, v, out, logsumexp = (each.float() for each in context.saved_tensors)
            weights = (q @ k.mT * (scale := q.shape[-1] ** -0.5) - logsumexp).exp()
            scores = (weights * (grad @ v.mT - (grad * out).sum(-1, keepdim=True))).to(dtype).float()
            grads = scores @ k * scale, scores.mT @ q * scale, weights.to(dtype).float().mT @ grad
            return tuple(each.to(dtype) for each in grads)

    kernel = Flash.apply
"""
LAYER_NORM = """
    def reference(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()

    def cases():
        yield (torch.randn(16, 96).bfloat16(),)
"""
GATHER = """
    def reference(x, labels):
        return x.gather(1, labels[:, None])[:, 0] * 3

    def cases():
        yield torch.randn(16, 500, requires_grad=True), torch.randint(500, (16,))
"""
ROWS = """
    def reference(x):
        return x * x.sum(-1, keepdim=True)

    def cases():
        yield (torch.randn(32, 64),)
"""
ADAM = """
    def reference(mean, square):
        return mean / (square.sqrt() + 1e-8)

    def cases():
        yield torch.randn(999), torch.rand(999) + 0.01
"""


def searched(folder, definition, kernel):
    return judge_defined(folder, definition, kernel, edge="search", search=256)


def shapes_seen(folder, definition, parameters, answer):
    """Gives the shapes of each call that the kernel got."""
    log = folder / "shapes"
    kernel = f"""
        def kernel({parameters}):
            print([tuple(each.shape) for each in [{parameters}]], file=open({str(log)!r}, "a"))
            return {answer}
    """
    searched(folder, definition, kernel)
    return [ast.literal_eval(line) for line in log.read_text().splitlines()]


@pytest.mark.parametrize(("dtype", "status"), [("float", "passed"), ("half", "wrong")])
def test_a_softmax_may_round_its_logsumexp_to_float32_and_no_further(tmp_path, dtype, status):
    kernel = f"def kernel(x): return (x - x.logsumexp(-1, keepdim=True).{dtype}()).exp()"
    assert [row.status for row in judge_defined(tmp_path, SOFTMAX, kernel)] == [status]


@pytest.mark.thorough
def test_a_size_that_the_reference_would_ignore_stays_tied_to_the_others(tmp_path):
    calls = shapes_seen(tmp_path, RECURRENCE, "decay, gain, x", "decay * gain * x")
    assert all(len(set(shapes)) == 1 for shapes in calls)
    assert len({shapes[0] for shapes in calls}) > 10


def test_keys_and_values_keep_one_length_and_queries_need_not(tmp_path):
    calls = shapes_seen(tmp_path, ATTENTION, "q, k, v", "(q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v")
    assert all(k[2] == v[2] for _, k, v in calls)
    assert any(q[2] != k[2] for q, k, _ in calls)


def test_labels_stay_one_for_each_row_in_the_backward_pass_too(tmp_path):
    calls = shapes_seen(tmp_path, GATHER, "x, labels", "x[torch.arange(len(labels)), labels] * 3")
    assert all(x[0] == labels[0] for x, labels in calls)


def trained(attention):
    return attention.replace("32, 16)", "32, 16).bfloat16().requires_grad_()")


@pytest.mark.parametrize("definition", [ATTENTION, EAGER_ATTENTION], ids=["fused", "eager"])
@pytest.mark.parametrize("fills", [("", "low", ""), ("", "heavy_last", "heavy_last"), ("", "", "rising")])
def test_flash_attention_passes_where_its_gradients_cancel(tmp_path, definition, fills):
    values = {
        "": "torch.randn(1, 8, 11, 7)",
        "low": "torch.full((1, 8, 11, 7), -128.0) + torch.randn(1, 8, 1, 1)",
        "heavy_last": "torch.randn(1, 8, 11, 7) / 64 + 12 * (torch.arange(7) == 6)",
        "rising": "torch.randn(1, 8, 11, 7) / 4 + 40",
    }
    tensors = ", ".join(f"({values[each]}).half().requires_grad_()" for each in fills)
    definition = definition.replace("tuple(torch.randn(1, 2, 32, 16) for _ in range(3))", tensors)
    assert not troubles(judge_defined(tmp_path, definition, FLASH))


@pytest.mark.thorough
@pytest.mark.parametrize("definition", [ATTENTION, EAGER_ATTENTION], ids=["fused", "eager"])
def test_flash_attention_passes_the_search(tmp_path, definition):
    assert not failures(searched(tmp_path, trained(definition), FLASH))


@pytest.mark.parametrize("definition", [ATTENTION, EAGER_ATTENTION], ids=["fused", "eager"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (" - (grad * out).sum(-1, keepdim=True)", ""),
        ("(grad * out).sum", "(grad * out)[..., 1:].sum"),
        ("@ q * scale", "@ q * scale * 1.1"),
        ("(scores - top).exp()).sum(-1", "(scores - top).exp())[..., 1:].sum(-1"),
    ],
    ids=["no row sums", "short row sums", "a wrong scale", "a key left out of the total"],
)
def test_a_fault_in_flash_attention_is_found_on_the_recorded_case(tmp_path, definition, old, new):
    rows = judge_defined(tmp_path, trained(definition), FLASH.replace(old, new))
    assert {row.status for row in failures(rows)} == {"wrong"}


def test_pytorchs_own_layer_norm_passes_the_search_against_a_written_one(tmp_path):
    assert not failures(searched(tmp_path, LAYER_NORM, "def kernel(x): return F.layer_norm(x, x.shape[-1:])"))


@pytest.mark.parametrize(("slip", "status"), [("", "passed"), (" + 1e-4", "wrong")])
def test_an_answer_of_zero_may_come_from_terms_that_cancel(tmp_path, slip, status):
    definition = ROWS.replace("x * x.sum(-1, keepdim=True)", "x.log_softmax(-1)").replace("32, 64", "512, 1")
    rows = judge_defined(tmp_path, definition, f"def kernel(x): return x - x.exp().log(){slip}")
    assert [row.status for row in rows] == [status]


@pytest.mark.parametrize("formula", ["x.masked_fill(x < -1e30, 0) * 0", "x.clamp_min(-1) * 1e-20"])
def test_neither_a_mask_nor_a_tiny_answer_earns_that_allowance(tmp_path, formula):
    definition = ROWS.replace("x * x.sum(-1, keepdim=True)", formula)
    definition = definition.replace("torch.randn(32, 64)", "torch.randn(32, 64).index_fill(1, torch.tensor(0), -3e38)")
    answer = "x.clamp(-1, 1) * 1e-3" if formula.endswith("* 0") else "torch.zeros_like(x)"
    assert [row.status for row in judge_defined(tmp_path, definition, f"def kernel(x): return {answer}")] == ["wrong"]


def test_there_may_be_no_rows_but_a_row_is_never_empty(tmp_path):
    calls = shapes_seen(tmp_path, ROWS, "x", "(x.double() * x.double().sum(-1, keepdim=True)).to(x.dtype)")
    assert (min(rows for ((rows, _),) in calls), min(width for ((_, width),) in calls)) == (0, 1)


def test_a_misplaced_epsilon_is_found_on_tiny_values_of_a_positive_tensor(tmp_path):
    kernel = "def kernel(m, v): return (m.float() / {}).to(torch.result_type(m, v))"
    assert not troubles(searched(tmp_path / "right", ADAM, kernel.format("(v.float().sqrt() + 1e-8)")))
    found = failures(searched(tmp_path / "wrong", ADAM, kernel.format("(v.float() + 1e-12).sqrt()")))
    assert any("tiny values" in row.condition for row in found)


@pytest.mark.parametrize(("steps", "status"), [(3, "passed"), (64, "wrong")])
def test_one_error_is_not_counted_again_for_each_copy_of_a_broadcast_value(steps, status):
    body = f"return (torch.e ** x.double() * (1 + {steps} * 2**-23)).float()"
    assert judge("aten.exp.default", "((T([999], f32),), {})", "x", body, edge="broadcast").status == status


@pytest.mark.parametrize(
    ("formula", "is_a_choice"),
    [
        (lambda x: torch.nn.functional.silu(x @ x).softmax(-1).half() / 3, False),
        (lambda x: x.masked_fill(torch.arange(4) > 1, 0), False),
        (lambda x: x.where(x > 0, 0), True),
        (lambda x: x.round(), True),
        (lambda x: x.div(2, rounding_mode="floor"), True),
        (lambda x: x.to(torch.float8_e4m3fn), True),
        (lambda x: x.topk(2), True),
    ],
)
def test_dithering_knows_whether_rounding_could_flip_a_choice(formula, is_a_choice):
    x = torch.randn(4, 4)
    with Dithering(0, 1) as dithering:
        formula(x)
    assert dithering.has_seen_a_choice == is_a_choice
