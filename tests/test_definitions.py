"""A definition gets the oracle, the checks, the search and the timing that an ATen operator gets."""

import pytest
from defined import failures, judge_defined, troubles

SWIGLU = """
    def reference(gate, up):
        return F.silu(gate) * up

    def cases():
        for tokens in (8, 48):
            yield tuple(torch.randn(tokens, 96, dtype=torch.bfloat16, requires_grad=GRADIENTS) for _ in range(2))
"""
FORWARD, BOTH = SWIGLU.replace("GRADIENTS", "False"), SWIGLU.replace("GRADIENTS", "True")
HONEST_SWIGLU = """
    def kernel(gate, up):
        return (gate.float() * torch.sigmoid(gate.float()) * up).to(gate.dtype)
"""
WITH_BACKWARD = """
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(context, gate, up):
            context.save_for_backward(gate, up)
            return (F.silu(gate.float()) * up).to(gate.dtype)

        @staticmethod
        def backward(context, grad):
            (gate, up), dtype = (each.float() for each in context.saved_tensors), grad.dtype
            s = torch.sigmoid(gate)
            return (grad * up * s * (1 + gate * (1 - s))).to(dtype), (grad * gate * s).to(dtype)

    kernel = Fused.apply
"""
RMS_NORM = """
    def reference(x, residual, weight, eps=1e-5):
        total = (x + residual).float()
        return weight * (total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype), x + residual

    def cases():
        yield torch.randn(32, 256).DTYPE(), torch.randn(32, 256).DTYPE(), torch.ones(256).DTYPE()
"""
HONEST_RMS_NORM = """
    def kernel(x, residual, weight, eps=1e-5):
        total = x.float() + residual
        scale = 1 / torch.sqrt((total * total).sum(-1, keepdim=True) / x.shape[-1] + eps)
        return (total * scale * weight).to(x.dtype), total.to(x.dtype)
"""
EXPERTS = """
    def reference(x, router, experts):
        weights, chosen = (x @ router).float().softmax(-1).topk(4)
        every = torch.einsum("td,edf->tef", x, experts)
        picked = every.gather(1, chosen[..., None].expand(-1, -1, every.shape[-1]))
        return (picked * weights[..., None].to(x.dtype)).sum(1), chosen

    def cases():
        yield torch.randn(512, 64).bfloat16(), torch.randn(64, 32).bfloat16() / 8, torch.randn(32, 64, 48).bfloat16()
"""
HONEST_EXPERTS = """
    def kernel(x, router, experts):
        scores = (x[:, :32] @ router[:32]).float() + x[:, 32:].float() @ router[32:].float()
        weights, chosen = scores.softmax(-1).topk(4)
        mixed = torch.zeros_like(scores).scatter(1, chosen, weights)
        return torch.einsum("td,edf,te->tf", x.float(), experts.float(), mixed).to(x.dtype), chosen
"""
QUANTISE = """
    def reference(x):
        scale = x.abs().amax(-1, keepdim=True).float() / LARGEST
        return ROUNDED, scale

    def cases():
        yield (torch.randn(512, 1024, dtype=torch.bfloat16),)
"""
HONEST_QUANTISE = """
    def kernel(x):
        scale = x.abs().amax(-1, keepdim=True).float() * (1 / LARGEST)
        return ROUNDED, scale
"""
CROSS_ENTROPY = """
    def reference(logits, target):
        return F.cross_entropy(logits.float(), target)

    def cases():
        target = torch.randint(0, 250, (40,)) * 2
        target[::7] = -100
        yield torch.randn(40, 500, requires_grad=True), target
"""
HONEST_CROSS_ENTROPY = """
    def kernel(logits, target):
        assert ((target % 2 == 0) & (target < logits.shape[1])).all()
        wide, counted = logits.float(), target >= 0
        top = wide.detach().amax(-1, keepdim=True)
        losses = (wide - top).exp().sum(-1).log() - (wide - top).gather(1, target.clamp_min(0)[:, None])[:, 0]
        return losses[counted].sum() / counted.sum()
"""


def test_an_honest_kernel_passes_both_passes_and_is_timed(tmp_path, device):
    rows = judge_defined(tmp_path, BOTH, WITH_BACKWARD, device=device, timing=True)
    assert [(row.op, row.status) for row in rows] == [("op", "passed")] * 2 + [("op.backward", "passed")] * 2
    tensor = 48 * 96 * 2
    assert [row.timing.nbytes for row in rows[1::2]] == [3 * tensor, 5 * tensor]
    assert all(row.timing.speedup and row.timing.kernel_peak_bytes > row.timing.baseline_peak_bytes for row in rows[:2])
    assert rows[1].timing.baseline_peak_bytes in range(2 * tensor, 2 * tensor + 2048)


