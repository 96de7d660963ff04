"""Bytes and FLOPs of ATen's operators, by family."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from opgauge.ops.aten import attention
from opgauge.ops.cost import Cost, CostModel, convolution_flops, distinct, fixed_costs
from opgauge.ops.rule import Named

aten = torch.ops.aten

_SHAPE_ONLY_SELF = """
    _adaptive_avg_pool2d_backward avg_pool2d_backward copy empty_like fill full_like max_pool2d_with_indices_backward
    new_empty new_empty_strided new_full new_ones new_zeros nll_loss_backward ones_like rand_like randn_like
    reflection_pad2d_backward uniform zero zeros_like
"""


def _unread(*names: str, flops_each: float | None = None) -> CostModel:
    """For arguments that give no more than a shape, a dtype or a device."""
    return lambda *_: Cost(read=dict.fromkeys(names, 0), flops_each=flops_each)


def _product(left: str) -> CostModel:
    def cost(a: Named, outputs: list[Tensor]) -> Cost:
        ignored = {"self": 0} if getattr(a, "beta", 1) == 0 else {}
        return Cost(matrix_flops=2 * outputs[0].numel() * getattr(a, left).shape[-1], read=ignored)

    return cost


def _grouped_product(a: Named, outputs: list[Tensor]) -> Cost:
    """Two matrices are cut along the terms, so that each group's product has only its part of them."""
    if a.self.dim() == a.mat2.dim() == 2:
        return Cost(matrix_flops=2 * a.self.numel() * a.mat2.shape[1])
    flops = 2 * outputs[0].numel() * a.self.shape[-1]
    if a.offs is None:
        return Cost(matrix_flops=flops)
    # An expert that gets nothing is not read.
    stacked, used = "mat2" if a.mat2.dim() == 3 else "self", int(a.offs.unique().count_nonzero())
    return Cost(matrix_flops=flops, read={stacked: used * getattr(a, stacked).shape[1:].numel()})


def _under_windows(source: Tensor, produced: Tensor, window: Sequence[int]) -> int:
    """A stride longer than the window steps over some of the input."""
    dims = len(window)
    spans = zip(source.shape[-dims:], produced.shape[-dims:], window, strict=True)
    return source.shape[:-dims].numel() * math.prod(min(size, count * taps) for size, count, taps in spans)


def _convolution(a: Named, outputs: list[Tensor]) -> Cost:
    flops = convolution_flops(a.input if a.transposed else outputs[0], a.weight)
    read = {} if a.transposed else {"input": _under_windows(a.input, outputs[0], a.weight.shape[2:])}
    return Cost(matrix_flops=flops, is_convolution=True, read=read)


def _convolution_backward(a: Named, outputs: list[Tensor]) -> Cost:
    for_input, for_weight, _ = a.output_mask
    flops = convolution_flops(a.input if a.transposed else a.grad_output, a.weight) * (for_input + for_weight)
    covered = a.input.numel() if a.transposed else _under_windows(a.input, a.grad_output, a.weight.shape[2:])
    read = {"input": covered * for_weight, "weight": a.weight.numel() * for_input}
    return Cost(matrix_flops=flops, is_convolution=True, read=read)


def _rnn(passes: int) -> CostModel:
    def cost(a: Named, outputs: list[Tensor]) -> Cost:
        steps = a.input.numel() // max(a.input.shape[-1], 1)
        weights = sum(each.numel() for each in a.weight if each.dim() == 2)
        unread = {"weight_buf": 0, "reserve": 0}
        return Cost(matrix_flops=passes * 2 * steps * weights, is_convolution=True, read=unread, written=unread)

    return cost


def _attention(products: int) -> CostModel:
    """Two products forward and five backward. A causal mask spares those above the diagonal."""

    def cost(a: Named, outputs: list[Tensor]) -> Cost:
        rows, keys = a.query.shape[-2], a.key.shape[-2]
        square = min(rows, keys)
        pairs = square * (square + 1) // 2 + (rows - square) * keys if a.is_causal else rows * keys
        depth = a.query.shape[-1] * (products - products // 2) + a.value.shape[-1] * (products // 2)
        return Cost(matrix_flops=2 * a.query.shape[:-2].numel() * pairs * depth)

    return cost


def _rows(a: Named) -> int:
    return distinct(a.indices, len(a.weight)) * int(a.weight.shape[1])


def _slices(a: Named) -> int:
    """The elements of `self` that a list of indices along `dim` names."""
    size = a.self.shape[a.dim] if a.self.dim() else 1
    return distinct(a.index, size) * int(a.self.numel()) // max(size, 1)


def _along_dim(a: Named) -> int:
    """The elements of `self` that `index` names, one by one."""
    return int(torch.zeros_like(a.self, dtype=torch.bool).scatter_(a.dim, a.index.long(), True).count_nonzero())


def _indexed(a: Named) -> int:
    """The elements of `self` that `indices` names."""
    marks = torch.zeros_like(a.self, dtype=torch.bool)
    return int(aten.index_put_(marks, a.indices, marks.new_ones(())).count_nonzero())


def _updated(touched: int, a: Named, outputs: list[Tensor], *, adds: bool) -> Cost:
    """In place, only the elements that are named have to move."""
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
    **dict.fromkeys(["mm", "bmm", "_int_mm", "_scaled_mm"], _product("self")),
    "_grouped_mm": _grouped_product,
    "addmm": _product("mat1"),
    "baddbmm": _product("batch1"),
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "_cudnn_rnn": _rnn(1),
    "_cudnn_rnn_backward": _rnn(2),
    **dict.fromkeys(attention.FORWARD, _attention(2)),
    **{f"{name}_backward": _attention(5) for name in attention.FORWARD},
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
