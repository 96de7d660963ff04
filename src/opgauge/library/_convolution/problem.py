"""This module describes a convolution as plain numbers, from which its kernels are planned."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._common.dtypes import require_float32_sums
from .._common.memory_format import suggests_channels_last
from .._common.sizes import Extents

# Offsets have 32 bits, with room to spare for the masked lanes of a last block.
MOST_ELEMENTS = 2**31 - 2**20


class Layout(NamedTuple):
    """A layout is the shape and strides of a batch of images, or of a convolution's filters."""

    shape: Extents
    strides: Extents

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride())

    @classmethod
    def dense(cls, shape: Sequence[int], channels_last: bool) -> "Layout":
        _, channels, height, width = shape
        inner = (1, width * channels, channels) if channels_last else (height * width, width, 1)
        return cls(tuple(shape), (channels * height * width, *inner))

    @property
    def steps(self) -> Extents:
        """The strides, with 0 for each dimension of one element, whose stride then cannot spoil an alignment."""
        return tuple(step if size > 1 else 0 for size, step in zip(self.shape, self.strides, strict=True))

    @property
    def span(self) -> int:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return max(last + 1, math.prod(self.shape))

    def run(self, dim: int, most: int) -> int:
        """Returns how many elements along `dim`, up to `most`, always lie side by side at a multiple of that number."""
        steps = self.steps
        return math.gcd(most, self.shape[dim], *steps[:dim], *steps[dim + 1 :]) if steps[dim] == 1 else 1

    def empty(self, like: Tensor) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=like.dtype, device=like.device)


class Window(NamedTuple):
    """A window is how the filter slides along the height or the width."""

    taps: int
    stride: int
    padding: int
    dilation: int

    def positions(self, size: int) -> int:
        return (size + 2 * self.padding - self.dilation * (self.taps - 1) - 1) // self.stride + 1


class Problem(NamedTuple):
    """A problem is a two-dimensional convolution. In the backward pass, `output` is the layout of its gradient.

    `channels_last` is the memory format of every result. `is_aligned` says that the images start on 16 bytes.
    """

    input: Layout
    weight: Layout
    output: Layout
    down: Window
    across: Window
    groups: int
    channels_last: bool
    is_aligned: bool
    allows_tf32: bool
    itemsize: int
    device: torch.device

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    def result(self, like: Layout) -> Layout:
        return Layout.dense(like.shape, self.channels_last)


def _pair(values: Sequence[int], name: str, least: int) -> tuple[int, int]:
    if len(values) not in (1, 2) or min(values) < least:
        raise RuntimeError(f"{name} must be one or two numbers of at least {least}, but is {list(values)}")
    return values[0], values[-1]


def problem_of(
    source: Tensor, weight: Tensor, grad: Tensor | None, stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], groups: int, is_aligned: bool, allows_tf32: bool,
) -> Problem:  # fmt: skip
    """Checks a call's arguments. It raises RuntimeError where ATen does, and declines what no kernel here handles."""
    if source.dim() != 4 or weight.dim() != 4 or not all(source.shape[1:]) or not weight.numel():
        raise NotImplementedError("a convolution that is not two-dimensional, or has empty images, is left to ATen")
    require_float32_sums(source)
    for other in (weight, grad):
        if other is not None and (other.dtype, other.device) != (source.dtype, source.device):
            raise NotImplementedError("the tensors differ in dtype or device")
    images, channels, height, width = source.shape
    if groups < 1 or weight.shape[0] % groups or weight.shape[1] * groups != channels:
        raise RuntimeError(f"a weight of {list(weight.shape)} does not fit {channels} channels in {groups} groups")
    pairs = _pair(stride, "stride", 1), _pair(padding, "padding", 0), _pair(dilation, "dilation", 1)
    down, across = map(Window, weight.shape[2:], *pairs)
    shape = (images, weight.shape[0], down.positions(height), across.positions(width))
    if min(shape[2:]) < 1:
        raise RuntimeError(f"a filter of {list(weight.shape[2:])} is larger than the padded image")
    if grad is not None and grad.shape != shape:
        raise RuntimeError(f"the output has the shape {list(shape)}, but its gradient has {list(grad.shape)}")
    layouts = [Layout.of(source), Layout.of(weight)]
    channels_last = any(suggests_channels_last(*each) for each in layouts)
    output = Layout.dense(shape, channels_last) if grad is None else Layout.of(grad)
    if max(each.span for each in (*layouts, output)) > MOST_ELEMENTS:
        raise NotImplementedError("a tensor that needs offsets of more than 32 bits is left to ATen")
    return Problem(
        layouts[0], layouts[1], output, down, across, groups, channels_last, is_aligned, allows_tf32,
        source.element_size(), source.device,
    )  # fmt: skip
