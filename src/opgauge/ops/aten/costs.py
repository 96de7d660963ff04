"""The cost models of ATen's operators, under their names without overload or trailing underscore."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opgauge.ops.aten import attention
from opgauge.ops.cost import Cost, CostModel, convolution_flops, counted_flops, distinct, fixed_costs
from opgauge.ops.rule import Named

aten = torch.ops.aten

# These never read the values of their argument `self`.
_SHAPE_ONLY_SELF = """
    _adaptive_avg_pool2d_backward avg_pool2d_backward copy empty_like fill full_like max_pool2d_with_indices_backward
    new_empty new_empty_strided new_full new_ones new_zeros nll_loss_backward ones_like rand_like randn_like
    reflection_pad2d_backward uniform zero zeros_like
"""


def _unread(*names: str, flops_each: float | None = None) -> CostModel:
    """The cost of an operator that takes only a shape, a dtype or a device from these arguments."""
    return lambda *_: Cost(read=dict.fromkeys(names, 0), flops_each=flops_each)


def _product(operator: Any, *operands: str) -> CostModel:
    """The cost of a matrix product, with the FLOPs that PyTorch counts for `operator` on these parameters."""

    def cost(a: Named, outputs: list[Tensor]) -> Cost:
        ignored = {"self": 0} if getattr(a, "beta", 1) == 0 else {}
        return Cost(matrix_flops=counted_flops(operator, *(getattr(a, name) for name in operands)), read=ignored)

    return cost


def _grouped_product(a: Named, outputs: list[Tensor]) -> Cost:
    """The cost of `_grouped_mm`, for which PyTorch's counter has no formula."""
    if a.self.dim() == a.mat2.dim() == 2:
        # The groups divide the inner dimension among them.
        return Cost(matrix_flops=2 * a.self.numel() * a.mat2.shape[1])
    flops = 2 * outputs[0].numel() * a.self.shape[-1]
    if a.offs is None:
        return Cost(matrix_flops=flops)
    # An expert that gets nothing is not read.
    stacked, used = "mat2" if a.mat2.dim() == 3 else "self", int(a.offs.unique().count_nonzero())
    return Cost(matrix_flops=flops, read={stacked: used * getattr(a, stacked).shape[1:].numel()})


def _under_windows(source: Tensor, produced: Tensor, window: Sequence[int]) -> int:
    """Counts the input's elements that some window covers. A stride longer than the window steps over the rest."""
    dims = len(window)
    spans = zip(source.shape[-dims:], produced.shape[-dims:], window, strict=True)
    return source.shape[:-dims].numel() * math.prod(min(size, count * taps) for size, count, taps in spans)


def _convolution(a: Named, outputs: list[Tensor]) -> Cost:
    flops = convolution_flops(a.input, a.weight, outputs[0], transposed=a.transposed)
    read = {} if a.transposed else {"input": _under_windows(a.input, outputs[0], a.weight.shape[2:])}
    return Cost(matrix_flops=flops, is_convolution=True, read=read)


def _convolution_backward(a: Named, outputs: list[Tensor]) -> Cost:
    for_input, for_weight, _ = a.output_mask
    # Each gradient costs as much as the forward pass. PyTorch's formula for the backward pass ignores the groups
    # in the weight's gradient, and so counts that `groups` times over.
    flops = convolution_flops(a.input, a.weight, a.grad_output, transposed=a.transposed) * (for_input + for_weight)
    covered = a.input.numel() if a.transposed else _under_windows(a.input, a.grad_output, a.weight.shape[2:])
    read = {"input": covered * for_weight, "weight": a.weight.numel() * for_input}
    return Cost(matrix_flops=flops, is_convolution=True, read=read)


def _rnn(passes: int) -> CostModel:
    """The cost of cuDNN's RNN, for which PyTorch's counter has no formula. A pass uses each weight once a step."""

    def cost(a: Named, outputs: list[Tensor]) -> Cost:
        steps = a.input.numel() // max(a.input.shape[-1], 1)
        weights = sum(each.numel() for each in a.weight if each.dim() == 2)
        unread = {"weight_buf": 0, "reserve": 0}
        return Cost(matrix_flops=passes * 2 * steps * weights, is_convolution=True, read=unread, written=unread)

    return cost


def _attention(*, backward: bool) -> CostModel:
    """The cost of any variant of fused attention.

    PyTorch's formulas ignore a causal mask, which spares the scores above the diagonal. So they are asked about one
    query and one key in each head, and the pairs that the mask leaves are counted here.
    """

    def cost(a: Named, outputs: list[Tensor]) -> Cost:
        rows, keys = a.query.shape[-2], a.key.shape[-2]
        square = min(rows, keys)
        pairs = square * (square + 1) // 2 + (rows - square) * keys if a.is_causal else rows * keys
        query, key, value = ((1, a.query.shape[:-2].numel(), 1, each.shape[-1]) for each in (a.query, a.key, a.value))
        if backward:
            # The output's gradient has the shape of the values.
            for_each_pair = counted_flops(aten._scaled_dot_product_flash_attention_backward, value, query, key, value)
        else:
            for_each_pair = counted_flops(aten._scaled_dot_product_flash_attention, query, key, value)
        return Cost(matrix_flops=pairs * for_each_pair)

    return cost


