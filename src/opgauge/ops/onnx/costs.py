"""The cost models of ONNX's operators, by operator type.

PyTorch's FLOP counter knows only ATen's operators. Its formula for a convolution fits ONNX's too, and the other
products are counted here.
"""

import math

from torch import Tensor

from opgauge.ops.cost import Cost, CostModel, convolution_flops, distinct, fixed_costs
from opgauge.ops.onnx.contrib_rules import key_count
from opgauge.ops.onnx.oracles.products import fused_operand
from opgauge.ops.rule import Named
from opgauge.records.arguments import CONTRIB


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


def _matmul(a: Named, outputs: list[Tensor]) -> Cost:
    return Cost(matrix_flops=2 * outputs[0].numel() * a.A.shape[-1])


def _fused_matmul(a: Named, outputs: list[Tensor]) -> Cost:
    return Cost(matrix_flops=2 * outputs[0].numel() * fused_operand(a.A, a.transA, a.transBatchA).shape[-1])


def _attention_flops(output: Tensor, keys: int, is_causal: bool) -> int:
    """Counts the two products, for queries as wide as the output. A causal mask hides half of the new keys."""
    return int(4 * output.numel() * max(keys - (output.shape[1] - 1) / 2 * is_causal, 0))


def _projected_attention(a: Named, outputs: list[Tensor]) -> Cost:
    keys = a.input.shape[1] + (0 if a.past is None else a.past.shape[3])
    projection = 2 * a.input.numel() * a.weights.shape[1]
    return Cost(matrix_flops=projection + _attention_flops(outputs[0], keys, bool(a.unidirectional)))


def _group_query_attention(a: Named, outputs: list[Tensor]) -> Cost:
    keys = int(a.seqlens_k.min()) + 1
    keys = min(keys, a.local_window_size) if a.local_window_size > 0 else keys
    flops = _attention_flops(outputs[0], keys, bool(getattr(a, "causal", 1)))
    return Cost(matrix_flops=flops, read=_rows_of_caches(a, outputs[0].shape[1]))


def _rows_of_caches(a: Named, tokens: int) -> dict[str, int]:
    """A rotary embedding reads at least one row of its caches for each token."""
    return {} if a.cos_cache is None else dict.fromkeys(["cos_cache", "sin_cache"], a.cos_cache[:tokens].numel())


def _embed_layer_norm(a: Named, outputs: list[Tensor]) -> Cost:
    words, width = a.word_embedding.shape
    rows = {"word_embedding": distinct(a.input_ids, words), "position_embedding": a.input_ids.shape[1]}
    return Cost(flops_each=8, read={name: count * width for name, count in rows.items()})


def _gather_block_quantized(a: Named, outputs: list[Tensor]) -> Cost:
    rows = distinct(a.indices, len(a.data))
    tables = {name: getattr(a, name) for name in ("data", "scales", "zero_points")}
    return Cost(read={name: table[:rows].numel() for name, table in tables.items() if table is not None})


_CONTRIB: dict[str, CostModel] = {
    **fixed_costs(
        {
            "QuickGelu SimplifiedLayerNormalization SkipSimplifiedLayerNormalization BiasSoftmax": 4,
            "Gelu BiasGelu FastGelu SkipLayerNormalization GroupNorm": 8,
        }
    ),
    "FusedMatMul": _fused_matmul,
    "FusedGemm": _gemm,
    "FusedConv": _convolution(transposed=False),
    "GemmFastGelu": lambda a, outputs: Cost(matrix_flops=2 * outputs[0].numel() * a.X.shape[-1]),
    # A product that may be done in int8 is held to its bytes alone, since no such ceiling is measured.
    "MatMulNBits": lambda a, outputs: Cost() if a.accuracy_level > 1 else _matmul(a, outputs),
    "Attention": _projected_attention,
    "MultiHeadAttention": lambda a, outputs: Cost(
        matrix_flops=_attention_flops(outputs[0], key_count(a), bool(a.unidirectional))
    ),
    "GroupQueryAttention": _group_query_attention,
    "RotaryEmbedding": lambda a, _: Cost(flops_each=3, read=_rows_of_caches(a, a.input.shape[-2])),
    "EmbedLayerNormalization": _embed_layer_norm,
    "GatherBlockQuantized": _gather_block_quantized,
}

COSTS: dict[str, CostModel] = {
    **fixed_costs(
        {
            "Sigmoid Swish HardSwish HardSigmoid Elu RMSNormalization": 4,
            "Softmax LogSoftmax": 5,
            "Gelu BatchNormalization LayerNormalization GroupNormalization InstanceNormalization": 8,
        }
    ),
    **{CONTRIB + name: model for name, model in _CONTRIB.items()},
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Einsum": _einsum,
    "Attention": _attention,
    "Conv": _convolution(transposed=False),
    "ConvTranspose": _convolution(transposed=True),
    "Gather": _gather,
    **dict.fromkeys(["GatherElements", "GatherND", "Slice"], _as_many_as_written),
    **dict.fromkeys(["Shape", "Size"], lambda *_: Cost(read={"data": 0}, flops_each=0)),
}
