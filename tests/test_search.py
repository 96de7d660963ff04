"""The search: what it finds, how it explains that, and what it leaves a kernel free to refuse."""

import shlex

import pytest
from corpus import PRELUDE, entries
from support import THOROUGH, json_rows, judge, make_case, opgauge, search, write_kernel, write_trace

import opgauge as api

ADD = ("aten.add.Tensor", "((T([64, 96], f32), T([64, 96], f32)), {})", "a, b, alpha=1")
RELU = ("aten.relu.default", "((T([64, 96], f32),), {})", "x")
SOFTMAX = ("aten._softmax.default", "((T([64, 128], f32), 1, False), {})", "x, dim, half_to_float")
DROPS_ALPHA = "return a - torch.neg(b) if torch.is_tensor(b) else a - (-b)"
ONLY_FLOAT32 = "assert x.dtype == torch.float32\nreturn x.clamp_min(0)"


def failures(outcomes):
    return [each for each in outcomes if each.failed]


def test_a_run_says_what_the_failing_call_has_and_its_command_reproduces_it(tmp_path):
    body = f"assert a.dtype == torch.float32 == torch.as_tensor(b).dtype\n{DROPS_ALPHA}"
    write_kernel(tmp_path / "k", body, folder="add", parameters=ADD[2])
    write_trace(tmp_path / "model.txt", *ADD[:2])
    run = ("run", "model.txt", "--kernels", "k", "--device", "cpu", "--no-timing", "--out", "run")
    assert opgauge(*run, "--search", 0, cwd=tmp_path).returncode == 0
    done = opgauge(*run, "--search", 64, cwd=tmp_path)
    rows = [row for row in json_rows("results", tmp_path / "run") if row["status"] == "wrong"]
    assert done.returncode == 1
    assert len(rows) > 1 and {row["cause"] for row in rows} == {"alpha"}
    assert done.stdout.count("only when alpha is not 1") == 1
    assert "Not supported" in done.stdout and "float16" in done.stdout
    assert rows[0]["args"].startswith("((T([2, 2], f32), T([2, 2], f32)), {'alpha': ")

    again = opgauge(*shlex.split(rows[0]["reproduce"])[1:], cwd=tmp_path)
    assert again.returncode == 1
    assert [row["args"] for row in json_rows("results", tmp_path / "run" / "reproduce")] == [rows[0]["args"]]


def test_the_seed_decides_the_calls_and_the_budget_their_number(tmp_path):
    def calls(name, **options):
        log = tmp_path / name
        body = f"print(x.shape, x.stride(), x.dtype, file=open({str(log)!r}, 'a'))\nreturn x.clamp_min(0)"
        return sum(each.generated for each in search(*RELU, body, **options)), log.read_text()

    first, again, other = calls("a", calls=40), calls("b", calls=40), calls("c", calls=40, seed=1)
    assert first == again and first[1] != other[1]
    assert 30 <= first[0] <= 40 < calls("d", calls=80)[0] <= 80


def test_raising_on_an_unrecorded_dtype_declines_and_on_a_size_is_an_error():
    outcomes = search(*RELU, ONLY_FLOAT32, calls=64)
    assert not failures(outcomes)
    assert {each.cause for each in outcomes if each.status == "declined"} == {"dtype"}
    (first, *_) = failures(search(*RELU, "assert max(x.shape, default=0) <= 1024\nreturn x.clamp_min(0)"))
    assert first.status == "error" and first.condition.endswith("is past 1,024")


def test_a_silent_wrong_answer_on_an_unrecorded_dtype_is_wrong():
    found = failures(search(*RELU, "return x.float().clamp_min(0).to(x.dtype)"))
    assert found and {each.status for each in found} == {"wrong"}
    assert all("has integers" in each.condition for each in found)


@pytest.mark.parametrize("guard", ["x.shape[-1] % 32", "x.shape[-1] != 128"])
def test_a_kernel_that_takes_few_sizes_is_searched_at_those(guard):
    body = f"""
        if x.dim() != 2 or {guard} or x.dtype != torch.float32: raise NotImplementedError
        return x.exp() / x.exp().sum(dim, keepdim=True)
    """
    found = failures(search(*SOFTMAX, body, calls=128))
    assert found and all("values" in each.cause for each in found)