def _rows(a: Named) -> int:
    """Counts the elements in the rows of `weight` that `indices` names."""
    return distinct(a.indices, len(a.weight)) * int(a.weight.shape[1])


def _slices(a: Named) -> int:
    """Counts the elements in the slices of `self`, along `dim`, that `index` names."""
    size = a.self.shape[a.dim] if a.self.dim() else 1
    return distinct(a.index, size) * int(a.self.numel()) // max(size, 1)


def _along_dim(a: Named) -> int:
    """Counts the elements of `self` that `index` names one by one, as in `gather`."""
    return int(torch.zeros_like(a.self, dtype=torch.bool).scatter_(a.dim, a.index.long(), True).count_nonzero())


def _indexed(a: Named) -> int:
    """Counts the elements of `self` that `indices` names, as in `self[indices]`."""
    marks = torch.zeros_like(a.self, dtype=torch.bool)
    return int(aten.index_put_(marks, a.indices, marks.new_ones(())).count_nonzero())


def _updated(touched: int, a: Named, outputs: list[Tensor], *, adds: bool) -> Cost:
    """The cost of an indexed update. In place, only the `touched` elements are written, and read if it `adds`."""
    if outputs[0] is not a.self:
        return Cost()
    return Cost(read={"self": touched * adds}, written={"self": touched})


def _pooling(a: Named, outputs: list[Tensor]) -> Cost:
    window = [a.kernel_size] * 2 if isinstance(a.kernel_size, int) else (list(a.kernel_size) * 2)[:2]
    flops = outputs[0].numel() * math.prod(window) / max(a.self.numel(), outputs[0].numel(), 1)
    return Cost(flops_each=flops, read={"self": _under_windows(a.self, outputs[0], window)})


COSTS: dict[str, CostModel] = {
    **fixed_costs(
        {
            "addcmul addcdiv dot mv norm linalg_vector_norm lerp sigmoid_backward tanh_backward mse_loss": 2,
            "sigmoid silu hardswish hardsigmoid elu var var_mean std _log_softmax_backward_data _fused_rms_norm": 4,
            "_softmax _log_softmax _softmax_backward_data": 5,
            "gelu silu_backward upsample_bilinear2d _fused_rms_norm_backward": 8,
            "native_batch_norm cudnn_batch_norm native_layer_norm native_group_norm": 8,
            "gelu_backward grid_sampler_2d": 12,
            "native_batch_norm_backward cudnn_batch_norm_backward native_group_norm_backward": 12,
        }
    ),
    "native_layer_norm_backward": _unread("bias", flops_each=12),
    **dict.fromkeys(_SHAPE_ONLY_SELF.split(), _unread("self")),
    "bernoulli": lambda a, _: Cost(read={"self": 0} if hasattr(a, "p") else {}),
    "_sparse_coo_tensor_with_dims_and_tensors": _unread("indices", "values"),
    **dict.fromkeys(["mm", "_int_mm", "_scaled_mm"], _product(aten.mm, "self", "mat2")),
    **dict.fromkeys(
        ["_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"],
        lambda a, outputs: Cost(matrix_flops=2 * outputs[0].numel() * a.self.shape[-1]),
    ),
    "bmm": _product(aten.bmm, "self", "mat2"),
    "_grouped_mm": _grouped_product,
    "addmm": _product(aten.addmm, "self", "mat1", "mat2"),
    "baddbmm": _product(aten.baddbmm, "self", "batch1", "batch2"),
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "_cudnn_rnn": _rnn(1),
    "_cudnn_rnn_backward": _rnn(2),
    **dict.fromkeys(attention.FORWARD, _attention(backward=False)),
    **{f"{name}_backward": _attention(backward=True) for name in attention.FORWARD},
    "_fft_c2c": lambda a, _: Cost(flops_each=5 * math.log2(max(math.prod(a.self.shape[dim] for dim in a.dim), 1))),
    **dict.fromkeys(["avg_pool2d", "max_pool2d_with_indices"], _pooling),
    **dict.fromkeys(
        ["embedding", "_embedding_bag", "_embedding_bag_per_sample_weights_backward"],
        lambda a, _: Cost(read={"weight": _rows(a)}),
    ),
    "index_select": lambda a, _: Cost(read={"self": _slices(a)}),
    "gather": lambda a, _: Cost(read={"self": _along_dim(a)}),
    "index": lambda a, _: Cost(read={"self": _indexed(a)}),
    "nll_loss_forward": lambda a, _: Cost(read={"self": a.target.numel()}, flops_each=0),
    "index_add": lambda a, outputs: _updated(_slices(a), a, outputs, adds=True),
    **dict.fromkeys(["index_copy", "index_fill"], lambda a, outputs: _updated(_slices(a), a, outputs, adds=False)),
    "scatter_add": lambda a, outputs: _updated(_along_dim(a), a, outputs, adds=True),
    "scatter": lambda a, outputs: _updated(_along_dim(a), a, outputs, adds=hasattr(a, "reduce")),
    **dict.fromkeys(
        ["index_put", "_index_put_impl"], lambda a, outputs: _updated(_indexed(a), a, outputs, adds=a.accumulate)
    ),
}
