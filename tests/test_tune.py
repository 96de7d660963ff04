"""`tune` and `enable(run=...)`, as users call them.

No test here depends on the machine's speed. The reference sleeps, so that the judge finds every kernel faster. The
step sleeps for a time that the kernels set.
"""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
import torch
from torch import nn
from tuned import compiled, write, write_kernels

import opgauge
from opgauge import OpgaugeError
from opgauge.store.tuning import Choice, Trial, Tuning
from opgauge.tuning.agreement import Agreement
from opgauge.tuning.overlaps import Overlaps
from opgauge.tuning.state import State
from opgauge.tuning.summary import summary_text

DEFINITION = """
import time, torch

def reference(x):
    time.sleep(0.002)
    return x.{}() * x

def cases():
    yield torch.randn(3, 4, requires_grad=True)
"""
KERNEL = """
import os, torch

def {name}_kernel_impl(x):
    {body}
"""
KERNELS = {
    "quick": ("tanh", 'os.environ["QUICK"] = "1"\n    return (x.double().tanh() * x).to(x.dtype)'),
    "idle": ("cos", 'os.environ["IDLE"] = "1"\n    return (x.double().cos() * x).to(x.dtype)'),
    # It is right for the judge, and wrong in the model's own process.
    "sly": ("sin", f"return x * (x / 2).sin() * (x / 2).cos() * (3 if os.getpid() == {os.getpid()} else 2)"),
    "wrong": ("erf", "return x * x.tanh()"),
}


