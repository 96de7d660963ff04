"""Kernels in PyTorch's real dispatcher."""

import subprocess
import sys
import threading

import pytest
import torch
from msgspec.structs import replace
from support import write_kernel, write_trace
from torch import nn

import opgauge
from opgauge.deploy import evidence
from opgauge.deploy.call_key import call_key, quick_key
from opgauge.records.result import Timing

# Tells a kernel's answer from ATen's, since no judge is looking.
MARKED = "return x.clamp_min(0) + 100"
X = torch.tensor([-1.0, 2.0])


@pytest.fixture(autouse=True)
def restored():
    yield
    opgauge.disable()


def enable(folder, **options):
    return opgauge.enable(folder, device="cpu", **options)


def test_calls_go_to_the_kernel_until_it_is_disabled(tmp_path):
    write_kernel(tmp_path, MARKED)
    before = torch._C._dispatch_dump("aten::relu"), list(sys.path)
    session = enable(tmp_path)
    assert nn.ReLU()(X).tolist() == [100, 102]
    opgauge.disable()
    opgauge.disable()
    assert X.relu().tolist() == [0, 2]
    assert (torch._C._dispatch_dump("aten::relu"), sys.path) == before
    assert session.routes == [("aten.relu.default", "relu_implementation_v1", "", 1)]


def test_a_block_restores_even_after_an_error_and_cannot_be_nested(tmp_path):
    write_kernel(tmp_path, "raise KeyError('mine')")
    with pytest.raises(KeyError, match="mine"), enable(tmp_path):
        with pytest.raises(opgauge.OpgaugeError, match="enabled already"):
            enable(tmp_path)
        X.relu()
    assert X.relu().tolist() == [0, 2]


def test_a_declined_call_and_a_kernels_own_call_go_to_aten(tmp_path):
    write_kernel(tmp_path, "if len(x) == 1: raise NotImplementedError\nreturn x.relu() + 100")
    with enable(tmp_path) as session:
        assert (X.relu().tolist(), X[1:].relu().tolist(), X[:1].relu().tolist()) == ([100, 102], [2], [0])
    assert [route[1:] for route in session.routes] == [
        ("aten", "relu_implementation_v1 declined", 2),
        ("relu_implementation_v1", "", 1),
    ]


@pytest.mark.parametrize("scalar", [2, 2.5, True, 1j, 2**40, 1e300])
@pytest.mark.parametrize("tensor", [X, X.half(), X.int(), X[0].half(), X[0].int()], ids=str)
def test_python_scalars_reach_aten_with_their_own_promotion(tmp_path, tensor, scalar):
    write_kernel(tmp_path, "raise NotImplementedError", folder="mul__Tensor", parameters="x, y")
    expected = tensor * scalar
    with enable(tmp_path) as session:
        torch.testing.assert_close(tensor * scalar, expected, rtol=0, atol=0, equal_nan=True)
    assert session.routes[0].calls == 1


def test_a_number_that_aten_itself_made_a_tensor_of(tmp_path):
    write_kernel(tmp_path, "raise NotImplementedError", folder="remainder__Tensor", parameters="x, y")
    with enable(tmp_path) as session:
        assert (X.half() % 1.5).tolist() == [0.5, 0.5]
    assert session.routes[0].calls == 1


def test_other_threads_use_the_kernel_while_one_is_inside_it(tmp_path):
    body = "if len(x) == 1: sys.modules['test_enable'].meanwhile()\n" + MARKED
    write_kernel(tmp_path, body)
    with enable(tmp_path):
        X[:1].relu()
    assert seen == [[100, 102]]


seen = []


def meanwhile():
    thread = threading.Thread(target=lambda: seen.append(X.relu().tolist()))
    thread.start()
    thread.join()


def test_a_kernels_settings_stay_its_own(tmp_path):
    body = "assert not torch.backends.mkldnn.enabled\n" + MARKED
    write_kernel(tmp_path, body, prelude="torch.backends.mkldnn.enabled = False")
    with enable(tmp_path):
        assert X.relu().tolist() == X.relu().tolist() == [100, 102]
        assert torch.backends.mkldnn.enabled


