"""Shows each kind of failure that the judge finds in Liger-Kernel 0.8.7, without opgauge. Needs a GPU.

usage: python benchmarks/liger_failures.py

Each has a control, which is the nearest call that Liger gets right.
"""

import multiprocessing
from collections.abc import Callable

import torch
from liger_kernel.transformers import functional as liger
from torch.nn import functional as F

PATIENCE_S = 50


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def labels(count: int) -> torch.Tensor:
    return torch.arange(count, device="cuda")


def error_of(actual: torch.Tensor, expected: torch.Tensor) -> str:
    return f"off by {float((actual.float() - expected.float()).abs().max()):.2g}"


def loss_gradient(lay_out: Callable[[torch.Tensor], torch.Tensor], softcap: float | None) -> str:
    values = normal(3, 250)
    own, stock = lay_out(values).requires_grad_(), values.float().requires_grad_()
    liger.liger_cross_entropy(own, labels(3), softcap=softcap).backward()
    F.cross_entropy(stock if softcap is None else softcap * (stock / softcap).tanh(), labels(3)).backward()
    return error_of(own.grad, stock.grad)


def rotation(sin_strides: tuple[int, int, int]) -> str:
    q, k, cos = normal(2, 2, 1, 128), normal(2, 2, 1, 128), normal(2, 1, 128)
    sin = normal(1024).as_strided((2, 1, 128), sin_strides)
    first, second = q.float().chunk(2, -1)
    # Liger reads only the first half of each table, since a model's halves are equal.
    c, s = (each[:, None, :, :64].float() for each in (cos, sin))
    expected = torch.cat([first * c - second * s, second * c + first * s], -1)
    return error_of(liger.liger_rope(q, k, cos, sin)[0], expected)


def rotate_heads(heads: int) -> None:
    liger.liger_rope(normal(2, 2, 1, 128), normal(2, heads, 1, 128), normal(2, 1, 128), normal(2, 1, 128))


def many_heads(heads: int) -> str:
    """All the heads are one block of Triton's, so the time goes into compiling."""
    (process := multiprocessing.get_context("spawn").Process(target=rotate_heads, args=(heads,))).start()
    process.join(PATIENCE_S)
    ending = f"has not ended after {PATIENCE_S} s" if process.is_alive() else f"ends with status {process.exitcode}"
    process.kill()
    return ending


def empty_loss(tokens: int, *, is_linear: bool) -> str:
    if is_linear:
        hidden, weight = normal(tokens, 48).requires_grad_(), normal(250, 48).requires_grad_()
        liger.liger_fused_linear_cross_entropy(hidden, weight, labels(tokens)).backward()
    else:
        liger.liger_cross_entropy(normal(tokens, 250).requires_grad_(), labels(tokens)).backward()
    return "runs"


def wide(call: Callable[[torch.Tensor, torch.Tensor], object], width: int) -> str:
    call(normal(2, width), normal(width))
    return "runs"


def outcome(attempt: Callable[..., str], *arguments: object, **options: object) -> str:
    try:
        return attempt(*arguments, **options)
    except (RuntimeError, ZeroDivisionError) as error:
        return f"raises {type(error).__name__}: {str(error)[:70]}"


ROW_KERNELS = {
    "RMS norm": lambda x, w: liger.liger_rms_norm(x, w, 1e-6),
    "RMS norm with a residual": lambda x, w: liger.liger_fused_add_rms_norm(x, x.clone(), w, 1e-6),
    "layer norm": lambda x, w: liger.liger_layer_norm(x, w, w, 1e-6),
    "SwiGLU": lambda x, _: liger.liger_swiglu(x, x.clone()),
    "GeGLU": lambda x, _: liger.liger_geglu(x, x.clone()),
}
LAYOUTS = {
    "contiguous": torch.clone,
    "transposed": lambda x: x.T.contiguous().T,
    "sliced": lambda x: x.repeat_interleave(2, 1)[:, ::2].detach(),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    for softcap in (None, 30.0):
        for name, lay_out in LAYOUTS.items():
            print(f"cross-entropy's gradient, {name} logits, softcap {softcap}: {loss_gradient(lay_out, softcap)}")
    for strides in ((128, 128, 1), (128, 256, 1)):
        print(f"rotary embedding of one token, sin with strides {strides}: {rotation(strides)}")
    for heads in (8, 5003):
        print(f"rotary embedding of {heads:,} heads: {many_heads(heads)}")
    for is_linear in (False, True):
        for tokens in (1, 0):
            print(
                f"{'linear ' * is_linear}cross-entropy of {tokens}: {outcome(empty_loss, tokens, is_linear=is_linear)}"
            )
    for name, call in ROW_KERNELS.items():
        for width in (65536, 65537):
            print(f"{name} on rows of {width:,}: {outcome(wide, call, width)}")