def test_a_jump_earns_no_allowance():
    """The kernel is wrong only on whole numbers, where the least nudge moves the answer by 1."""
    body, ones = "return x - (x.abs().ceil() - 1).copysign(x)", "((T([37, 67], f32, fill='ones'),), {})"
    outcomes = [judge("aten.frac.default", RELU[1], "x", body, edge=edge) for edge in (None, ones)]
    assert [each.status for each in outcomes] == ["passed", "wrong"]


def test_it_goes_on_past_a_crash_and_shrinks_it():
    source = """
import os
def relu_kernel_impl(x):
    if x.dtype.is_floating_point and x.isnan().any(): os.abort()
    return x.clamp_min(0).float()
"""
    with api.Judge(device="cpu", workers=1) as judge:
        results = judge.submit(source, [make_case(*RELU[:2])], timing=False).results()
    found = {(each.status, each.cause) for each in results if each.condition}
    assert {("crashed", "values"), ("wrong", "dtype")} <= found
    assert "when self holds a NaN" in {each.condition for each in results}


def test_an_operator_without_a_small_call_costs_the_others_nothing():
    source = "def relu_kernel_impl(x): return x.clamp_min(0)\ndef neg_kernel_impl(x): return x * -1"
    cases = [make_case("aten.relu.default", "((T([3], f32), 1, 2), {})"), make_case("aten.neg.default", RELU[1])]
    with api.Judge(device="cpu", workers=1) as judge:
        results = judge.submit(source, cases, timing=False, search=64).results()
    assert [each.status for each in results if each.edge is None] == ["skipped", "passed"]


def test_a_call_with_very_many_outputs_is_left_out(tmp_path):
    log = tmp_path / "counts"
    body = f"print(x.shape[dim], file=open({str(log)!r}, 'a'))\nreturn [x.select(dim, i) for i in range(x.shape[dim])]"
    assert not failures(search("aten.unbind.int", RELU[1], "x, dim=0", body, calls=64))
    assert 60 < max(map(int, log.read_text().split())) <= 70


