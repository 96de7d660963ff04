import subprocess
import sys

import pytest
import torch
from support import judge, make_case, runtime
from torch.utils.flop_counter import FlopCounterMode

from opgauge.judge.reference.setup import reference_for
from opgauge.judge.timing import roofline
from opgauge.judge.timing.roofline import bytes_and_flops
from opgauge.records.job import Job, Settings
from opgauge.records.kernel import Kernel

IMAGE, OUT = "T([2, 6, 8, 8], f32)", "T([2, 4, 8, 8], f32)"
BACKWARD = "[0], [1, 1], [1, 1], [1, 1], False, [0, 0]"
HEADS = ", ".join(["T([2, 3, 16, 8], f32)"] * 3)


def reference(op, args):
    job = Job(case=make_case(op, args), kernel=Kernel(name="aten"), settings=Settings(seed=0, timing=True))
    return reference_for(job, runtime("cpu"))[0]


def work_in(op, args):
    return bytes_and_flops(reference(op, f"(({args},), {{}})"))


@pytest.mark.parametrize(
    ("op", "args", "nbytes"),
    [
        ("aten.relu.default", "T([1000], f32)", 8000),
        ("aten.add.Tensor", "T([10, 10], f32), T([10, 10], f32, stride=(0, 1))", 400 + 40 + 400),
        ("aten.add.Tensor", "T([10, 10], f32), T([10], f32)", 400 + 40 + 400),
        ("aten.relu_.default", "T([10], f16, stride=(5,))", 40),
        ("aten.new_zeros.default", "T([500], f32), [10]", 40),
        ("aten.new_empty.default", "T([500], f32), [10]", 0),
        ("aten.unbind.int", "T([2, 4], f32)", 0),
        ("aten.embedding.default", "T([9000, 4], f32), T([1], i64)", 16 + 8 + 16),
        ("aten.index_select.default", "T([9000, 4], f32), 0, T([2], i64, values=[5, 5])", 16 + 16 + 32),
        ("aten.index.Tensor", "T([9, 4], f32), [T([2], i64, values=[8, -1])]", 16 + 16 + 32),
        ("aten.index_add_.default", "T([900, 4], f32), 0, T([1], i64), T([1, 4], f32)", 16 + 8 + 16 + 16),
        ("aten.index_add.default", "T([9, 4], f32), 0, T([1], i64), T([1, 4], f32)", 144 + 8 + 16 + 144),
        ("aten.nll_loss_forward.default", "T([2, 900], f32), T([2], i64), None, 1, -100", 8 + 16 + 8),
        (
            "aten.convolution.default",
            "T([1, 1, 8, 8], f32), T([1, 1, 1, 1], f32), None, [2, 2], [0, 0], [1, 1], False, [0, 0], 1",
            64 + 4 + 64,
        ),
        (
            "aten.convolution_backward.default",
            f"{OUT}, {IMAGE}, T([4, 6, 3, 3], f32), {BACKWARD}, 1, [True, False, False]",
            4 * (512 + 216 + 768),
        ),
        ("ai.onnx.Gather", "T([9000, 4], f32), T([1], i64)", 16 + 8 + 16),
    ],
)
def test_bytes_are_what_has_to_move(op, args, nbytes):
    assert work_in(op, args).nbytes == nbytes


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("aten.mm.default", "T([3, 5], f32), T([5, 7], f32)"),
        ("aten.addmm.default", "T([7], f32), T([3, 5], f32), T([5, 7], f32)"),
        ("aten.bmm.default", "T([2, 3, 5], f32), T([2, 5, 7], f32)"),
        ("aten.convolution.default", f"{IMAGE}, T([4, 3, 3, 3], f32), None, [2, 1], [1, 1], [1, 1], False, [0, 0], 2"),
        ("aten.convolution.default", f"{IMAGE}, T([6, 4, 3, 3], f32), None, [2, 2], [1, 1], [1, 1], True, [0, 0], 1"),
        (
            "aten.convolution_backward.default",
            f"{OUT}, {IMAGE}, T([4, 6, 3, 3], f32), {BACKWARD}, 1, [True, True, False]",
        ),
        ("ai.onnx.MatMul", "T([2, 3, 5], f32), T([5, 7], f32)"),
        ("ai.onnx.Gemm", "T([3, 5], f32), T([5, 7], f32)"),
    ],
)
def test_matrix_flops_match_pytorchs_counter(op, args):
    made = reference(op, f"(({args}), {{}})")
    with FlopCounterMode(display=False) as counter:
        made.inputs.copy().run(made.operator.baseline)
    assert bytes_and_flops(made).flops == counter.get_total_flops() > 0
    assert bytes_and_flops(made).matrix_dtype is torch.float32


