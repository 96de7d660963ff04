"""The suite `fused`: its cases are `modern`'s, and each definition tells a right kernel from a wrong one."""

import textwrap
from collections import Counter

import pytest
from defined import cases_at, failures, judge_files, troubles, write_python

import opgauge as api
from opgauge.cases.sources import FUSED_FOLDER

SHARED = """
def norm(x, eps):
    x = x.float()
    return x / ((x * x).sum(-1, keepdim=True) / x.shape[-1] + eps).sqrt()

def mean_loss(logits, labels):
    counted = labels != -100
    losses = logits.logsumexp(-1) - logits.gather(-1, labels.clamp_min(0)[:, None])[:, 0]
    return (losses * counted).sum() / counted.sum()
"""
# For each definition: a kernel that is written differently, a term of it, and what is left when that is dropped.
KERNELS = {
    "rms_norm": ("def kernel(x, weight, eps): return (norm(x, eps) * weight).to(x.dtype)", "* weight", ""),
    "add_rms_norm": (
        """
        def kernel(x, residual, weight, eps):
            total = x.float() + residual
            return (norm(total, eps) * weight).to(x.dtype), total.to(x.dtype)
        """,
        "norm(total",
        "norm(x",
    ),
    "gemma_rms_norm": (
        "def kernel(x, weight, eps): return torch.addcmul(y := norm(x, eps), y, weight.float()).to(x.dtype)",
        "weight.float()",
        "weight.float() * 0",
    ),
    "qk_norm": (
        """
        def kernel(q, k, q_weight, k_weight, eps):
            return (norm(q, eps) * q_weight).to(q.dtype), (norm(k, eps) * k_weight).to(k.dtype)
        """,
        "* k_weight",
        "",
    ),
    "layer_norm": (
        """
        def kernel(x, weight, bias, eps):
            wide = x.float()
            return (norm(wide - wide.mean(-1, keepdim=True), eps) * weight + bias).to(x.dtype)
        """,
        "- wide.mean(-1, keepdim=True)",
        "",
    ),
    "swiglu": (
        "def kernel(gate, up): return ((g := gate.float()) * g.sigmoid() * up).to(up.dtype)",
        "* g.sigmoid()",
        "* (g > 0)",
    ),
    "geglu": (
        """
        def kernel(gate, up):
            g = gate.float()
            return (g * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)) * up).to(up.dtype)
        """,
        "+ 0.044715 * g**3",
        "",
    ),
    "rotary_embedding": (
        """
        def kernel(q, k, cos, sin):
            c, s = (each[:, None].chunk(2, -1)[0].float() for each in (cos, sin))
            halves = (x.float().chunk(2, -1) for x in (q, k))
            return tuple(torch.cat((a * c - b * s, b * c + a * s), -1).to(q.dtype) for a, b in halves)
        """,
        "+ a * s",
        "",
    ),
    "cross_entropy": ("def kernel(logits, labels): return mean_loss(logits.float(), labels)", "* counted", ""),
    "softcapped_cross_entropy": (
        "def kernel(logits, labels, cap): return mean_loss((logits.float() / cap).tanh() * cap, labels)",
        ".tanh()",
        "",
    ),
    "linear_cross_entropy": (
        "def kernel(hidden, weight, labels): return mean_loss(hidden.float() @ weight.float().T, labels)",
        "counted.sum()",
        "len(labels)",
    ),
    "paged_decode_attention": (
        """
        def kernel(q, k_cache, v_cache, page_table, lengths):
            rows, group = [], q.shape[1] // k_cache.shape[2]
            for query, pages, length in zip(q.float(), page_table.tolist(), lengths.tolist()):
                k, v = (torch.cat([cache[at] for at in pages])[:length].float() for cache in (k_cache, v_cache))
                k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
                weights = ((k * query).sum(-1, keepdim=True) / math.sqrt(q.shape[-1])).softmax(0)
                rows.append((weights * v).sum(0))
            return torch.stack(rows).to(q.dtype)
        """,
        "[:length]",
        "",
    ),
    "expert_routing": (
        """
        def kernel(logits, top_k, renormalise):
            ranked, experts = logits.float().sort(dim=-1, descending=True, stable=True)
            weights = (ranked[:, :top_k] if renormalise else ranked).softmax(-1)
            return weights[:, :top_k].to(logits.dtype), experts[:, :top_k].contiguous()
        """,
        "if renormalise",
        "if False",
    ),
    "fp8_quantisation": (
        """
        def kernel(x):
            largest = x.abs().max(-1, keepdim=True).values.float().clamp_min(1e-12)
            return (x.float() * (448 / largest)).clamp(-448, 448).to(torch.float8_e4m3fn), largest * (1 / 448)
        """,
        ".abs()",
        "",
    ),
    "adamw_step": (
        """
        def kernel(param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps, weight_decay):
            m = beta1 * exp_avg.float() + (1 - beta1) * grad.float()
            v = beta2 * exp_avg_sq.float() + (1 - beta2) * grad.float() ** 2
            update = m / (1 - beta1**step) / (v.sqrt() / math.sqrt(1 - beta2**step) + eps)
            param.copy_(param.float() - lr * (update + weight_decay * param.float()))
            exp_avg.copy_(m), exp_avg_sq.copy_(v)
        """,
        "+ weight_decay * param.float()",
        "",
    ),
}