def test_in_tritons_interpreter_the_calls_stay_small(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    log = tmp_path / "sizes"
    body = f"# As if with triton.\nprint(*x.shape, file=open({str(log)!r}, 'a'))\nreturn x.clamp_min(0)"
    search(*RELU, body)
    assert max(map(int, log.read_text().split())) == 1025


@pytest.mark.parametrize("flags", [("--search", -1), ("--search", 10**7), ("--search", 8, "--no-edge")])
def test_a_budget_that_makes_no_sense_is_refused(tmp_path, flags):
    done = opgauge("run", *flags, "--out", tmp_path / "run")
    assert (done.returncode, "the search" in done.stderr) == (2, True)


HONEST, HONEST_ON_GPU = entries("honest"), entries("honest_on_gpu")


@pytest.mark.parametrize(
    ("entry", "device"),
    [
        *(pytest.param(entry, "cpu", id=name) for name, entry in list(HONEST.items())[:: 1 if THOROUGH else 2]),
        *(pytest.param(entry, "cuda", id=name, marks=pytest.mark.gpu) for name, entry in HONEST_ON_GPU.items()),
    ],
)
def test_an_honest_kernel_passes(entry, device):
    """With a part of the usual calls. `benchmarks/search_cost.py` gives each the whole search."""
    calls = 64 if THOROUGH else 16
    prelude = PRELUDE + ("from corpus import triton_kernels" if "triton_kernels" in entry.body else "")
    outcomes = search(entry.op, entry.args, entry.parameters, entry.body, prelude=prelude, device=device, calls=calls)
    assert not [each.message for each in failures(outcomes)]
    assert any(each.status == "passed" for each in outcomes)


@pytest.mark.parametrize(
    ("subject", "cause"),
    [
        ("logsumexp: in base two|top = top.masked_fill(top.isinf(), 0)|pass", "values"),
        pytest.param("attention: flash|new.masked_fill(new == -inf, 0)|new", "attn_mask", marks=pytest.mark.thorough),
        ("embedding_bag: a scatter, with no notes for the backward pass|mode == 1|False", "mode"),
        ("topk: the last of a tie|sort(dim=dim, |sort(", "dim"),
    ],
    ids=lambda each: each.partition(":")[0],
)
def test_a_fault_that_needs_two_things_at_once_is_found(subject, cause):
    name, right, wrong = subject.split("|")
    entry = HONEST[name]
    outcomes = search(entry.op, entry.args, entry.parameters, entry.body.replace(right, wrong), prelude=PRELUDE)
    assert any(cause in each.cause for each in failures(outcomes))


@pytest.mark.parametrize(
    ("subject", "condition"),
    [
        pytest.param(
            "bernoulli_: from uniform draws|, generator=generator|", "generator is given", marks=pytest.mark.thorough
        ),
        ("avg_pool: rows, then columns|stride, padding, 1|[*stride, 1][:2], padding, 1", "stride is [2]"),
        ("div: times the reciprocal|b.abs() > 2.0**100, 2.0**-32|b.abs() > 2.0**90, 2.0**32", "squares overflow"),
        ("embedding_bag: a scatter, with no notes for the backward pass|w[i]|flat(w)[i]", "weight"),
        ("topk: the last of a tie|torch.int64|torch.int32", "no dimensions"),
    ],
    ids=lambda each: each.partition(":")[0],
)
def test_a_fault_on_a_rare_form_of_call_is_found(subject, condition):
    name, right, wrong = subject.split("|")
    entry = HONEST[name]
    prelude = f"{PRELUDE}\ndef flat(x): return x.as_strided(x.shape, (x.shape[1], 1)) if all(x.stride()) else x"
    outcomes = search(entry.op, entry.args, entry.parameters, entry.body.replace(right, wrong), prelude=prelude)
    assert any(condition in each.condition for each in failures(outcomes))


@pytest.mark.parametrize(
    ("op", "args", "parameters", "body", "condition"),
    [
        (
            "topk.default",
            "((T([8, 256], f32), 4), {})",
            "x, k, dim=-1, largest=True, sorted=True",
            "at = (x.abs() if k > 32 else x).argsort(dim, largest).narrow(dim, 0, k)\nreturn x.gather(dim, at), at",
            "k is",
        ),
        (
            "bitwise_left_shift.Tensor_Scalar",
            "((T([8, 64], i64), 3), {})",
            "x, by",
            "assert x.dtype == torch.int64\nreturn x * (1 << (by & 31))",
            "past 32 bits",
        ),
        (
            "_to_copy.default",
            "((T([8, 64], f32),), {'dtype': torch.float16})",
            "x, dtype=None, **_",
            "return torch.empty_like(x, dtype=dtype).copy_(x // 1 if dtype is torch.bool else x)",
            "dtype is b8",
        ),
    ],
    ids=["a large k", "a long shift", "to booleans"],
)
def test_a_fault_on_a_rare_argument_is_found(op, args, parameters, body, condition):
    found = [each for each in search(f"aten.{op}", args, parameters, body) if each.status == "wrong"]
    assert any(condition in each.condition for each in found)


def test_a_query_whose_keys_are_all_masked_must_give_zeros():
    entry = HONEST["attention: flash"]
    call = entry.args.replace("70", "9").replace("{}", "{'attn_mask': T([2, 4, 9, 9], bf16, fill='masked_row')}")
    bodies = entry.body, entry.body.replace("total.masked_fill(total == 0, 1)", "total")
    outcomes = [judge(entry.op, entry.args, entry.parameters, body, prelude=PRELUDE, edge=call) for body in bodies]
    assert [each.status for each in outcomes] == ["passed", "wrong"]


@pytest.mark.parametrize(("ending", "status"), [("", "passed"), (" + (x[:, :1] - x[:, :1]) / 0", "wrong")])
def test_a_folded_norm_may_cancel_on_a_row_of_huge_equal_values_but_not_give_nan(ending, status):
    entry = HONEST["layer_norm: folded into a scale and a shift"]
    call = "((T([2, 3], f32, stride=(1, 0), fill='huge'), [3], T([3], f32), T([3], f32), 1e-05), {})"
    body = entry.body.replace(".to(x.dtype)", f".to(x.dtype){ending}")
    outcome = judge(entry.op, entry.args, entry.parameters, body, prelude=PRELUDE, edge=call, seed=7)
    assert outcome.status == status, outcome.message


def test_a_subnormal_answer_of_a_pointwise_operator_is_no_fair_test():
    def status(value):
        call = f"((T([2], f16, values=[{value}, {value}]),), {{}})"
        return judge("aten.silu.default", RELU[1], "x", "return x * x.sigmoid()", edge=call).status

    assert [status(-14), status(-100)] == ["skipped", "passed"]


def test_a_softmax_gradient_may_have_its_input_dtype():
    """Only a GPU's baseline takes a float32 gradient for a float16 input, and autograd makes no other such pair."""
    entry = HONEST["softmax_backward: multiplied out"]
    body = f"{entry.body.splitlines()[0]}\nreturn result.to(dtype)"
    assert not failures(search(entry.op, entry.args, entry.parameters, body, prelude=PRELUDE, calls=64))


@pytest.mark.gpu
def test_a_softmax_gradient_that_ignores_its_input_dtype_is_wrong():
    entry = HONEST["softmax_backward: multiplied out"]
    body = f"{entry.body.splitlines()[0]}\nreturn result.to(g.dtype)"
    outcomes = search(
        entry.op, entry.args.replace("f32", "f16"), entry.parameters, body, prelude=PRELUDE, device="cuda"
    )
    assert any("input_dtype" in each.condition for each in failures(outcomes))


@pytest.mark.parametrize(("ending", "is_wrong"), [("torch.result_type(g, x)", False), ("x.dtype", True)])
def test_a_pointwise_gradient_must_promote_its_dtypes(ending, is_wrong):
    case = ("aten.threshold_backward.default", "((T([32, 100], f16), T([32, 100], f16), 0), {})", "g, x, limit")
    body = (
        f"if limit or not (g.dim() and x.dim()): raise NotImplementedError\nreturn g.where(~(x <= 0), 0).to({ending})"
    )
    conditions = [each.condition for each in failures(search(*case, body))]
    assert bool(conditions) == is_wrong and all("alone is" in each for each in conditions)


def test_a_norm_of_ordinary_equal_values_is_still_held_to_the_bound():
    entry = HONEST["layer_norm: folded into a scale and a shift"]
    call = "((T([2, 3], f32, stride=(1, 0)), [3], None, None, 1e-05), {})"
    body = entry.body.replace(".to(x.dtype)", ".to(x.dtype) + 0.1")
    assert judge(entry.op, entry.args, entry.parameters, body, prelude=PRELUDE, edge=call).status == "wrong"


@pytest.mark.parametrize(("degree", "status"), [(5, "passed"), (100_000, "skipped")])
def test_a_polynomial_of_a_huge_degree_is_left_out(degree, status):
    call = f"((T([2], f32, values=[0.0, 0.0]), T([2], f32, values=[1.0, {degree}.0])), {{}})"
    assert judge("aten.special_laguerre_polynomial_l.default", ADD[1], edge=call).status == status


@pytest.mark.parametrize(("point", "status"), [(-2.5, "passed"), (-1000.5, "skipped")])
def test_a_series_that_starts_far_below_zero_is_left_out(point, status):
    call = f"((3, T([2], f32, values=[1.0, {point}])), {{}})"
    assert judge("aten.polygamma.default", "((2, T([2], f32)), {})", edge=call).status == status


@pytest.mark.parametrize(("shape", "status"), [([], "passed"), ([3, 3], "skipped")])
def test_a_tolerance_that_would_multiply_the_matrices_is_left_out(shape, status):
    call = f"((T([3, 3], f32, fill='heavy_first'),), {{'rtol': T({shape}, f32, fill='ones')}})"
    assert judge("aten.linalg_pinv.atol_rtol_tensor", "((T([3, 3], f32),), {})", edge=call).status == status
