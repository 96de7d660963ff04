"""The cost models of ONNX's operators, by operator type.

PyTorch's FLOP counter knows only ATen's operators. Its formula for a convolution fits ONNX's too, and the other
products are counted here.
"""

import math

from torch import Tensor

from opgauge.ops.cost import Cost, CostModel, convolution_flops, distinct, fixed_costs
from opgauge.ops.rule import Named


def _gemm(a: Named, outputs: list[Tensor]) -> Cost:
    return Cost(matrix_flops=2 * outputs[0].numel() * a.A.shape[0 if a.transA else -1])


def _einsum(a: Named, outputs: list[Tensor]) -> Cost:
    """Counts two operands as one matrix product. With more, the cost depends on their order, and is not counted."""
    operands = [value for value in vars(a).values() if isinstance(value, Tensor)]
    if len(operands) != 2 or "." in a.equation:
        return Cost()
    terms = a.equation.replace(" ", "").partition("->")[0].split(",")
    sizes = {
        letter: size
        for term, operand in zip(terms, operands, strict=True)
        for letter, size in zip(term, operand.shape, strict=True)
    }
    return Cost(matrix_flops=2 * math.prod(sizes.values()))


def _convolution(*, transposed: bool) -> CostModel:
    return lambda a, outputs: Cost(
        matrix_flops=convolution_flops(a.X, a.W, outputs[0], transposed=transposed), is_convolution=True
    )


def _attention(a: Named, outputs: list[Tensor]) -> Cost:
    past = 0 if a.past_key is None else a.past_key.shape[-2]
    flops = 2 * (a.Q.numel() + outputs[0].numel()) * (a.K.shape[-2] + past)
    return Cost(matrix_flops=flops // 2 if a.is_causal else flops)


def _gather(a: Named, outputs: list[Tensor]) -> Cost:
    size = a.data.shape[a.axis]
    return Cost(read={"data": distinct(a.indices, size) * a.data.numel() // max(size, 1)})


def _as_many_as_written(a: Named, outputs: list[Tensor]) -> Cost:
    return Cost(read={"data": outputs[0].numel()})


COSTS: dict[str, CostModel] = {
    **fixed_costs(
        {
            "Sigmoid Swish HardSwish HardSigmoid Elu RMSNormalization": 4,
            "Softmax LogSoftmax": 5,
            "Gelu BatchNormalization LayerNormalization GroupNormalization InstanceNormalization": 8,
        }
    ),
    "MatMul": lambda a, outputs: Cost(matrix_flops=2 * outputs[0].numel() * a.A.shape[-1]),
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Attention": _attention,
    "Conv": _convolution(transposed=False),
    "ConvTranspose": _convolution(transposed=True),
    "Gather": _gather,
    **dict.fromkeys(["GatherElements", "GatherND", "Slice"], _as_many_as_written),
    **dict.fromkeys(["Shape", "Size"], lambda *_: Cost(read={"data": 0}, flops_each=0)),
}
