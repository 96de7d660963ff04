"""The library's convolutions, pools and other gathers: in the interpreter, compiled for an H100, and on a GPU."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch
from ahead_of_time import compiled_for_h100, meta
from support import DATA
from test_library import INTERPRETER, passes

from opgauge import load_cases
from opgauge.kernels.directory import LIBRARY
from opgauge.library._common.memory_format import suggests_channels_last
from opgauge.library.avg_pool2d.avg_pool2d_implementation_triton import avg_pool2d_kernel_impl
from opgauge.library.convolution.convolution_implementation_triton import convolution_kernel_impl
from opgauge.library.convolution_backward.convolution_backward_implementation_triton import (
    convolution_backward_kernel_impl,
)

SMALL = [DATA / "convolutions.txt", DATA / "gathers.txt"]
BAG = """
import torch
from opgauge.library._embedding_bag._embedding_bag_implementation_triton import _embedding_bag_kernel_impl as bag
"""


def convolve(source, weight, bias=None, stride=1, padding=0, dilation=1, transposed=False, groups=1):
    return convolution_kernel_impl(source, weight, bias, [stride], [padding], [dilation], transposed, [0], groups)


def gradients(grad, source, weight, stride=1, padding=0, groups=1, wanted=(True, True, True)):
    return convolution_backward_kernel_impl(
        grad, source, weight, weight.shape[:1], [stride], [padding], [1], False, [0], groups, wanted
    )


def python(script, env=None):
    command = [sys.executable, "-c", BAG + textwrap.dedent(script)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=300)


def in_main_loop(launch):
    """Counts the instructions that lie between the ends of the longest branch backwards."""
    branches = [line for line in launch.sass.splitlines() if " BRA 0x" in line]
    return max(int(line.split("*")[1], 16) - int(line.split("BRA")[1].split(";")[0], 16) for line in branches) // 16


@pytest.mark.parametrize(
    ("weight", "options"),
    [
        ((6, 8, 3, 3), {}),
        ((8, 8, 1, 1), {"transposed": True}),
        ((8, 1, 3, 3), {"groups": 8, "stride": 2, "dilation": 2}),
    ],
    ids=["dense", "transposed", "strided and dilated"],
)
def test_other_convolutions_are_declined(weight, options):
    with pytest.raises(NotImplementedError, match="left to ATen"):
        convolve(meta(2, 8, 9, 9), meta(*weight), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: convolve(meta(2, 8, 9, 9), meta(8, 3, 1, 1)), "does not fit 8 channels"),
        (lambda: convolve(meta(2, 8, 9, 9), meta(8, 8, 1, 1), meta(7)), "need as many biases"),
        (lambda: convolve(meta(2, 3, 2, 2), meta(8, 3, 3, 3)), "larger than the padded image"),
        (lambda: convolve(meta(2, 3, 9, 9), meta(8, 3, 3, 3), stride=0), "stride must be"),
        (lambda: gradients(meta(2, 8, 9, 8), meta(2, 8, 9, 9), meta(8, 8, 1, 1)), "its gradient has"),
        (lambda: avg_pool2d_kernel_impl(meta(2, 8, 9, 9), [3], [1], [2]), "half a window"),
    ],
)
def test_arguments_that_aten_refuses_are_errors(call, message):
    with pytest.raises(RuntimeError, match=message) as error:
        call()
    assert error.type is RuntimeError


def test_the_memory_format_is_the_one_that_aten_chooses():
    for shape in [(2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (1, 3, 4, 1), (2, 1, 1, 1)]:
        last = torch.empty(shape, memory_format=torch.channels_last)
        for image in (torch.empty(shape), last, last[:, :, ::2], last.mT, torch.empty(()).expand(shape)):
            expected = torch.ops.aten.is_strides_like_format(image, torch.channels_last)
            assert suggests_channels_last(image.shape, image.stride()) == expected, (image.shape, image.stride())


def test_an_empty_batch_has_gradients_of_zero():
    source, weight = torch.ones(0, 4, 5, 5), torch.ones(6, 4, 1, 1)
    out = convolve(source, weight)
    for_input, for_weight, for_bias = gradients(out, source, weight)
    assert (out.shape, for_input.shape) == ((0, 6, 5, 5), source.shape)
    assert (for_weight.flatten().tolist(), for_bias.tolist()) == ([0] * 24, [0] * 6)


def test_a_large_depthwise_filter_compiles_to_little_but_its_multiply_adds():
    source = meta(128, 96, 56, 56, dtype=torch.float16, memory_format=torch.channels_last)
    with compiled_for_h100() as launches:
        convolve(source, meta(96, 1, 7, 7, dtype=torch.float16), padding=3, groups=96)
    (launch,) = launches
    assert (launch.spilled_bytes, launch.shared_bytes) == (0, 0)
    assert launch.instructions["FFMA"] < in_main_loop(launch) < 1.4 * launch.instructions["FFMA"]


@pytest.mark.thorough
@pytest.mark.parametrize(("size", "vector"), [(32, 16), (14, 8)])
def test_a_1x1_convolution_compiles_to_wide_copies_and_tensor_cores(size, vector):
    grad, source, weight = meta(64, 512, size, size), meta(64, 256, size, size), meta(512, 256, 1, 1)
    with compiled_for_h100() as launches:
        convolve(source, weight)
        gradients(grad, source, weight)
    assert [each.name for each in launches] == [*["_image_product"] * 2, "_weight_product", "_add_partial_sums"]
    for launch in launches[:3]:
        assert (launch.spilled_bytes, min(launch.loads)) == (0, vector), launch
        assert {"HGMMA", "LDGSTS"} <= {name.split(".")[0] for name in launch.instructions}


@pytest.mark.thorough
@pytest.mark.parametrize(("channels", "filters"), [(16, 96), (128, 128), (104, 256)])
def test_a_small_1x1_convolution_streams_each_pass_in_one_resident_wave(channels, filters):
    grad, source, weight = meta(64, filters, 56, 56), meta(64, channels, 56, 56), meta(filters, channels, 1, 1)
    with compiled_for_h100() as launches:
        convolve(source, weight)
        gradients(grad, source, weight, wanted=(True, True, False))
    assert [each.name for each in launches] == ["_stream", "_stream", "_add_partial_sums"]
    for launch in launches[:2]:
        assert (launch.spilled_bytes, min(launch.loads)) == (0, 16), launch
        assert launch.grid[0] <= 132 * launch.resident_blocks, launch


@pytest.mark.thorough
@pytest.mark.parametrize("source", SMALL, ids=lambda path: path.stem)
def test_small_cases_in_the_interpreter(tmp_path, source):
    names = {case.op.split(".", 1)[1].removesuffix(".default").replace(".", "__") for case in load_cases(source)}
    kernels = [f"--kernels={LIBRARY / name / f'{name}_implementation_triton.py'}" for name in sorted(names)]
    judged = passes(tmp_path, source, *kernels, "--device", "cpu", "--no-edge", env=INTERPRETER)
    assert len(judged) == len(load_cases(source))


@pytest.mark.parametrize(
    ("device", "rounds"),
    [("cpu", 2), pytest.param("cpu", 40, marks=pytest.mark.thorough), pytest.param("cuda", 20, marks=pytest.mark.gpu)],
)
def test_random_pools_and_resizings_agree_with_aten(device, rounds):
    command = [sys.executable, DATA.parent / "window_checks.py", device, str(rounds)]
    env = os.environ | (INTERPRETER if device == "cpu" else {})
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.thorough
def test_an_embedding_bag_saves_what_the_backward_pass_needs():
    script = """
        indices, offsets = torch.tensor([3, 1, 1, 0, 2, 1]), torch.tensor([0, 2, 2])
        _, bag_of_index, sizes, _ = bag(torch.ones(4, 70), indices, offsets, mode=1, padding_idx=1)
        print(bag_of_index.tolist(), sizes.tolist())
    """
    done = python(script, INTERPRETER)
    assert done.stdout == "[0, 0, 2, 2, 2, 2] [1, 0, 2]\n", done.stderr


@pytest.mark.gpu
def test_small_and_large_cases_on_the_gpu(tmp_path):
    sources = [*SMALL, DATA / "large_convolutions.txt"]
    kernels = passes(tmp_path, *sources, "--device", "cuda", "--search", 48)
    assert len(kernels) == len(load_cases(*sources))


@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "taps", "groups"), [(1, 5, 64), (64, 1, 1), (16, 3, 4)])
def test_gradients_are_the_same_on_every_call_and_in_a_graph(channels, taps, groups):
    grad, source = torch.randn(2, 16, 64, 28, 28, dtype=torch.float16, device="cuda")
    weight = torch.randn(64, channels, taps, taps, dtype=torch.float16, device="cuda")
    gradients(grad, source, weight, padding=taps // 2, groups=groups)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = gradients(grad, source, weight, padding=taps // 2, groups=groups)
    for _ in range(3):
        grad.normal_()
        graph.replay()
        assert all(map(torch.equal, replayed, gradients(grad, source, weight, padding=taps // 2, groups=groups)))


@pytest.mark.gpu
def test_float32_follows_the_tf32_flag(monkeypatch):
    source, weight = torch.randn(4, 256, 16, 16, device="cuda"), torch.randn(64, 256, 1, 1, device="cuda")
    exact, errors = torch.conv2d(source.double(), weight.double()), []
    for is_allowed in (False, True):
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", is_allowed)
        errors.append((convolve(source, weight) - exact).abs().max().item())
    assert errors[0] < 1e-3 < errors[1] < 0.2


@pytest.mark.gpu
@pytest.mark.parametrize(("index", "offset"), [(4, 1), (-1, 1), (0, 3)])
def test_an_embedding_bag_out_of_range_is_an_error(index, offset):
    script = f"""
        torch.set_default_device("cuda")
        bag(torch.ones(4, 8), torch.tensor([1, {index}]), torch.tensor([0, {offset}]))
        torch.cuda.synchronize()
    """
    assert "device-side assert" in python(script).stderr