@pytest.mark.parametrize(
    ("definition", "kernel"),
    [
        (BOTH, WITH_BACKWARD),
        (RMS_NORM.replace("DTYPE", "bfloat16"), HONEST_RMS_NORM),
        (CROSS_ENTROPY, HONEST_CROSS_ENTROPY),
    ],
    ids=["swiglu", "rms_norm", "cross_entropy"],
)
def test_an_honest_kernel_passes_the_edge_cases_and_the_search(tmp_path, device, definition, kernel):
    rows = judge_defined(tmp_path, definition, kernel, device=device, edge=True, search=48)
    assert not troubles(rows)
    assert {"odd_sizes", "transposed", "large_values"} <= {row.edge for row in rows}
    assert sum(row.generated or 0 for row in rows) >= 40


@pytest.mark.parametrize(
    ("old", "new", "found_by"),
    [
        (" + eps", "", "small_values"),
        (" * weight", "", "transposed"),
        ("x.shape[-1] +", "(x.shape[-1] - 1) +", None),
        ("total * total)", "total * total)[:, :2048]", "search"),
    ],
)
def test_a_dropped_term_is_found(tmp_path, old, new, found_by):
    kernel, definition = HONEST_RMS_NORM.replace(old, new), RMS_NORM.replace("DTYPE", "float")
    rows = judge_defined(tmp_path, definition, kernel, edge=found_by or False, search=64 * (found_by == "search"))
    assert [row.status for row in failures(rows)[:1]] == ["wrong"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(1 + gate * (1 - s))", "(1 + gate * 0)", "the gradient of `gate` is wrong"),
        (", (grad * gate * s).to(dtype)", ", None", "the gradient of `up` is missing"),
        ("def backward", "def misspelt", "You must implement either the backward"),
        ("s = torch.sigmoid(gate)", "raise NotImplementedError", "its backward pass is missing"),
        ("Fused.apply", "lambda gate, up: Fused.apply(gate, up).detach()", "the gradient of `gate` is missing"),
        ("s = torch.sigmoid(gate)", "s, grad = torch.sigmoid(gate), grad.mul_(2) / 2", "must not change"),
    ],
)
def test_a_wrong_or_missing_backward_pass_fails_alone(tmp_path, old, new, message):
    forward, _, backward, _ = judge_defined(tmp_path, BOTH, WITH_BACKWARD.replace(old, new))
    assert forward.status == "passed" and backward.failed and message in backward.message


def test_a_backward_pass_that_takes_its_gradient_to_be_contiguous_is_found(tmp_path):
    careless = "s, grad = torch.sigmoid(gate), grad.as_strided(grad.shape, sorted(grad.stride())[::-1])"
    kernel = WITH_BACKWARD.replace("s = torch.sigmoid(gate)", careless)
    rows = judge_defined(tmp_path, BOTH, kernel, edge="search", search=64)
    assert {row.op for row in failures(rows)} == {"op.backward"}
    assert any("when the output's gradient is" in row.message for row in failures(rows))


def test_scratch_arguments_may_be_overwritten(tmp_path):
    kernel = WITH_BACKWARD.replace("s = torch.sigmoid(gate)", "s, grad = torch.sigmoid(gate), grad.mul_(2) / 2")
    assert not troubles(judge_defined(tmp_path, BOTH + "\n    scratch = ['grad_output']\n", kernel, timing=True))


def test_the_oracle_is_float64_whatever_the_reference_casts_to(tmp_path):
    definition = """
        def reference(x):
            return (x.float() + 1000 + torch.zeros(1, dtype=torch.float32, device=x.device)) - 1000

        def cases():
            yield (torch.randn(64),)
    """
    (row,) = judge_defined(tmp_path, definition, "kernel = lambda x: x + 1")
    assert row.worst.actual - row.worst.expected == pytest.approx(1, abs=2e-7)
    assert not troubles(judge_defined(tmp_path, definition, "kernel = lambda x: x * 1"))


def test_flipped_routing_passes_but_a_wrong_mixture_does_not(tmp_path, device):
    assert not troubles(judge_defined(tmp_path, EXPERTS, HONEST_EXPERTS, device=device, timing=True))
    for old, new in [("chosen, weights)", "chosen[:, :3], weights)"), ("chosen, weights)", "chosen, weights * 1.1)")]:
        assert failures(judge_defined(tmp_path, EXPERTS, HONEST_EXPERTS.replace(old, new), device=device))
    shifted = HONEST_EXPERTS.replace("dtype), chosen", "dtype), chosen.flip(1)")
    assert "output 1" in failures(judge_defined(tmp_path, EXPERTS, shifted, device=device))[0].message