def test_an_operator_whose_gradient_would_be_lost_is_left_out(tmp_path):
    write_kernel(tmp_path, "return x", folder="linear", parameters="x, *_")
    with enable(tmp_path) as session:
        assert nn.Linear(2, 3)(X).shape == (3,)
    assert "gradient" in session.left_out["aten.linear.default", "linear_implementation_v1"]


@pytest.mark.parametrize(
    ("prepare", "options", "words"),
    [
        (lambda folder: write_kernel(folder, MARKED, name="v2"), {}, "several kernels"),
        (lambda folder: write_kernel(folder, "def (", folder="tanh"), {}, "does not import: SyntaxError"),
        (lambda _: None, {"ops": "conv"}, "nothing to enable"),
        (lambda _: None, {"run": "no-such-run"}, "not a run folder"),
    ],
)
def test_bad_input_installs_nothing(tmp_path, prepare, options, words):
    write_kernel(tmp_path, MARKED)
    prepare(tmp_path)
    path = list(sys.path)
    with pytest.raises(opgauge.OpgaugeError, match=words):
        enable(tmp_path, **options)
    assert (X.relu().tolist(), sys.path) == ([0, 2], path)


def test_a_run_decides_which_kernels_get_which_calls(tmp_path):
    """ATen reads a broadcast element two million times, and these kernels read it once."""
    shortcut = "return x.new_full((), (x if x.stride(0) else x[:1]).numpy().max())"
    pauses = {"good": "if len(x) == 7: time.sleep(0.002)", "slow": "time.sleep(0.05)"}
    kernels = tmp_path / "k"
    for name, pause in pauses.items():
        write_kernel(kernels, f"{pause}\n{shortcut}", name=name, folder="max")
    write_kernel(kernels, "return x[0] + 99", name="wrong", folder="max")
    write_kernel(kernels, MARKED)
    won, lost = "((T([2000000], u8, stride=(0,)),), {})", "((T([7], u8),), {})"
    cases = opgauge.load_cases(write_trace(tmp_path / "m.txt", "aten.max.default", won, lost))
    good = kernels / "max" / "max_implementation_good.py"
    opgauge.run(cases, kernels=kernels, device="cpu", edge=False, out=tmp_path / "run")

    ones = torch.ones(7, dtype=torch.uint8)
    with enable(kernels, run=tmp_path / "run") as session:
        assert [int(each.max()) for each in (ones[:1].expand(2000000), ones, ones[:1].expand(5))] == [1, 1, 1]
    assert [route[1:] for route in session.routes] == [
        ("aten", "no kernel won this case", 2),
        ("max_implementation_good", "", 1),
    ]
    assert {kernel.rpartition("_")[2]: reason[:14] for (_, kernel), reason in session.left_out.items()} == {
        "slow": "it won no case",
        "wrong": "it failed 2 of",
        "v1": "the run did no",
    }
    good.write_text(good.read_text() + "# edited\n")
    with enable(kernels, run=tmp_path / "run") as session:
        assert session.left_out["aten.max.default", good.stem] == "it has changed since the run"


@pytest.mark.parametrize(("host_us", "wins"), [(30, True), (45, False)])
def test_a_faster_kernel_loses_if_its_launch_takes_longer_than_aten(host_us, wins):
    times = {"kernel_s": 10e-6, "baseline_s": 50e-6, "floor_s": 9e-6, "baseline_host_s": 10e-6}
    timing = Timing(**times, kernel_host_s=host_us / 1e6, speedup=5, verdict="faster", nbytes=1, samples={})
    assert (evidence._winning_cost(timing, is_cpu=False) is not None) == wins
    assert evidence._winning_cost(replace(timing, verdict="unclear"), is_cpu=False) is None


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 8)
        self.image = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AvgPool2d(2))
        self.head = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 5), nn.Softmax(-1))

    def forward(self, images, tokens):
        return self.head(torch.cat([self.image(images).flatten(2).mT, self.words(tokens)], 1))


