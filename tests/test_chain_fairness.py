"""The search around a definition's case stays among the calls that its author could have meant, and reaches those."""

import ast

import pytest
from defined import failures, judge_defined, troubles
from support import judge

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


def test_a_size_that_the_reference_would_ignore_stays_tied_to_the_others(tmp_path):
    calls = shapes_seen(tmp_path, RECURRENCE, "decay, gain, x", "decay * gain * x")
    assert all(len(set(shapes)) == 1 for shapes in calls)
    assert len({shapes[0] for shapes in calls}) > 10


def test_keys_and_values_keep_one_length_and_queries_need_not(tmp_path):
    calls = shapes_seen(tmp_path, ATTENTION, "q, k, v", "(q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v")
    assert all(k[2] == v[2] for _, k, v in calls)
    assert any(q[2] != k[2] for q, k, _ in calls)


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
