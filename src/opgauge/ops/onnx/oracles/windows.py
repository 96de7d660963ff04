"""Oracles of the operators that slide a window over an image, which are convolutions and pools."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from opgauge.ops.onnx.oracles.activations import fused_activation
from opgauge.ops.onnx.oracles.quantised import centred
from opgauge.ops.operator import Function

Ints = Sequence[int]


@dataclass(frozen=True)
class _Axis:
    """How a window moves along one spatial dimension: `count` times, over `size` elements and their padding."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the image. With `ceil_mode`, that may be past the padding too."""
        return (self.count - 1) * self.stride + (self.taps - 1) * self.dilation + 1 - self.before - self.size

    def tap(self, number: int) -> slice:
        """The elements of the padded image that this tap of the window meets."""
        return slice(number * self.dilation, number * self.dilation + self.count * self.stride, self.stride)


def _halves(padding: int, auto_pad: str) -> tuple[int, int]:
    half = padding // 2
    return (half, padding - half) if auto_pad == "SAME_UPPER" else (padding - half, half)


def _axes(
    x: Tensor, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str, ceil_mode: int = 0
) -> list[_Axis]:
    rank, axes = x.dim() - 2, []
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    options = (x.shape[2:], kernel, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:])
    for size, taps, stride, dilation, before, after in zip(*options, strict=True):
        span = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            before, after = _halves(max((-(-size // stride) - 1) * stride + span - size, 0), auto_pad)
        steps, rest = divmod(before + size + after - span, stride)
        if ceil_mode and auto_pad == "NOTSET":
            # A last window that would start in the padding is left out.
            steps += bool(rest)
            steps -= steps * stride >= before + size
        if steps < 0:
            raise ValueError("the window is larger than the padded image")
        axes.append(_Axis(size, taps, stride, dilation, before, after, steps + 1))
    return axes


def _padded(x: Tensor, pads: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    """Pads the last dimensions. A negative amount crops."""
    return functional.pad(x, [amount for pair in reversed(pads) for amount in pair], value=value)


def _taps(padded: Tensor, axes: list[_Axis]) -> Iterator[Tensor]:
    """Yields, for each tap of the window in row-major order, the element that it meets in every window."""
    for numbers in itertools.product(*(range(axis.taps) for axis in axes)):
        spatial = [axis.tap(number) for axis, number in zip(axes, numbers, strict=True)]
        yield padded[(slice(None),) * (padded.dim() - len(axes)) + tuple(spatial)]


def _window_sums(x: Tensor, axes: list[_Axis]) -> Tensor:
    return sum(_taps(_padded(x, [(axis.before, axis.overhang) for axis in axes]), axes), x.new_zeros(()))


def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    z: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    activation: str = "",
    activation_params: Sequence[float] = (),
) -> Tensor:
    """Conv, or FusedConv, which adds `z` and then applies an activation."""
    axes = _axes(x, w.shape[2:], strides, dilations, pads, auto_pad)
    if x.shape[1] == w.shape[1] == 0:
        # Every sum is empty, and PyTorch would leave the output's channels out.
        x, w = x.new_zeros(len(x), group, *x.shape[2:]), w.new_zeros(len(w), 1, *w.shape[2:])
    padded, none = _padded(x, [(axis.before, axis.after) for axis in axes]), [0] * len(axes)
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    y = torch.convolution(padded, w, bias, strides, none, dilations, False, none, group)
    return fused_activation(y if z is None else y + z.view(y.shape), activation, activation_params)


def _conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
) -> Tensor:
    x, w = centred(x, x_zero), centred(w, None if w_zero is None else w_zero.view(-1, *[1] * (w.dim() - 1)))
    return conv(x, w, auto_pad=auto_pad, group=group, strides=strides, dilations=dilations, pads=pads).round().int()


def _conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
) -> Tensor:
    rank = x.dim() - 2
    none, strides = [0] * rank, strides or [1] * rank
    whole = torch.convolution(x, w, None, strides, none, dilations or [1] * rank, True, none, group)
    whole = _padded(whole, [(0, extra) for extra in output_padding or none])
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = [size * stride for size, stride in zip(x.shape[2:], strides, strict=True)]
    if output_shape:
        sizes = zip(whole.shape[2:], output_shape[-rank:], strict=True)
        # An output that is larger than the whole one grows at its end.
        cuts = [_halves(size - to, auto_pad) if size > to else (0, size - to) for size, to in sizes]
    else:
        cuts = list(zip(pads[:rank] or none, pads[rank:] or none, strict=True))
    y = _padded(whole, [(-before, -after) for before, after in cuts])
    return y if bias is None else y + bias.view(y.shape[1], *[1] * rank)


def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> list[Tensor]:
    """An index counts from the start of the whole tensor. Of equal maxima, the first is chosen."""
    axes = _axes(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    places = torch.arange(x.numel(), device=x.device).view(x.shape)
    if storage_order:
        places = places.view(*x.shape[:2], *x.shape[:1:-1]).permute(0, 1, *range(x.dim() - 1, 1, -1))
    margins = [(axis.before, axis.overhang) for axis in axes]
    taps = zip(_taps(_padded(x, margins), axes), _taps(_padded(places, margins, -1), axes), strict=True)
    largest, chosen = next(taps)
    for values, indices in taps:
        wins = (indices >= 0) & ((chosen < 0) | (values > largest) | values.isnan())
        largest, chosen = values.where(wins, largest), indices.where(wins, chosen)
    if (chosen < 0).any():
        raise ValueError("a window holds nothing but padding")
    return [largest.contiguous(), chosen.contiguous()]


def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    """What `ceil_mode` adds past the padding is never counted."""
    axes = _axes(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    counted = _padded(x.new_ones(x.shape[2:]), [(axis.before, axis.after) for axis in axes], count_include_pad)
    counts = sum(_taps(_padded(counted, [(0, axis.overhang - axis.after) for axis in axes]), axes), x.new_zeros(()))
    if (counts == 0).any():
        raise ValueError("a window holds nothing but padding")
    return _window_sums(x, axes) / counts


def _lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str,
    p: float,
    strides: Ints = (),
    dilations: Ints = (),
    pads: Ints = (),
    ceil_mode: int = 0,
) -> Tensor:
    axes = _axes(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return _window_sums(x.abs().pow(p), axes).pow(1 / p)


def _global_max_pool(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:])).amax(2).view(*x.shape[:2], *[1] * (x.dim() - 2))


ORACLES: dict[str, Function] = {
    "Conv": conv,
    "ConvInteger": _conv_integer,
    "ConvTranspose": _conv_transpose,
    "MaxPool": _max_pool,
    "AveragePool": average_pool,
    "LpPool": _lp_pool,
    "GlobalMaxPool": _global_max_pool,
    "com.microsoft.FusedConv": conv,
}
