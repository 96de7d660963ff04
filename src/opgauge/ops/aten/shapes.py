"""How the shapes of an operator's arguments follow from each other, so that the search can change one size at a time.

Most operators need no entry, because they check their arguments and the search learns from what they refuse. Backward
operators and other internal ones trust their caller, and would read out of bounds. A function here gets a call whose
leading arguments may have changed, and gives the dependent ones: a tuple is a tensor's shape, all else a value.
It refuses only a call that is invalid. One that is valid but no fair test is for the rule's `is_searchable`.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import structs

from opgauge.ops.aten import arithmetic, attention
from opgauge.ops.rule import Fit, Named
from opgauge.records.arguments import Dtype
from opgauge.records.errors import Unjudgeable


def _require(holds: object) -> None:
    if not holds:
        raise Unjudgeable("the arguments do not fit together")


def _each(values: Sequence[int], count: int) -> list[int]:
    """One number stands for every dimension."""
    return list(values) * count if len(values) == 1 else list(values)


def _up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _windows(
    sizes: Sequence[int], window: Sequence[int], stride: Any, padding: Any, dilation: Any, *, ceil: bool = False
) -> tuple[int, ...]:
    """How many windows fit along each dimension."""
    counts, rank = [], len(sizes)
    for size, taps, step, pad, gap in zip(
        sizes, *(_each(each, rank) for each in (window, stride or window, padding, dilation)), strict=True
    ):
        count = (size + 2 * pad - gap * (taps - 1) - 1 + (step - 1) * ceil) // step + 1
        counts.append(count - (ceil and (count - 1) * step >= size + pad))
    _require(min(counts) > 0)
    return tuple(counts)


def _convolution(a: Named) -> dict[str, Any]:
    (first, second, *window), (batch, _, *image), groups = a.weight.shape, a.input.shape, a.groups
    first, rank = _up(first, groups), len(window)
    _require(first and second and all(window) and all(image) and len(a.stride) in (1, rank))
    if a.transposed:
        parts = (_each(each, rank) for each in (a.stride, a.padding, a.dilation, a.output_padding))
        produced = tuple(
            (size - 1) * step - 2 * pad + gap * (taps - 1) + more + 1
            for size, taps, step, pad, gap, more in zip(image, window, *parts, strict=True)
        )
        _require(min(produced) > 0)
    else:
        _require(not any(a.output_padding))
        produced = _windows(image, window, a.stride, a.padding, a.dilation)
    taken, made = (first, second * groups) if a.transposed else (second * groups, first)
    fitted = {"weight": (first, second, *window), "input": (batch, taken, *image), "bias": (made,)}
    return fitted | {"grad_output": (batch, made, *produced), "bias_sizes": [made]}


def _flipped(a: Named) -> dict[str, Any]:
    """With as many channels out as in, a kernel that ignores `transposed` raises no error."""
    channels, _, *window = a.weight.shape
    fitted = {"weight": (channels, channels, *window), "groups": 1, "output_padding": [0] * len(window)}
    return fitted | {"transposed": not a.transposed}


def _pooling_backward(a: Named, dims: int = 2) -> dict[str, Any]:
    counts = _windows(
        a.self.shape[-dims:], a.kernel_size, a.stride, a.padding, getattr(a, "dilation", [1]), ceil=a.ceil_mode
    )
    return dict.fromkeys(["grad_output", "indices"], (*a.self.shape[:-dims], *counts))


def _adaptive_backward(a: Named, dims: int = 2) -> dict[str, Any]:
    return dict.fromkeys(["grad_output", "indices"], (*a.self.shape[:-dims], *a.grad_output.shape[-dims:]))


def _batch_norm(a: Named) -> dict[str, Any]:
    is_training = getattr(a, "training", getattr(a, "train", True))
    statistics = [getattr(a, name, None) is not None for name in ("running_mean", "running_var")]
    _require(all(statistics) or (is_training and not any(statistics)))
    _require(a.input.numel and len(a.input.shape) > 1 and None not in (getattr(a, name, 0) for name in _SAVED))
    vectors = ("weight", "bias", "running_mean", "running_var", *_SAVED)
    mask = {"output_mask": [a.output_mask[0], False, False]} if hasattr(a, "output_mask") and not a.weight else {}
    return dict.fromkeys(vectors, a.input.shape[1:2]) | dict.fromkeys(["grad_out", "grad_output"], a.input.shape) | mask


_SAVED = ("save_mean", "save_invstd", "save_var")


def _row_norm(a: Named) -> dict[str, Any]:
    count = len(a.normalized_shape)
    _require(count <= len(a.input.shape) and all(a.input.shape[-count:]))
    row, statistics = a.input.shape[-count:], (*a.input.shape[:-count], *[1] * count)
    fitted = {"normalized_shape": list(row), "weight": row, "bias": row, "grad_out": a.input.shape}
    return fitted | {"mean": statistics, "rstd": statistics} | _asked_gradients(a, "weight", "bias")


def _asked_gradients(a: Named, *names: str) -> dict[str, Any]:
    """Autograd asks for the gradient of an optional tensor only if that is there."""
    if not hasattr(a, "output_mask"):
        return {}
    first, *others = a.output_mask
    return {
        "output_mask": [
            first,
            *(asked and getattr(a, name) is not None for asked, name in zip(others, names, strict=False)),
        ]
    }


def _group_norm(a: Named) -> dict[str, Any]:
    batch, channels, *image = a.input.shape
    shape = (batch, channels := _up(channels, a.group), *image)
    _require(all(shape[1:]))
    fitted = {"input": shape, "grad_out": shape, "N": batch, "C": channels, "HxW": math.prod(image)}
    vectors = dict.fromkeys(["weight", "bias"], (channels,)) | dict.fromkeys(["mean", "rstd"], (batch, a.group))
    return fitted | vectors | _asked_gradients(a, "weight", "weight")


def _nll_loss(a: Named) -> dict[str, Any]:
    axis = min(len(a.self.shape) - 1, 1)
    rows = _with_size(a.self.shape, axis)
    return {"target": rows, "weight": (a.self.shape[axis],), "grad_output": () if a.reduction else rows}


def _elementwise_loss(a: Named) -> dict[str, Any]:
    return dict.fromkeys(["target", "weight"], a.self.shape) | {"grad_output": () if a.reduction else a.self.shape}


def _attention(a: Named) -> dict[str, Any]:
    (batch, heads, rows, depth), (_, shared, keys, _) = a.query.shape, a.key.shape
    shared = shared if shared and heads % shared == 0 else heads
    fitted: dict[str, Any] = dict.fromkeys(["key", "value"], (batch, shared, keys, depth))
    for name in ("attn_mask", "attn_bias"):
        if (mask := getattr(a, name, None)) is not None:
            outer = (1 if size == 1 else full for size, full in zip(mask.shape[:-2], (batch, heads), strict=False))
            fitted[name] = (*outer, rows, keys)
    lengths = {"max_q": rows, "max_k": keys, "logsumexp": (batch, heads, rows)}
    return fitted | lengths | dict.fromkeys(["grad_out", "grad_out_", "out"], a.query.shape)


_SCALES = ("scales", "scales_d", "scales_h", "scales_w")


def _image(a: Named) -> Sequence[int]:
    """The sizes that an upsampling operator starts from, be it a forward or a backward one."""
    sizes: Sequence[int] = getattr(a, "input_size", None) or (a.self if hasattr(a, "self") else a.input).shape
    return sizes[2:]


def _upsampling(a: Named) -> dict[str, Any]:
    scales = getattr(a, "scale_factors", None) or [getattr(a, name) for name in _SCALES if hasattr(a, name)] or [None]
    size = list(a.output_size) if None in scales else [int(n * by) for n, by in zip(_image(a), scales, strict=True)]
    _require(all(_image(a)) and all(size))
    gradient = {"grad_output": (*a.input_size[:2], *size)} if hasattr(a, "input_size") else {}
    return gradient | {"output_size": a.output_size and size}


def _rescaled(by: float, *, by_size: bool) -> Fit:
    """A caller gives either the scales or the output's size, and a kernel maps pixels differently for each."""

    def variant(a: Named) -> dict[str, Any]:
        size = [int(each * by) + by_size for each in _image(a)]
        if hasattr(a, "scale_factors"):
            return {"output_size": size if by_size else None, "scale_factors": None if by_size else [by] * len(size)}
        return {"output_size": size} | {name: None if by_size else by for name in _SCALES if hasattr(a, name)}

    return variant