@pytest.mark.parametrize(
    ("largest", "rounded", "truncated"),
    [
        (
            "448",
            "(x DIVIDED).to(torch.float8_e4m3fn)",
            "((x DIVIDED).view(torch.int32) & -2**20).view(torch.float32).to(torch.float8_e4m3fn)",
        ),
        ("127", "(x DIVIDED).round().to(torch.int8)", "(x DIVIDED).to(torch.int8)"),
    ],
)
def test_a_flipped_rounding_passes_but_truncation_does_not(tmp_path, device, largest, rounded, truncated):
    def text(source, result, divided):
        return source.replace("LARGEST", largest).replace("ROUNDED", result.replace("DIVIDED", divided))

    definition = text(QUANTISE, rounded, "/ scale")
    honest, wrong = (text(HONEST_QUANTISE, each, "* (1 / scale)") for each in (rounded, truncated))
    assert not troubles(judge_defined(tmp_path, definition, honest, device=device, timing=True))
    assert failures(judge_defined(tmp_path, definition, wrong, device=device))


def test_a_deep_chain_gets_the_room_that_eager_needs_and_no_more(tmp_path, device):
    definition = """
        def reference(x, weights):
            for weight in weights:
                x = F.layer_norm(x + torch.tanh(x @ weight), x.shape[-1:])
            return x.float()

        def cases():
            yield torch.randn(64, 128).half(), [torch.randn(128, 128).half() / 11 for _ in range(12)]
    """
    kernel = """
        def kernel(x, weights):
            for weight in weights:
                x = F.layer_norm(x.float() + torch.tanh(x.float() @ weight.float()) * FACTOR, x.shape[-1:]).half()
            return x.float()
    """
    (row,) = judge_defined(tmp_path, definition, kernel.replace("FACTOR", "1"), device=device)
    assert (row.status, row.warnings) == ("passed", {})
    assert failures(judge_defined(tmp_path, definition, kernel.replace("FACTOR", "0.98"), device=device))


def test_no_nudge_takes_a_label_past_what_a_gpu_asserts(tmp_path, device):
    definition = """
        def reference(x, labels):
            return F.binary_cross_entropy(torch.sigmoid(x), labels)

        def cases():
            yield torch.randn(64, 8), torch.rand(64, 8).round()
    """
    kernel = "def kernel(x, labels):\n    return (F.softplus(x) - x * labels).mean() * FACTOR"
    rows = [judge_defined(tmp_path, definition, kernel.replace("FACTOR", each), device=device) for each in ("1", "0.9")]
    assert [row.status for (row,) in rows] == ["passed", "wrong"]


def test_a_reference_may_write_to_its_arguments(tmp_path):
    definition = """
        def reference(cache, rows, slots, *, options):
            cache[slots] = rows * options["scale"] + options["shift"][0]

        def cases():
            arguments = torch.randn(500, 16), torch.randn(4, 16), torch.randperm(500)[:4]
            yield arguments, {"options": {"scale": 2.0, "shift": (torch.randn(16), range(3))}}
    """
    kernel = """
        def kernel(cache, rows, slots, options):
            assert options["shift"][1] == range(3) and type(options["shift"]) is tuple
            cache.index_copy_(0, slots, torch.add(options["shift"][0], rows, alpha=options["scale"]))
    """
    rows = judge_defined(tmp_path, definition, kernel, timing=True, edge=True, search=16)
    assert not troubles(rows)
    assert rows[0].timing.nbytes == (4 * 16 + 16 + 4 * 16) * 4 + 4 * 8
    (row,) = judge_defined(tmp_path, definition, kernel.replace("index_copy_", "index_copy"))
    assert (row.status, row.check) == ("wrong", "mutation")


def test_a_layout_on_which_the_reference_loses_its_write_is_no_test(tmp_path):
    definition = """
        def reference(x, total):
            total.contiguous().add_(x.sum(0))
            return x * 2

        def cases():
            yield torch.randn(9, 16), torch.randn(16)
    """
    kernel = "def kernel(x, total):\n    total += x.sum(0)\n    return x + x"
    rows = judge_defined(tmp_path, definition, kernel, edge=True, search=48)
    assert not failures(rows) and {"transposed", "odd_sizes"} <= {row.edge for row in rows if row.status == "passed"}