def test_an_unchanged_model_trains_on_the_library_as_on_aten(device):
    def trained():
        torch.manual_seed(0)
        model = Model().to(device)
        optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
        images, tokens = torch.randn(4, 3, 10, 10, device=device), torch.randint(20, (4, 6), device=device)
        for _ in range(5):
            optimiser.zero_grad()
            model(images, tokens)[..., 0].mean().backward()
            optimiser.step()
        return model.state_dict()

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = trained()
        with opgauge.enable(device=device) as session:
            torch.testing.assert_close(trained(), expected, rtol=1e-3, atol=1e-5)
    used = {route.op.split(".")[1] for route in session.routes if route.kernel != "aten"}
    norm = "cudnn_batch_norm" if device == "cuda" else "native_batch_norm"
    assert used >= {
        *(norm, f"{norm}_backward", "native_layer_norm", "native_layer_norm_backward", "cat", "sum", "embedding"),
        *("embedding_dense_backward", "threshold_backward", "avg_pool2d_backward", "_softmax_backward_data"),
    }


def test_importing_opgauge_still_leaves_torch_alone():
    code = "import opgauge, sys; assert opgauge.enable; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_win_that_a_later_result_replaced_is_not_used(tmp_path):
    slow = tmp_path / "slow"
    body = f"if os.path.exists({str(slow)!r}): time.sleep(0.2)\nreturn x.new_full((), x[:1].numpy().max())"
    write_kernel(tmp_path / "k", body, folder="max")
    cases = opgauge.load_cases(write_trace(tmp_path / "m.txt", "aten.max.default", "((T([9000000], u8, (0,)),), {})"))

    def is_used(seed):
        opgauge.run(cases, kernels=tmp_path / "k", device="cpu", edge=False, seed=seed, out=tmp_path / "run")
        with enable(tmp_path / "k", run=tmp_path / "run") as session:
            return not session.left_out

    first = is_used(0)
    slow.touch()
    # Asking for the first seed again makes its stored win the current result.
    assert (first, is_used(1), is_used(0)) == (True, False, True)


@pytest.mark.parametrize("op", [torch.ops.aten.mul.Tensor, torch.ops.aten.pow.Tensor_Scalar], ids=str)
def test_numbers_that_are_equal_but_promote_differently_are_different_calls(op):
    for key in (lambda number: call_key(op, (X, number), {}), lambda number: quick_key((X, number), {})):
        assert len({key(1), key(1.0), key(True)}) == 3


def test_a_whole_number_for_a_float_parameter_is_the_same_call():
    dropout = torch.ops.aten.native_dropout.default
    assert call_key(dropout, (X, 1, True), {}) == call_key(dropout, (X, 1.0, True), {})


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.cat([torch.empty(0), torch.empty(0)], 1),
        lambda: torch.cat([torch.ones(2, 2), torch.ones(3, 3)]),
        lambda: torch.cat([torch.ones(2, 2), torch.ones(2)], 1),
        lambda: torch.cat([torch.ones(2), torch.ones(2)], 1),
        lambda: torch.cat([torch.ones(()), torch.ones(())]),
        lambda: torch.ones(2, 2).sum([0, 0]),
        lambda: torch.ones(2, 2).sum([2]),
        lambda: torch.embedding(torch.ones(2, 2), torch.zeros(2)),
        lambda: torch.embedding(torch.ones(2, 2), torch.tensor([2])),
    ],
)
def test_the_library_answers_an_odd_call_as_aten_does(call):
    def outcome():
        try:
            return call().shape
        except (RuntimeError, ValueError, IndexError) as error:
            return type(error)

    stock = outcome()
    with enable("library", ops="cat,sum,embedding"):
        assert outcome() == stock
