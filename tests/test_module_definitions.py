"""Modules as references, and KernelBench's tasks and solutions. Every task here was written for these tests."""

import pytest
from defined import failures, judge_defined, judge_files, troubles, write_python

TASK = """
    class Model(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.linear = nn.Linear(width, width)
            self.norm = nn.LayerNorm(width)
            self.gain = nn.Parameter(torch.ones(width))

        def forward(self, x):
            return self.norm(self.linear(x.relu())) * self.gain

    rows, width = 16, 24

    def get_inputs():
        return [torch.rand(rows, width)]

    def get_init_inputs():
        return [width]
"""
# Its names differ, and `parameters()` lists them in another order. It uses the task's imports and sizes.
SOLUTION = """
    class ModelNew(nn.Module):
        def __init__(self, width):
            super().__init__()
            first = nn.Linear(width, width)
            self.w, self.b = nn.Parameter(first.weight.detach().T.contiguous()), first.bias
            self.gamma, self.beta = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
            self.last = nn.Parameter(torch.ones(width))

        def forward(self, x):
            y = x.view(rows, -1).clamp_min(0) @ self.w + self.b
            y = (y - y.mean(1, keepdim=True)) / (y.var(1, keepdim=True, correction=0) + 1e-5).sqrt()
            return (y * self.gamma + self.beta) * self.last
"""
MODULE = """
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(24))
            self.register_buffer("shift", torch.arange(24.0))

        def forward(self, x):
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight + self.shift

    reference = Norm()

    def cases():
        yield (torch.randn(300, 24, requires_grad=True),)
"""


def test_a_solution_passes_with_its_parameters_varied(tmp_path, device):
    rows = judge_defined(tmp_path, TASK, SOLUTION, device=device, edge=True, search=16, timing=True)
    assert not troubles(rows) and {"parameters", "negative_mean"} <= {row.edge for row in rows}
    assert not {"odd_sizes", "transposed"} & {row.edge for row in rows}
    assert rows[0].timing.nbytes == 4 * (2 * 16 * 24 + 24 * 24 + 4 * 24)


@pytest.mark.parametrize(
    ("old", "new", "edge"),
    [
        (".clamp_min(0)", "", "negative_mean"),
        ("(y * self.gamma + self.beta) * self.last", "y * self.gamma * self.last + self.beta", "parameters"),
        ("(y * self.gamma + self.beta)", "y", "parameters"),
    ],
)
def test_what_the_tasks_own_values_hide_is_found(tmp_path, old, new, edge):
    recorded, *derived = judge_defined(tmp_path, TASK, SOLUTION.replace(old, new), edge=True, search=0)
    assert recorded.status == "passed" and edge in [row.edge for row in failures(derived)]


def test_a_solution_that_folds_its_weights_declines_to_have_them_varied(tmp_path):
    folded = SOLUTION.replace("self.last = ", "self.both = self.w.detach() * 1.5; self.last = ")
    rows = judge_defined(tmp_path, TASK, folded.replace("@ self.w", "@ self.both / 1.5"), edge=True, search=0)
    (declined,) = (row for row in rows if row.status != "passed")
    assert (declined.edge, declined.status) == ("parameters", "declined") and "`both`" in declined.message


def test_a_solution_with_other_weights_is_wrong(tmp_path):
    other = SOLUTION.replace("first = ", "torch.rand(1); first = ")
    assert [row.status for row in judge_defined(tmp_path, TASK, other)] == ["wrong"]


def test_the_task_as_its_own_solution_passes_and_a_subclass_is_delegated(tmp_path):
    assert not troubles(judge_defined(tmp_path, TASK, TASK.replace("Model", "ModelNew")))
    assert [row.status for row in judge_defined(tmp_path, TASK, "class ModelNew(Model): pass")] == ["delegated"]
    with_own_norm = """
        class Norm(nn.LayerNorm):
            def forward(self, x):
                return F.layer_norm(x, x.shape[-1:]) * self.weight + self.bias

        class ModelNew(Model):
            def __init__(self, width):
                super().__init__(width)
                self.norm = Norm(width)
    """
    assert not troubles(judge_defined(tmp_path, TASK, with_own_norm))


def test_a_lambda_calls_the_layers_of_its_own_copy(tmp_path, device):
    with_lambda = TASK.replace("self.norm(self.linear(x.relu()))", "self.block(x)").replace(
        "self.gain = ", "first = self.linear; self.block = lambda x: self.norm(first(x.relu())); self.gain = "
    )
    assert not troubles(judge_defined(tmp_path, with_lambda, SOLUTION, device=device, edge="parameters"))


def test_state_is_put_back_before_each_call(tmp_path, device):
    stateful = TASK.replace("self.gain = nn.Parameter(torch.ones(width))", "self.gain = torch.randn(rows, width)")
    stateful = stateful.replace("nn.LayerNorm", "nn.BatchNorm1d").replace(
        "return self.norm(self.linear(x.relu())) * self.gain",
        "self.gain = self.norm(self.linear(x)) * self.gain; return self.gain + self.norm.running_mean",
    )
    solution = stateful.replace("Model", "ModelNew")
    assert not troubles(judge_defined(tmp_path, stateful, solution, device=device, timing=True, edge=True, search=0))