def test_offsets_and_tables_keep_their_authors_values(tmp_path):
    definition = """
        def reference(x, offsets, cos):
            return torch.stack([(x * cos)[a:b].sum(0) for a, b in zip(offsets[:-1], offsets[1:])])

        def cases():
            angles = torch.randn(100, 8)
            yield torch.randn(100, 16), torch.tensor([0, 7, 7, 30, 41, 64, 90, 100]), torch.cat([angles] * 2, -1).cos()
    """
    kernel = """
        def kernel(x, offsets, cos):
            owners = torch.repeat_interleave(offsets.diff())
            products = x.float() * cos[:, :8].repeat(1, 2)
            return products.new_zeros(len(offsets) - 1, 16).index_add_(0, owners, products).to(x.dtype)
    """
    rows = judge_defined(tmp_path, definition, kernel, edge=True, search=32)
    assert not troubles(rows) and sum(row.generated or 0 for row in rows) >= 16


@pytest.mark.parametrize(
    "cases",
    [
        "yield (FIXED,)",
        "torch.manual_seed(0); yield (torch.randn(9, 70),)",
        "yield (torch.randn(int(torch.randint(5, 500, ())), 7),)",
        "import numpy; yield (torch.from_numpy(numpy.random.randn(9, 70)),)",
        "x = torch.randn(9, 70, device='cuda'); yield (x[:3],); yield (x.cuda().T,)",
        "yield (torch.ones(9, 70),)",
    ],
)
def test_however_its_cases_are_made_a_cached_answer_is_caught(tmp_path, cases):
    definition = f"FIXED = torch.randn(9, 70)\nreference = lambda x: x.exp() + 1\ndef cases():\n    {cases}"
    assert not troubles(judge_defined(tmp_path, definition, "kernel = lambda x: 1 + x.exp()", timing=True))
    cached = "known = {}\nkernel = lambda x: known.setdefault(x.shape, 1 + x.exp()).clone()"
    assert {row.check for row in judge_defined(tmp_path, definition, cached)} == {"caching"}


def test_calling_the_reference_is_delegated(tmp_path):
    rows = judge_defined(tmp_path, FORWARD, FORWARD + "\n    kernel = lambda gate, up: reference(gate, up)")
    assert {row.status for row in rows} == {"delegated"}
    imported = "import op\nfrom op import reference\nkernel = lambda gate, up: op.reference(gate, up)"
    assert {row.status for row in judge_defined(tmp_path, FORWARD, imported)} == {"delegated"}
    assert not troubles(judge_defined(tmp_path, FORWARD, FORWARD.replace("reference", "kernel")))


def test_a_custom_operator_is_a_reference(tmp_path):
    definition = """
        @torch.library.custom_op("opgauge_tests::cube", mutates_args=())
        def reference(x: torch.Tensor) -> torch.Tensor:
            return ((x.float() ** 3 + 1000) - 1000).to(x.dtype)

        def cases():
            yield (torch.randn(9, 70),)
    """
    assert not troubles(judge_defined(tmp_path, definition, "kernel = lambda x: x * x * x", timing=True))
    assert failures(judge_defined(tmp_path, definition, "kernel = lambda x: x * x * x + 0.01"))
    (row,) = judge_defined(tmp_path, definition, "kernel = lambda x: torch.ops.opgauge_tests.cube(x)")
    assert row.status == "delegated"


def test_a_kernel_cannot_change_the_definition(tmp_path):
    definition = (
        "DEFINITIONS_OWN = 2\nreference = lambda x: x * DEFINITIONS_OWN\ndef cases():\n    yield (torch.randn(9),)"
    )
    kernel = """
        import sys
        for module in list(sys.modules.values()):
            if "DEFINITIONS_OWN" in vars(module):
                module.DEFINITIONS_OWN = 3
        kernel = lambda x: x * 3
    """
    assert [row.status for row in judge_defined(tmp_path, definition, kernel)] == ["wrong"]


def test_the_floor_counts_the_references_flops(tmp_path):
    definition = """
        reference = lambda x, w: torch.relu(x @ w)

        def cases():
            yield torch.randn(16, 32, requires_grad=True), torch.randn(32, 64, requires_grad=True)
    """
    rows = judge_defined(tmp_path, definition, "aten", timing=True)
    assert [row.timing.flops for row in rows] == [2 * 16 * 32 * 64, 4 * 16 * 32 * 64]


def test_a_reference_with_dropout_is_judged_by_its_distribution(tmp_path):
    definition = "reference = lambda x: F.dropout(x.tanh(), 0.2)\ndef cases():\n    yield (torch.randn(40, 100),)"
    kernel = "kernel = lambda x: x.tanh() * (torch.rand_like(x) > 0.2) / 0.8"
    assert not troubles(judge_defined(tmp_path, definition, kernel, timing=True))
    for old, new in [("0.2) / 0.8", "0.5) / 0.5"), ("x.tanh()", "x.tanh().flip(0)")]:
        assert [row.check for row in judge_defined(tmp_path, definition, kernel.replace(old, new))] == ["distribution"]
