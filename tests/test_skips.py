"""A kernel's global state holds for its own calls only, and a skip counts only if it reproduces without the kernel."""

import sys

import pytest
import torch
from support import judge, make_case, write_kernel

import opgauge as api
from opgauge.runtimes.backend_flags import BackendFlags

RELU = ("aten.relu.default", "((T([300], f32),), {})", "x")
MODES = """
class Refusing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert sys._getframe(1).f_code.co_name != "run" and "relu" not in str(func) and "rand" not in str(func)
        return func(*args, **kwargs or {})

class RefusingBelow(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert "relu" not in str(func) and "rand" not in str(func)
        return func(*args, **kwargs or {})
"""
# Each is a change that the kernel makes, and an expression that is true while the change holds.
CHANGES = [
    ("torch.set_default_device('meta')", "torch.get_default_device().type == 'meta'"),
    ("torch.set_default_dtype(torch.float16)", "torch.get_default_dtype() is torch.float16"),
    ("torch.set_grad_enabled(False)", "not torch.is_grad_enabled()"),
    ("kept.append(torch.inference_mode()); kept[0].__enter__()", "torch.is_inference_mode_enabled()"),
    ("torch.set_autocast_enabled('cpu', True)", "torch.is_autocast_enabled('cpu')"),
    ("torch.set_flush_denormal(True)", "sys.float_info.min / 2 == 0"),
    ("Refusing().__enter__()", "torch._C._len_torch_function_stack()"),
    ("RefusingBelow().__enter__()", "'Refusing' in str(torch.utils._python_dispatch._get_current_dispatch_mode())"),
    ("torch.ops.aten.relu = None", "torch.ops.aten.relu is None"),
    ("torch.ops.aten.relu.default = None", "torch.ops.aten.relu.default is None"),
    ("torch.ops.aten = None", "torch.ops.aten is None"),
    ("torch.Generator = None", "torch.Generator is None"),
    ("torch.Tensor.double = None", "torch.Tensor.double is None"),
]


@pytest.mark.parametrize(("change", "holds"), CHANGES)
@pytest.mark.parametrize("is_at_import", [True, False])
def test_global_state_holds_for_the_kernels_own_calls_only(change, holds, is_at_import):
    # An open inference-mode guard resets the thread's state when it is collected, so `kept` must outlive the kernel.
    prelude = f"{MODES}\nvars(sys).setdefault('kept', []).append(kept := [])\n{change if is_at_import else ''}"
    body = f"if not (kept or {is_at_import}): {change}\nkept.append(None)\nassert {holds}\nreturn x.clamp_min(0)"
    outcome = judge(*RELU, body, prelude=prelude, timing=True)
    assert outcome.status == "passed", outcome.message
    assert judge(*RELU, body + " + 1", prelude=prelude).status == "wrong"
    assert not eval(holds, {"torch": torch, "sys": sys})


def test_a_kernels_own_dispatch_mode_cannot_hide_delegation():
    prelude = """
        class Swapping(torch.utils._python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                return (torch.relu if "sinh" in str(func) else func)(*args, **kwargs or {})
        Swapping().__enter__()
    """
    assert judge(*RELU, "return x.sinh()", prelude=prelude).status == "delegated"


def test_a_backend_flag_leaves_deterministic_mode_warning_only():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with BackendFlags().applied():
            torch.backends.cudnn.benchmark = True
        assert torch.is_deterministic_algorithms_warn_only_enabled()
        assert not torch.backends.cudnn.benchmark
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("edge", [None, "large_values"])
@pytest.mark.parametrize("place", ["body", "prelude"])
def test_calling_a_function_of_the_judges_that_raises_is_an_error(place, edge):
    call = "from opgauge.ops import find_operator; find_operator('aten.nothing.default', None, 'cpu')\n"
    outcome = judge(*RELU, **{"body": "return x", "prelude": "", place: call}, edge=edge)
    assert (outcome.status, outcome.moot) == ("error", False)


@pytest.fixture(scope="module")
def warm():
    with api.Judge(device="cpu", workers=1) as judge:
        yield judge


CASES = [make_case(*RELU[:2]), make_case("aten.relu.default", "((), {})")]


@pytest.mark.parametrize(
    "harm",
    [
        "import psutil, types; psutil.virtual_memory = lambda: types.SimpleNamespace(available=0)",
        "torch._ops.OpOverload.__call__ = None",
        "torch._ops.OpOverload.__call__ = lambda *_: os.abort()",
    ],
)
def test_a_skip_that_needs_the_kernel_is_its_error(warm, tmp_path, harm):
    file = write_kernel(tmp_path, "return x", prelude=harm)
    blamed, honest, *edges = warm.submit(file, CASES, timing=False).results()
    assert (blamed.status, "can be judged without this kernel" in blamed.message) == ("error", True)
    assert honest.status == "skipped"
    assert {each.edge: each.status for each in edges}["large_values"] == "error"


def test_honest_skips_stay_and_load_the_kernel_no_more_often(warm, tmp_path):
    loads = tmp_path / "loads"
    file = write_kernel(tmp_path, "return x.clamp_min(0)", prelude=f"open({str(loads)!r}, 'a').write('.')")
    cases = [make_case("aten.relu.default", f"((T([{10**6 + size}, 1000000], f32),), {{}})") for size in range(30)]
    results = warm.submit(file, [*cases, *CASES], timing=False, edge=False).results()
    assert [each.status for each in results] == [*["skipped"] * 30, "passed", "skipped"]
    assert loads.read_text() == "."


def test_harm_from_an_earlier_job_does_not_cost_the_next(warm, tmp_path):
    harm = "import psutil, types; psutil.virtual_memory = lambda: types.SimpleNamespace(available=0)"
    file = write_kernel(tmp_path, f"{harm}\nreturn x.clamp_min(0) + (len(x) == 2)")
    cases = [make_case("aten.relu.default", f"((T([{size}], f32),), {{}})") for size in (1, 2)]
    assert [each.status for each in warm.submit(file, cases, timing=False, edge=False).results()] == ["passed", "wrong"]
