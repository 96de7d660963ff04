"""Checks what the judge does not of the library's kernels for `fused`: the rules that let them run inside a model.

Triton's interpreter must be chosen before Triton is imported, so on a CPU this runs as a script of its own.
"""

import importlib
import sys

import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_leaves

F16, F32 = torch.float16, torch.float32


def library(name):
    return importlib.import_module(f"opgauge.library.{name}")


def kernel_of(name):
    return getattr(library(f"{name}.{name}_implementation_triton"), f"{name}_kernel_impl")


def reference_of(name):
    return importlib.import_module(f"opgauge.cases.suites.fused.{name}").reference


def drawn(*shape, dtype=F16, mean=0.0, grad=True):
    return (torch.randn(shape) + mean).to(dtype).requires_grad_(grad)


def image(batch, channels, side, dtype=F16):
    return drawn(batch, side, side, channels, dtype=dtype, mean=3.0).permute(0, 3, 1, 2)


def norm_arguments(channels):
    running = (drawn(channels, dtype=F32, grad=False), torch.rand(channels) + 0.5)
    return *running, drawn(channels, dtype=F32, mean=1.0), drawn(channels, dtype=F32), 0.1, 1e-5


def labels(tokens, vocabulary):
    """They include both ends of the vocabulary, and one that is ignored."""
    return torch.cat([torch.tensor([0, vocabulary - 1, -100]), torch.randint(vocabulary, (tokens - 3,))])


def calls(scale):
    """Yields each kernel's name with arguments, of the dtypes that autocast mixes. `scale` multiplies the batch."""
    yield "rms_norm", (drawn(scale, 3, 40), drawn(40, dtype=F32), 1e-6)
    yield "gemma_rms_norm", (drawn(40, 3 * scale).T, drawn(40, dtype=F32), 1e-6)
    yield "add_rms_norm", (drawn(3 * scale, 40), drawn(3 * scale, 40, dtype=F32), drawn(40, dtype=F32), 1e-6)
    yield "swiglu", drawn(3 * scale, 48).chunk(2, -1)
    yield "geglu", (drawn(5, 3 * scale).T, drawn(3 * scale, 5, dtype=F32))
    q, k = (drawn(2, 3 * scale, heads, 16).transpose(1, 2) for heads in (2, 1))
    yield "rotary_embedding", (q, k, *(drawn(1, 3 * scale, 16, dtype=F32, grad=False) for _ in range(2)))
    yield "cross_entropy", (drawn(4 * scale, 43), labels(4 * scale, 43))
    yield "linear_cross_entropy", (drawn(3 * scale, 8), drawn(11, 8, dtype=F32), labels(3 * scale, 11))
    yield "batch_norm_add_relu", (image(2 * scale, 8, 3), image(2 * scale, 8, 3), *norm_arguments(8))
    yield "batch_norm_silu", (image(2 * scale, 6, 3), *norm_arguments(6))


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def copied(arguments, dtype=None):
    def copy(each):
        wide = dtype if dtype and each.is_floating_point() else each.dtype
        return each.detach().to(wide, copy=True).requires_grad_(each.requires_grad)

    return [copy(each) if isinstance(each, torch.Tensor) else each for each in arguments]