BATCH_NORM = """
    reference = nn.BatchNorm1d(24)

    def cases():
        yield (torch.randn(50, 24, requires_grad=True),)
"""
NORMALISE = """
    def normalise(x, weight, bias, mean, variance):
        with torch.no_grad():
            mean.lerp_(x.mean(0).reshape(mean.shape), 0.1)
            variance.lerp_(x.var(0).reshape(variance.shape), 0.1)
        return (x - x.mean(0)) * (x.var(0, correction=0) + 1e-5).rsqrt() * weight + bias
"""
NORM_KERNELS = {
    "function": """
    def kernel(x, weight, bias, mean, variance):
        return normalise(x, weight, bias, mean, variance)
    """,
    "module": """
    class kernel(nn.Module):
        def __init__(self):
            super().__init__()
            self.gamma, self.beta = nn.Parameter(torch.ones(24)), nn.Parameter(torch.zeros(24))
            self.register_buffer("centre", torch.zeros(1, 24))
            self.register_buffer("spread", torch.ones(1, 24))

        def forward(self, x):
            return normalise(x, self.gamma, self.beta, self.centre, self.spread)
    """,
}


@pytest.mark.parametrize("kernel", NORM_KERNELS.values(), ids=NORM_KERNELS)
def test_the_buffers_that_the_reference_updates_are_judged(tmp_path, kernel, device):
    right = NORMALISE + kernel
    rows = judge_defined(tmp_path / "right", BATCH_NORM, right, device=device, timing=True, edge="parameters")
    assert not troubles(rows + judge_defined(tmp_path / "timed", BATCH_NORM, right, device=device, timing=True))
    biased = right.replace("x.var(0).reshape", "x.var(0, correction=0).reshape")
    [failed] = failures(judge_defined(tmp_path / "wrong", BATCH_NORM, biased, device=device))
    assert failed.message.startswith("the buffer `running_var` is wrong")


def test_a_kernel_without_the_buffers_is_told_so_unless_it_is_for_kernelbench(tmp_path):
    module = NORM_KERNELS["module"].replace("self.register_buffer", "print")
    stateless = NORMALISE + module.replace("self.centre, self.spread", "torch.zeros(24), torch.ones(24)")
    [failed] = failures(judge_defined(tmp_path / "definition", BATCH_NORM, stateless))
    assert "updates its buffer `running_mean`, and the kernel holds nothing like it" in failed.message
    task = """
        class Model(nn.BatchNorm1d):
            def __init__(self):
                super().__init__(24)

        get_inputs, get_init_inputs = lambda: [torch.rand(50, 24)], list
    """
    assert not troubles(judge_defined(tmp_path / "task", task, stateless.replace("class kernel", "class ModelNew")))


def test_an_output_that_hardly_depends_on_its_input_is_named(tmp_path):
    task = TASK.replace("* self.gain", "* 1e-4 + self.gain")
    (row,) = judge_defined(tmp_path, task, "aten")
    assert "hardly depends on its input" in row.warnings["constant"]
    assert not judge_defined(tmp_path, TASK, "aten")[0].warnings


def test_a_run_folder_is_matched_by_level_and_number(tmp_path):
    for level in (1, 2):
        write_python(tmp_path / "tasks" / f"level{level}" / f"7_Block{level}.py", TASK)
    write_python(tmp_path / "tasks" / "utilities.py", "raise SystemExit('this is no task')")
    run = tmp_path / "runs" / "model-4.1"
    write_python(run / "level_2_problem_7_sample_0_kernel.py", SOLUTION)
    write_python(run / "level_2_problem_7_sample_1_kernel.py", SOLUTION.replace("self.w + self.b", "self.w"))
    write_python(run / "level_2_problem_8_sample_0_kernel.py", SOLUTION)
    rows = judge_files(tmp_path / "tasks", run, tmp_path / "scratch")
    assert [(row.op, row.status) for row in rows] == [("7_Block2", "passed"), ("7_Block2", "wrong")]


@pytest.mark.parametrize(
    "kernel",
    [
        "kernel = lambda x, weight, shift: F.rms_norm(x, [24], weight.to(x.dtype), 1e-6) + shift",
        MODULE.replace("Norm", "Mine").replace("weight", "scale").replace("reference =", "kernel ="),
        MODULE.replace("Norm", "Mine").replace("torch.ones", "torch.randn").replace("reference =", "kernel ="),
    ],
    ids=["function", "module", "module with other weights"],
)
def test_a_modules_parameters_get_gradients(tmp_path, device, kernel):
    rows = judge_defined(tmp_path, MODULE, kernel, device=device, edge=True, search=0)
    assert not troubles(rows) and {"op", "op.backward"} == {row.op for row in rows if row.edge == "parameters"}
    wrong = kernel.replace("weight.to", "weight.detach().to").replace("* self.scale", "* self.scale.detach()")
    (row,) = failures(judge_defined(tmp_path, MODULE, wrong.replace("* self.weight", "* self.weight.detach()")))
    assert "the gradient of `weight` is missing" in row.message