@pytest.mark.parametrize(
    ("op", "args", "flops"),
    [
        ("aten.add.Tensor", "T([10, 10], f32), T([10], f32)", 100),
        ("aten.sum.default", "T([10, 10], f32)", 100),
        ("aten._softmax.default", "T([10, 10], f32), 1, False", 500),
        ("aten.clone.default", "T([10, 10], f32)", 0),
        ("aten.mm.default", "T([3, 5], f32), T([5, 7], f32)", 2 * 3 * 5 * 7),
        ("aten.baddbmm.default", "T([7], f32), T([2, 3, 5], f32), T([2, 5, 7], f32)", 2 * 2 * 3 * 5 * 7),
        ("aten._int_mm.default", "T([24, 8], i8), T([8, 16], i8)", 2 * 24 * 8 * 16),
        ("ai.onnx.Conv", f"{IMAGE}, T([4, 6, 3, 3], f32)", 2 * (2 * 4 * 6 * 6) * 54),
        ("ai.onnx.ConvTranspose", f"{IMAGE}, T([6, 4, 3, 3], f32)", 2 * 768 * 36),
        ("aten._grouped_mm.default", "T([9, 8], f32), T([3, 8, 4], f32), T([3], i32)", 2 * 9 * 8 * 4),
        ("aten._grouped_mm.default", "T([4, 16], f32), T([16, 8], f32), T([3], i32)", 2 * 4 * 16 * 8),
        ("aten.add.Tensor", "T([10], i64), T([10], i64)", 0),
        (
            "aten.convolution_backward.default",
            f"{OUT}, {IMAGE}, T([4, 3, 3, 3], f32), {BACKWARD}, 2, [True, True, False]",
            2 * 2 * 512 * 27,
        ),
        ("aten._scaled_dot_product_flash_attention_for_cpu.default", HEADS, 6 * 256 * 8 * 4),
        ("aten._scaled_dot_product_flash_attention_for_cpu.default", f"{HEADS}, 0.0, True", 6 * 136 * 8 * 4),
        (
            "aten._scaled_dot_product_flash_attention_for_cpu.default",
            "T([2, 6, 16, 8], f32), T([2, 3, 16, 8], f32), T([2, 3, 16, 8], f32)",
            12 * 256 * 8 * 4,
        ),
        (
            "aten._scaled_dot_product_flash_attention_for_cpu_backward.default",
            f"{HEADS}, T([2, 3, 16, 8], f32), T([2, 3, 16, 8], f32), T([2, 3, 16], f32), 0.0, True",
            6 * 136 * 8 * 10,
        ),
    ],
)
def test_other_flops(op, args, flops):
    assert work_in(op, args).flops == flops


def test_counting_flops_does_not_import_dynamo():
    program = (
        "import sys, torch; from opgauge.ops.cost import counted_flops;"
        "print(counted_flops(torch.ops.aten.mm, (3, 5), (5, 7)), 'torch._dynamo' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["210", "False"]


@pytest.mark.parametrize(
    ("op", "args", "bound"),
    [
        ("aten.mm.default", "((T([1024, 1024], f32), T([1024, 1024], f32)), {})", "compute"),
        ("aten.relu.default", "((T([8000000], f32),), {})", "memory"),
        ("aten.new_zeros.default", "((T([1], f32), [1]), {})", "launch"),
        ("aten.unbind.int", "((T([2, 4], f32),), {})", None),
    ],
)
def test_a_result_says_what_bounds_it(op, args, bound, device):
    # Another test's clock may have been a fake.
    roofline._launch_s.cache_clear()
    timing = judge(op, args, timing=True, device=device).timing
    assert timing.bound == bound
    assert timing.floor_s == max(timing.memory_s, timing.compute_s)


@pytest.mark.webgpu
def test_webgpu_measures_its_arithmetic_too():
    work, flops = runtime("webgpu").product(128, torch.float32, as_convolution=False)
    assert flops >= 2 * 128**3
    assert runtime("webgpu").stopwatch().time(lambda: work).seconds > 0