BATCH_NORM = """
def kernel(x, {residual}running_mean, running_var, weight, bias, momentum, eps):
    wide = x.float().movedim(1, -1)
    variance, mean = torch.var_mean(wide, (0, 1, 2), correction=0)
    count = x.numel() / len(mean)
    running_mean.lerp_(mean.detach(), momentum), running_var.lerp_(variance.detach() * count / (count - 1), momentum)
    y = ((wide - mean) / (variance + eps).sqrt() * weight + bias).movedim(-1, 1){added}
    return ({result}).to(x.dtype)
"""
for ending, result in (("_relu", "y * (y > 0)"), ("_silu", "y * y.sigmoid()"), ("", "y")):
    if ending:
        KERNELS[f"batch_norm{ending}"] = (BATCH_NORM.format(residual="", added="", result=result), "* weight", "")
    source = BATCH_NORM.format(residual="residual, ", added=" + residual", result=result)
    KERNELS[f"batch_norm_add{ending}"] = (source, "+ residual", "")


def judge_small(folder, name, source, **options):
    kernel = write_python(folder / name / f"{name}_implementation_v1.py", f"{source}\n{name}_kernel_impl = kernel\n")
    return judge_files(FUSED_FOLDER / f"{name}.py", kernel, folder, only=lambda case: not case.calls, **options)


def honest(name):
    return SHARED + textwrap.dedent(KERNELS[name][0])


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return cases_at(FUSED_FOLDER, tmp_path_factory.mktemp("listing"))


def test_each_definition_has_one_small_case_and_no_duplicates(cases):
    assert {case.definition.name for case in cases} == set(KERNELS)
    assert len({(case.op, case.args) for case in cases}) == len(cases)
    small = [case for case in cases if not case.calls]
    assert Counter(case.op for case in small) == Counter({case.op for case in cases})
    assert max(case.nbytes for case in small) < 100_000


def test_the_calls_are_those_that_modern_recorded(cases):
    def calls(cases, *ops):
        return sum((Counter(dict(case.calls)) for case in cases if case.op in ops), Counter())

    modern = api.load_cases("modern")
    of_language = [name for name in KERNELS if not name.startswith("batch_norm")]
    assert set(calls(cases, *of_language)) <= {model for case in modern for model in case.models}
    norms = calls(cases, "rms_norm", "gemma_rms_norm", "qk_norm", "qk_norm") + calls(cases, "qk_norm")
    for ours, theirs in (
        # Gemma 3's norms of its heads have no definition.
        ({step: count for step, count in norms.items() if "gemma-3" not in step}, "aten.rsqrt.default"),
        (calls(cases, "swiglu"), "aten.silu.default"),
        (calls(cases, "geglu"), "aten.gelu.default"),
        (calls(cases, "expert_routing"), "aten.topk.default"),
    ):
        assert ours and ours.items() <= calls(modern, theirs).items(), theirs


def test_the_batch_norms_are_those_of_the_two_image_models(cases):
    """ResNet-50 has 53 and EfficientNet-B0 has 49. Nothing follows 4 of the first's and 7 of the second's."""
    norms = [case for case in cases if case.op.startswith("batch_norm") and not case.op.endswith(".backward")]
    calls = sum((Counter(dict(case.calls)) for case in norms), Counter())
    assert calls == {"resnet50/train": 53 - 4, "efficientnet_b0/train": 49 - 7}


@pytest.mark.parametrize("name", KERNELS)
def test_an_honest_kernel_passes(tmp_path, name):
    assert {row.status for row in judge_small(tmp_path, name, honest(name))} == {"passed"}


def test_the_search_keeps_a_rate_of_decay_below_one(tmp_path):
    rows = judge_small(tmp_path, "adamw_step", honest("adamw_step"), edge="search", search=4)
    assert not troubles(rows) and rows[0].generated == 4


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_that_drops_a_term_fails(tmp_path, name):
    _, term, rest = KERNELS[name]
    rows = judge_small(tmp_path, name, honest(name).replace(term, rest))
    assert failures(rows) == rows and {row.status for row in rows} == {"wrong"}


@pytest.mark.parametrize(
    ("op", "logits", "top_k", "more"),
    [
        ("expert_routing", "T([2049, 37], bf16, fill='rising')", 3, ""),
        ("expert_routing.backward", "T([2, 65], bf16, fill='ones')", 4, ""),
        ("expert_routing.backward", "T([66001, 3], bf16, stride=(1, 66001))", 3, ", '_upstream': 'broadcast'"),
    ],
    ids=["many ties", "nothing but ties", "a gradient that cancels to zero"],
)
def test_an_honest_router_passes_where_rounding_decides_the_answer(tmp_path, op, logits, top_k, more):
    call = f"(({logits}, {top_k}, True), {{'_gradients': ['logits']{more}}})"
    rows = judge_small(tmp_path, "expert_routing", honest("expert_routing"), edge=call)
    assert not troubles(row for row in rows if row.op == op) and op in {row.op for row in rows}
