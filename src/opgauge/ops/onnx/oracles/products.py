"""Oracles of the contrib operators that fuse something into a floating-point matrix product."""

from torch import Tensor
from torch.nn import functional

from opgauge.ops.onnx.oracles.activations import add_bias, fused_activation
from opgauge.ops.operator import Function


def fused_operand(x: Tensor, transposed: int, batch_transposed: int) -> Tensor:
    """Returns an operand of FusedMatMul as the product sees it. Transposing the batch puts the rows after it."""
    x = x.movedim(0, -2) if batch_transposed else x
    return x.mT if transposed and x.dim() > 1 else x


def _fused_matmul(
    a: Tensor, b: Tensor, *, alpha: float, transA: int, transB: int, transBatchA: int, transBatchB: int
) -> Tensor:
    return alpha * (fused_operand(a, transA, transBatchA) @ fused_operand(b, transB, transBatchB))


def _fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
) -> Tensor:
    y = alpha * (a.T if transA else a).mm(b.T if transB else b)
    parameters = [each for each in (activation_alpha, activation_beta) if each is not None]
    return fused_activation(y if c is None else y + beta * c.expand(y.shape), activation, parameters)


ORACLES: dict[str, Function] = {
    "com.microsoft.FusedMatMul": _fused_matmul,
    "com.microsoft.FusedGemm": _fused_gemm,
    "com.microsoft.GemmFastGelu": lambda x, w, bias=None: functional.gelu(add_bias(x @ w, bias), approximate="tanh"),
}