def layout(tensor):
    return tensor.dtype, [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_near(actual, expected, name, steps=4, dtype=F16):
    for own, wanted in zip(actual, expected, strict=True):
        allowed = steps * torch.finfo(dtype).eps * (wanted.abs() + wanted.abs().mean())
        assert own.shape == wanted.shape and ((own - wanted).abs() <= allowed).all(), name


def gradients(outputs, arguments, upstream):
    inputs = [each for each in tensors_in(arguments) if each.requires_grad]
    cast = [grad.to(each.dtype) for grad, each in zip(upstream, outputs, strict=True)]
    return torch.autograd.grad(outputs, inputs, cast, retain_graph=True)


def check(name, arguments, **tolerance):
    """Compares both passes with the reference in float64, and checks the rules in `_common/gradients.py`."""
    eager, wide = copied(arguments), copied(arguments, torch.float64)
    with torch.autocast(arguments[0].device.type, F16, enabled=name == "linear_cross_entropy"):
        models = tensors_in(reference_of(name)(*eager))
        outputs = tensors_in(kernel_of(name)(*arguments))
    expected = tensors_in(reference_of(name)(*wide))
    assert list(map(layout, outputs)) == list(map(layout, models)), name
    assert not any(each._is_view() for each in outputs) and not tensors_in(vars(outputs[0].grad_fn)), name
    assert_near(outputs, expected, name, **tolerance)

    # A mean's gradients are small, so they are scaled as they would be for float16.
    upstream = [torch.randn_like(each) if each.dim() else torch.full_like(each, 4.0 * len(wide[0])) for each in outputs]
    before = [each.clone() for each in upstream]
    first, second = (gradients(outputs, arguments, upstream) for _ in range(2))
    assert_near(first, gradients(expected, wide, upstream), f"{name}.backward", **tolerance)
    assert all(map(torch.equal, [*first, *upstream], [*second, *before])), name
    for own, model in zip(tensors_in(arguments), tensors_in(eager), strict=True):
        # Only the running statistics are written, and eager has written to them too.
        torch.testing.assert_close(own, model, rtol=1e-4, atol=1e-4 if name.startswith("batch_norm") else 0)


def check_rules(scale=1):
    for name, arguments in calls(scale):
        check(name, arguments)


def check_loops():
    """With one multiprocessor and small tiles, small calls take the loops and the branches that large ones do."""
    library("_common.launch").USUAL_MULTIPROCESSORS = 1
    norm, loss, columns = library("_norms.rms_norm"), library("_losses.cross_entropy"), library("_norms.channels_last")
    norm.BACKWARD_TILE, norm.WARPS_PER_SM, loss.LABELS_AT_ONCE = 512, 2, 128
    columns.WARPS, columns.LANES, columns.TOTALS_TILE, columns.PERSISTENT_BLOCKS_PER_SM = 1, 4, 8, 6
    linear = library("linear_cross_entropy.linear_cross_entropy_implementation_triton")
    linear.TILE = 16
    tight = {"steps": 64, "dtype": F32}

    check("add_rms_norm", (drawn(3, 7, 200), drawn(3, 7, 200), drawn(200), 1e-6))
    check("rms_norm", (drawn(11, 250, dtype=F32), drawn(250, dtype=F32), 1e-6), **tight)
    check("swiglu", (drawn(50, 88, dtype=F32), drawn(50, 88, dtype=F32)), **tight)
    q, k = (drawn(2, 37, heads, 96).transpose(1, 2) for heads in (5, 3))
    check("rotary_embedding", (q, k, drawn(2, 37, 96, grad=False), drawn(2, 37, 96, grad=False)))
    check("cross_entropy", (drawn(9, 4203), labels(9, 4203)))
    check("cross_entropy", (drawn(131, 5, dtype=F32), labels(131, 5)), **tight)
    hidden, weight = drawn(9, 8), (drawn(203, 8) / 4).detach().requires_grad_()
    assert 32 <= linear._kept_columns(hidden, weight, F16) < 192
    check("linear_cross_entropy", (hidden, weight, labels(9, 203)))
    check("batch_norm_add_relu", (image(12, 24, 7, F32), image(12, 24, 7, F32), *norm_arguments(24)), **tight)
    check("batch_norm_add_relu", (image(12, 24, 7), image(12, 24, 7), *norm_arguments(24)))
    check("batch_norm_relu", (image(32, 3, 9), *norm_arguments(3)))
    check("batch_norm_add_silu", (image(3, 40, 9), image(3, 40, 9), *norm_arguments(40)))
    check("batch_norm_add", (image(3, 7, 5), image(3, 7, 5), *norm_arguments(7)))


def check_blocks_that_cannot_wait():
    """The interpreter runs one block at a time, as the smallest part of a GPU would. On a GPU, blocks hardly wait."""
    channels, norm = library("_norms.channels"), library("_norms.batch_norm")
    channels.PATIENCE, shape = tl.constexpr(2), (128, 64, 56, 56)
    if torch.get_default_device().type == "cpu":
        channels._most_cooperating, shape = lambda *_: 66, (5, 2, 8, 8)
        norm.TRAINING = norm.BACKWARD = channels.Tiling(single_block=128, tile=128, per_thread=4)
    x, grad, weight, bias = drawn(*shape, mean=3.0), drawn(*shape), *(drawn(shape[1], dtype=F32) for _ in range(2))
    with torch.no_grad():
        out, mean, invstd = norm.batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5, saves=True)
        found = norm.batch_norm_backward(grad, x, weight, mean, invstd, True, 1e-5, [True] * 3)
    for plan in (norm._plan_forward(out, x, True), norm._plan_backward(out, grad, x, True)):
        assert plan.finish is None and plan.scratch > 2 * shape[1], "the blocks do not cooperate"
    wide = copied([x, weight, bias], torch.float64)
    expected = torch.nn.functional.batch_norm(wide[0], None, None, *wide[1:], True)
    assert_near([out, *found], [expected, *gradients([expected], wide, [grad])], "batch norm")


if __name__ == "__main__":
    torch.manual_seed(0)
    if not triton.knobs.runtime.interpret:
        torch.set_default_device("cuda")
    for each in sys.argv[1:]:
        globals()[f"check_{each}"]()
