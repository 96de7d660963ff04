"""Fused attention and RMS norm, on the calls that PyTorch itself makes."""

import pytest
import torch
from support import judge, judge_case
from torch.nn.attention import SDPBackend, sdpa_kernel

import opgauge
from opgauge.records.kernel import Kernel

gpu = pytest.mark.gpu
BACKENDS = [
    ("cpu", SDPBackend.FLASH_ATTENTION),
    *(
        pytest.param("cuda", getattr(SDPBackend, f"{name}_ATTENTION"), marks=gpu)
        for name in ("FLASH", "EFFICIENT", "CUDNN")
    ),
]


def attention_cases(device, backend, kind):
    def made(heads, length):
        return torch.randn(2, length, heads, 64, dtype=torch.bfloat16, device=device).requires_grad_().transpose(1, 2)

    is_grouped = kind == "causal" and backend is not SDPBackend.EFFICIENT_ATTENTION
    query, key, value = made(4, 200), *(made(2 if is_grouped else 4, 200 if kind == "causal" else 136) for _ in "kv")
    takes_a_mask = device == "cpu" or backend is not SDPBackend.FLASH_ATTENTION
    mask = query.new_zeros(2, 1, 200, 136) if kind == "masked" and takes_a_mask else None
    with sdpa_kernel(backend), opgauge.trace() as recording, torch.set_grad_enabled(kind != "inference"):
        output = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=kind == "causal", enable_gqa=is_grouped
        )
        if kind != "inference":
            output.backward(torch.ones_like(output))
    return [case for case in recording.cases if "scaled_dot_product" in case.op]


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
@pytest.mark.parametrize("kind", ["causal", "masked", "inference"])
def test_aten_is_within_the_bound(device, backend, kind):
    cases = attention_cases(device, backend, kind)
    assert len(cases) == (1 if kind == "inference" else 2)
    for case in cases:
        outcome = judge_case(case, Kernel(name="aten"), device=device, timing=True)
        assert (outcome.status, outcome.message) == ("passed", ""), case
        # The CPU's forward pass has a rough exponential, which shows in its float32 logsumexp.
        excused = ("output 1",) if case.op.endswith("for_cpu.default") else ()
        assert "accuracy" not in outcome.warnings or outcome.warnings["accuracy"].startswith(excused), outcome


@pytest.mark.parametrize(
    ("scores", "status"),
    [
        ("(s / 8).masked_fill(later.triu(1), -torch.inf)", "passed"),
        ("(s / 8).masked_fill(later.triu(2), -torch.inf)", "wrong"),
        ("(s / 8.4).masked_fill(later.triu(1), -torch.inf)", "wrong"),
    ],
)
def test_a_small_mistake_in_attention_is_found(scores, status):
    body = f"""
        s, later = q.float() @ k.float().mT, torch.ones(512, 512, dtype=torch.bool)
        exact = (s / 8).masked_fill(later.triu(1), -torch.inf)
        return ({scores}).softmax(-1).bfloat16() @ v, exact.logsumexp(-1)
    """
    args = f"(({'T([1, 2, 512, 64], bf16), ' * 3}0.0, True), {{}})"
    outcome = judge("aten._scaled_dot_product_flash_attention_for_cpu.default", args, "q, k, v, p, causal", body)
    assert (outcome.status, "accuracy" in outcome.warnings) == (status, False)


def test_a_backward_pass_with_dropout_is_skipped_with_the_reason():
    args = f"(({'T([1, 2, 8, 16], f32), ' * 5}T([1, 2, 8], f32), 0.1, False), {{}})"
    outcome = judge("aten._scaled_dot_product_flash_attention_for_cpu_backward.default", args)
    assert (outcome.status, "dropout mask" in outcome.message) == ("skipped", True)


@gpu
@pytest.mark.parametrize("eps", [None, 1e-6])
def test_fused_rms_norm(eps):
    source, weight = (torch.ones(size, device="cuda").bfloat16().requires_grad_() for size in ((7, 96), (96,)))
    with opgauge.trace() as recording:
        torch.nn.functional.rms_norm(source, [96], weight, eps).backward(torch.ones_like(source))
    cases = [case for case in recording.cases if "rms_norm" in case.op]
    assert len(cases) == 2
    for case in cases:
        for edge in (None, "small_values"):
            outcome = judge_case(case, Kernel(name="aten"), device="cuda", edge=edge)
            assert (outcome.status, outcome.message, outcome.warnings) == ("passed", "", {})