def _columns(a: Named, name: str, image: Sequence[int]) -> dict[str, Any]:
    *batch, rows, _ = getattr(a, name).shape
    count = math.prod(_windows(image, a.kernel_size, a.stride, a.padding, a.dilation))
    return {name: (*batch, _up(rows, math.prod(_each(a.kernel_size, 2))), count)}


def _with_size(shape: Sequence[int], dim: int, *sizes: int) -> tuple[int, ...]:
    changed = list(shape)
    dim = range(len(shape))[dim]
    changed[dim : dim + 1] = sizes
    return tuple(changed)


def _sliced(a: Named) -> dict[str, Any]:
    _require(a.step > 0)
    return {"grad_output": _with_size(a.input_sizes, a.dim, len(range(a.input_sizes[a.dim])[a.start : a.end : a.step]))}


def _unfolded(a: Named) -> dict[str, Any]:
    _require(a.step > 0 and 0 < a.size <= a.input_sizes[a.dim])
    return {"grad_in": (*_with_size(a.input_sizes, a.dim, (a.input_sizes[a.dim] - a.size) // a.step + 1), a.size)}


def _padded(a: Named) -> dict[str, Any]:
    *outer, height, width = a.self.shape
    return {"grad_output": (*outer, height + sum(a.padding[2:]), width + sum(a.padding[:2]))}


def _concatenated(a: Named) -> dict[str, Any]:
    first, dim = a.tensors[0].shape, a.dim
    return {
        "tensors": [
            _with_size(first, dim, each.shape[dim]) if len(each.shape) == len(first) else each.shape
            for each in a.tensors
        ]
    }


def _viewed(a: Named) -> dict[str, Any]:
    """Any size will do where the recorded one no longer does, so it merges the leading dimensions."""
    fits = -1 in a.size or math.prod(a.size) == a.self.numel
    return {} if fits else {"size": [math.prod(a.self.shape[:-1]), *a.self.shape[-1:]]}


def _split(a: Named) -> dict[str, Any]:
    return {"self": _with_size(a.self.shape, a.dim, sum(a.split_sizes))}


def _bags(a: Named) -> dict[str, Any]:
    _require(a.indices.numel and len(a.indices.shape) == 1 and a.offsets.numel > getattr(a, "include_last_offset", 0))
    _require(a.padding_idx < a.weight.shape[0] and (a.mode == 0 or getattr(a, "per_sample_weights", 1) is None))
    return {
        "per_sample_weights": a.indices.shape,
        "offset2bag": a.indices.shape,
        "grad": (a.offsets.numel, a.weight.shape[1]),
    }


def _grouped(a: Named) -> dict[str, Any]:
    _require(a.bias is None and all(a.self.shape) and all(a.mat2.shape))
    stacked = [each.shape[0] for each in (a.self, a.mat2) if len(each.shape) == 3]
    return {"mat2": _with_size(a.mat2.shape, -2, a.self.shape[-1])} | ({"offs": (stacked[0],)} if stacked else {})


def _from_half(a: Named) -> dict[str, Any]:
    """As after a softmax with `half_to_float`."""
    wide = {name: structs.replace(getattr(a, name), dtype=Dtype.f32) for name in ("grad_output", "output")}
    return wide | {"input_dtype": Dtype.f16}


def _like(source: str, *others: str) -> Fit:
    return lambda a: dict.fromkeys(others, getattr(a, source).shape)


_BATCH_NORMS = """
    native_batch_norm native_batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward _native_batch_norm_legit
    _batch_norm_with_update
"""
_CONVOLUTIONS = ("convolution", "convolution_backward")
_SOFTMAX_GRADIENTS = ("_softmax_backward_data", "_log_softmax_backward_data")
_ROW_NORMS = "native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward"
_RESIZES = """
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa
"""
_UPSAMPLING = [f"{name}{way}" for name in _RESIZES.split() for way in ("", "_backward")]
_ATTENTION = [f"{name}{way}" for name in attention.FORWARD for way in ("", "_backward")]

FITS: dict[str, Fit] = {
    **dict.fromkeys(_CONVOLUTIONS, _convolution),
    **dict.fromkeys(["avg_pool2d_backward", "max_pool2d_with_indices_backward"], _pooling_backward),
    "max_pool3d_with_indices_backward": partial(_pooling_backward, dims=3),
    **dict.fromkeys(["_adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward"], _adaptive_backward),
    "adaptive_max_pool3d_backward": partial(_adaptive_backward, dims=3),
    **dict.fromkeys(_BATCH_NORMS.split(), _batch_norm),
    **dict.fromkeys(_ROW_NORMS.split(), _row_norm),
    **dict.fromkeys(["native_group_norm", "native_group_norm_backward"], _group_norm),
    **dict.fromkeys(["nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward", "nll_loss2d_backward"], _nll_loss),
    **dict.fromkeys(["mse_loss_backward", "binary_cross_entropy", "binary_cross_entropy_backward"], _elementwise_loss),
    **dict.fromkeys(_SOFTMAX_GRADIENTS, _like("grad_output", "output")),
    **dict.fromkeys(_ATTENTION, _attention),
    "embedding_dense_backward": lambda a: {"grad_output": (*a.indices.shape, a.grad_output.shape[-1])},
    **dict.fromkeys(
        ["_embedding_bag", "_embedding_bag_forward_only", "_embedding_bag_per_sample_weights_backward"], _bags
    ),
    **dict.fromkeys(
        ["index_add", "index_copy", "index_reduce"],
        lambda a: {"source": _with_size(a.self.shape, a.dim, a.index.numel)},
    ),
    **dict.fromkeys(_UPSAMPLING, _upsampling),
    "grid_sampler_2d_backward": lambda a: {
        "grid": (a.input.shape[0], *a.grid.shape[1:3], 2),
        "grad_output": (*a.input.shape[:2], *a.grid.shape[1:3]),
    },
    "col2im": lambda a: _columns(a, "self", a.output_size),
    "im2col_backward": lambda a: _columns(a, "grad_output", a.input_size),
    "reflection_pad2d_backward": _padded,
    "select_backward": lambda a: {"grad_output": _with_size(a.input_sizes, a.dim)},
    "slice_backward": _sliced,
    "unfold_backward": _unfolded,
    "cat": _concatenated,
    **dict.fromkeys(["view", "_unsafe_view"], _viewed),
    "split_with_sizes": _split,
    "_grouped_mm": _grouped,
}

# Forms of a call that no change of one size or argument reaches, each by a clause that describes it.
VARIANTS: dict[str, Mapping[str, Fit]] = {
    **{name: {"transposed is flipped and the weight is square": _flipped} for name in _CONVOLUTIONS},
    **{name: {"the shift is past 32 bits": lambda _: {"other": 37}} for name in arithmetic.SHIFTS},
    **{name: {"the gradient is float32 and input_dtype is float16": _from_half} for name in _SOFTMAX_GRADIENTS},
    **{
        name: {
            "the scales are 0.5": _rescaled(0.5, by_size=False),
            "the scales are 1.5": _rescaled(1.5, by_size=False),
            "the output is smaller and no scales are given": _rescaled(0.5, by_size=True),
            "the output is no multiple of the input and no scales are given": _rescaled(1.5, by_size=True),
        }
        for name in _UPSAMPLING
    },
    **{
        name: {
            "there are fewer key heads than query heads": lambda a: {
                "query": _with_size(a.query.shape, 1, 6),
                "key": _with_size(a.key.shape, 1, 2),
            }
        }
        for name in _ATTENTION
    },
    **{
        name: {"two dimensions are normalised": lambda a: {"normalized_shape": list(a.input.shape[-2:])}}
        for name in _ROW_NORMS.split()
    },
}