class Tuned(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.dropout = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout()

    def forward(self, x):
        x = self.dropout(self.norm(self.linear(x)))
        return x.tanh() * x + x.cos() * x + x.sin() * x + x.erf() * x


class Project:
    def __init__(self, folder, names, wrap=lambda each: each):
        self.folder, self.run = folder, folder / "run"
        self.model, self.x = Tuned(), torch.randn(5, 4)
        self.optimiser, self._forward = torch.optim.Adam(self.model.parameters()), wrap(self.model)
        for name in names:
            write(folder / "definitions" / f"{name}.py", DEFINITION.format(KERNELS[name][0]))
        write_kernels(folder, **{name: KERNEL.format(name=name, body=KERNELS[name][1]) for name in names})

    def step(self):
        loss = self._forward(self.x).square().mean()
        loss.backward()
        self.optimiser.step()
        self.optimiser.zero_grad()
        time.sleep(0.03 * (1 - int(os.environ.pop("QUICK", 0)) + int(os.environ.pop("IDLE", 0))))
        return loss

    def tune(self):
        places = {name: self.folder / name for name in ("kernels", "definitions")}
        return opgauge.tune(self.step, out=self.run, search=0, **places)

    def routes(self, *args, **options):
        with opgauge.enable(*args, run=self.run, **options) as session:
            self.step()
        return [(each.op, each.calls) for each in session.routes], {
            op: why for (op, _), why in session.left_out.items()
        }


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    made = Project(tmp_path_factory.mktemp("tuned"), ["quick", "sly", "wrong"])
    made.before = {name: each.clone() for name, each in made.model.state_dict().items()}, torch.get_rng_state()
    made.tuning = made.tune()
    made.after = {name: each.clone() for name, each in made.model.state_dict().items()}, torch.get_rng_state()
    made.moments = dict(made.optimiser.state)
    return made


def changed(file, change):
    before = file.read_bytes()
    file.write_text(change(file.read_text()))
    return lambda: file.write_bytes(before)


def in_json(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


def test_a_tuned_run_from_start_to_end(project, capsys, tmp_path):
    """These share one test, so that no two of pytest's processes both have to tune."""
    torch.testing.assert_close(project.after, project.before, rtol=0, atol=0)
    assert not project.moments
    assert [each.op for each in project.tuning.choices] == ["quick"] and project.tuning.speedup > 1
    assert project.routes() == ([("quick", 1)], {"sly": "it changed the step's results"})
    assert project.routes(ops="other")[0] == []

    results = len(opgauge.load_results(project.run))
    assert project.tune().trials == project.tuning.trials
    printed = capsys.readouterr()
    assert "trying" not in printed.err and len(opgauge.load_results(project.run)) >= results
    for words in ("With 1 kernel", "quick_implementation_v1", "it changes the results: ", "it failed", "time left in"):
        assert words in printed.out
    assert "Train in a new process" in printed.out

    kernel, tuning = project.folder / "kernels/quick/quick_implementation_v1.py", project.run / "tuning.json"
    for file, change, reason in [
        (kernel, lambda text: text + "# edited", "it has changed since the run"),
        (project.folder / "definitions/quick.py", lambda text: text + "# edited", "its definition has changed"),
        (tuning, in_json(hardware="Other card"), "it was tuned on Other card (cpu), not on "),
        (tuning, in_json(torch="2.0"), "it was tuned on PyTorch 2.0, not on "),
    ]:
        undo = changed(file, change)
        routes, left_out = project.routes()
        assert not routes and left_out["quick"].startswith(reason)
        undo()
    for change, words in [
        (in_json(format=2), "upgrade"),
        (in_json(stock_s=None), "not finished"),
        (lambda _: "{", "JSON"),
    ]:
        undo = changed(tuning, change)
        with pytest.raises(OpgaugeError, match=words):
            project.routes()
        undo()

    shutil.move(project.folder / "kernels", tmp_path / "moved")
    assert "no such kernel directory" in project.routes()[1]["quick"]
    assert project.routes(tmp_path / "moved")[0] == [("quick", 1)]
    assert {each.op for each in opgauge.load_cases(project.run / "calls" / "quick.calls")} == {
        "quick",
        "quick.backward",
    }


class Overlapping(nn.Linear):
    def forward(self, x, has_both):
        x = super().forward(x)
        x = (x.tanh() * x).exp()
        return x.tanh() * x if has_both else x


@pytest.mark.parametrize("has_both", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_definition_is_tried_only_for_the_calls_that_a_larger_one_leaves(tmp_path, capsys, has_both):
    model, x = Overlapping(4, 4), torch.randn(5, 4)
    larger = DEFINITION.replace("x.{}() * x", "(x.tanh() * x).exp()").replace("0.002", "0.02")
    write(tmp_path / "definitions/large.py", larger)
    write(tmp_path / "definitions/small.py", DEFINITION.format("tanh"))
    body = 'os.environ["{}"] = "1"\n    return (x.double().tanh() * x){}.to(x.dtype)'
    bodies = {"large": body.format("LARGE", ".exp()"), "small": body.format("SMALL", "")}
    kernels = write_kernels(tmp_path, **{name: KERNEL.format(name=name, body=each) for name, each in bodies.items()})

    def step():
        (loss := model(x, has_both).sum()).backward()
        time.sleep(0.02 * (2 - int(os.environ.pop("LARGE", 0)) - int(os.environ.pop("SMALL", 0))))
        return loss

    opgauge.tune(step, out=tmp_path / "run", kernels=kernels, definitions=tmp_path / "definitions", search=0)
    printed = capsys.readouterr()
    [row] = (each.split()[2:] for each in printed.out.splitlines() if each.startswith("small"))
    assert ("trying small" in printed.err) == has_both
    assert row[:2] == ["1", "1"] if has_both else " ".join(row).endswith("take all of its calls")


@pytest.mark.parametrize(("order", "calls"), [(("small", "large"), ["3", "2"]), (("large", "small"), ["2", "1"])])
def test_a_saving_is_shown_beside_the_calls_that_it_was_measured_on(tmp_path, order, calls):
    overlaps, counts = Overlaps(), {"small": 3, "large": 2}
    for larger in ([], [("large", "")], [("large", "")]):
        overlaps.note(("small", ""), frozenset(larger))
    choices = tuple(Choice(op=op, kernel="k", digest="", source="", cases=("",), calls=counts[op]) for op in order)
    trials = tuple(Trial(choice=each, outcome="kept", before_s=2, after_s=1) for each in choices)
    tuning = Tuning(device="cpu", hardware="", torch="", step="", trials=trials, stock_s=3, tuned_s=1, choices=choices)
    lines = summary_text(tuning, overlaps, [], [], 0, tmp_path).splitlines()
    assert [each.split()[3] for each in lines if each.startswith(order)] == calls


@pytest.mark.thorough
def test_a_compiled_step_keeps_only_what_makes_it_quicker(tmp_path):
    project = Project(tmp_path, ["quick", "idle"], compiled)
    outcomes = {each.choice.op: each.outcome for each in project.tune().trials}
    assert outcomes == {"quick": "kept", "idle": "no quicker"}
    assert project.routes() == ([("quick", 1)], {"idle": "it made the step no quicker"})


@pytest.mark.thorough
def test_a_kernel_is_judged_on_the_strides_that_inductor_passes_across_a_graph_break(tmp_path):
    project = Project(tmp_path, ["quick"])

    def pad(graph):
        output = graph.output_node()
        for node in [each for each in output.all_input_nodes if each.target is torch.ops.aten.cumsum.default]:
            with graph.inserting_before(output):
                wide = graph.call_function(torch.ops.aten.constant_pad_nd.default, (node, [0, 4]))
                output.replace_input_with(node, graph.call_function(torch.ops.aten.slice.Tensor, (wide, 1, 0, 4)))

    @torch.compile
    def forward(x):
        x = x.cumsum(0)
        torch._dynamo.graph_break()
        return x.tanh() * x

    def step():
        with torch._inductor.config.patch(joint_custom_post_pass=pad, keep_output_stride=False):
            result = forward(project.x)
        time.sleep(0.03 * (1 - int(os.environ.pop("QUICK", 0))))
        return result

    project.step = step
    [choice] = project.tune().choices
    assert choice.cases == ("((T([5, 4], f32, stride=(8, 1)),), {})",)
    assert project.routes()[0] == [("quick", 1)]


def agreement_of(step):
    with (state := State()).noting():
        step()
    return Agreement(step, state, uses_tf32=False)


def test_the_check_allows_for_rounding_and_names_a_wrong_gradient():
    model, x, factor = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()), torch.randn(16, 8), [1.0]
    optimiser = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        hidden = model[:2](x)
        hidden.register_hook(lambda gradient: gradient * factor[0])
        (loss := model[2](hidden).exp().mean()).backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss

    agreement = agreement_of(step)
    factor[0] = 1 + 1e-6
    assert agreement.difference() is None
    factor[0] = 1.01
    assert agreement.difference().startswith("the gradient of ")
    factor[0] = float("nan")
    assert "not finite" in agreement.difference()


def test_the_check_leaves_only_the_hooks_that_it_found():
    model, x = nn.Linear(8, 8), torch.randn(16, 8)
    model.bias.register_hook(torch.zeros_like)
    agreement_of(lambda: model(x).sum().backward())
    assert model.weight._backward_hooks is None
    model(x).sum().backward()
    assert model.weight.grad.any() and not model.bias.grad.any()


@pytest.mark.parametrize(("dropout", "is_random"), [(0.0, False), (0.5, True)])
def test_attention_is_random_only_with_dropout(dropout, is_random):
    x = torch.randn(1, 2, 4, 8)
    with (state := State()).noting():
        nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=dropout)
    assert state.is_random == is_random


@pytest.mark.parametrize("also_eagerly", [False, True])
def test_a_compiled_step_may_be_as_far_off_as_the_eager_one(also_eagerly):
    model, x, factor = nn.Linear(8, 8), torch.randn(16, 8), [1.0]
    forward = torch.compile(lambda: model(x) * (1 if torch.compiler.is_compiling() else 1.01), backend="eager")
    with (state := State()).noting(), torch.compiler.set_stance("force_eager"):
        forward()
    agreement = Agreement(lambda: forward() * factor[0], state, uses_tf32=False, also_eagerly=also_eagerly)
    factor[0] = 1.01
    assert (agreement.difference() is None) == also_eagerly
    factor[0] = 1.1
    assert agreement.difference().startswith("output 0 is off by 10")


@pytest.mark.gpu
def test_a_step_under_cuda_graphs_is_tuned_and_shows_where_its_time_goes(tmp_path, capsys):
    model, x = nn.Linear(2048, 2048, device="cuda"), torch.randn(4096, 2048, device="cuda")
    forward = torch.compile(lambda: model(x).double().erfinv().nan_to_num(0, 0, 0).sum(0).max(), mode="reduce-overhead")

    def step():
        with torch.no_grad():
            return forward().clone()

    assert not opgauge.tune(step, out=tmp_path, search=0).choices
    printed = capsys.readouterr().out
    assert all(each in printed for each in ("aten.mm", "\ncompiled ", "fuses this operator")), printed


def test_a_step_that_cannot_be_checked_is_refused():
    model, batches = nn.Linear(8, 8).requires_grad_(False), iter(torch.randn(9, 4, 8))
    with pytest.raises(OpgaugeError, match="one fixed batch"):
        agreement_of(lambda: model(next(batches)))
    with pytest.raises(OpgaugeError, match="return its loss"):
        agreement_of(lambda: model(torch.ones(8)).tolist())


@pytest.mark.parametrize(
    ("step", "options", "words"),
    [
        (nn.Linear(2, 2), {}, "function of no arguments"),
        (3, {}, "function of no arguments"),
        (lambda: None, {}, "calls no PyTorch operator"),
        (lambda: 1 / 0, {"kernels": "aten"}, "is a peer"),
        (lambda: 1 / 0, {"kernels": "nowhere"}, "no such kernel directory"),
        (lambda: 1 / 0, {"definitions": "nowhere.py"}, "nowhere.py"),
        (lambda: 1 / 0, {"device": "webgpu"}, "cpu or on cuda"),
    ],
)
def test_bad_input_is_refused_before_the_step_runs(tmp_path, step, options, words):
    with pytest.raises(OpgaugeError, match=words):
        opgauge.tune(step, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_step_that_raises_leaves_the_model_as_it_was(tmp_path):
    weight = torch.ones(3)
    with pytest.raises(ZeroDivisionError):
        opgauge.tune(lambda: (weight.add_(1), 1 / 0), out=tmp_path)
    assert weight.tolist() == [1, 1, 1]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("script", "status", "words"),
    [
        (
            "import sys, torch\nstep = lambda: torch.ones(int(sys.argv[1]))\nassert __name__ != '__main__'",
            0,
            "No kernel",
        ),
        ("x = 1", 2, "must define `step`"),
        ("def step(): raise KeyError", 2, "raised KeyError"),
    ],
)
def test_the_command_tunes_the_step_of_a_script(tmp_path, script, status, words):
    command = [sys.executable, "-m", "opgauge", "tune", str(write(tmp_path / "train.py", script)), "--", "64"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, words in done.stdout + done.stderr) == (status, True), done.stderr
