"""This kernel computes average pooling's backward pass as a gather, in one pass and with no atomics.

Each thread owns a patch of the result, up to 4 elements wide and usually 4 to 12 high, and loads each window that
touches it once. A patch's height is a whole number of strides, so which windows cover which of its rows is known at
compile time.

It reads the output's gradient from memory once, and writes the input's gradient once.
"""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from .._common.addressing import VECTOR_BYTES, index_type
from .._common.division import as_divisor, divide
from .._common.dtypes import require_float32_sums
from .._common.hints import all_hinted, extent
from .._common.launch import Launch, per_layout
from .._common.memory_format import empty_image
from .._common.replay import replayed
from .._common.sizes import Extents, ceil_div
from .._pooling.columns import share
from .._pooling.windows import axes_of, pair

THREADS = 128
# Patches are taller where they are narrow or share windows with their neighbours.
PATCH_HEIGHT, SHARING_HEIGHT, NARROW_HEIGHT = 4, 8, 12
WIDEST_PATCH = 4
# The loads of a patch are written out one by one.
MOST_WINDOWS = 256


@triton.jit(do_not_specialize=["patches"])
def _avg_pool_backward(
    out: tl.tensor, grad: tl.tensor, patches: tl.tensor, scale: tl.tensor, counts: tl.tuple, sizes: tl.tuple,
    windows: tl.tuple, out_strides: tl.tuple, grad_strides: tl.tuple, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, VARIES: tl.constexpr, COUNTS_PADDING: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, THREADS: tl.constexpr, INDEX: tl.constexpr,
) -> None:  # fmt: skip
    """`DOWN` and `ACROSS` hold a window's size, stride and padding, and a patch's first and last window."""
    height, width = extent(sizes[0]), extent(sizes[1])
    patch = (tl.program_id(0).to(INDEX) * THREADS + tl.arange(0, THREADS))[:, None]
    is_patch = patch < patches
    if CHANNELS_LAST:
        patch, channel = divide(patch, counts[0])
    patch, across = divide(patch, counts[2])
    image, down = divide(patch, counts[1])
    left = across * WIDTH
    if not CHANNELS_LAST:
        image, channel = divide(image, counts[0])
    grad += image * extent(grad_strides[0]) + channel * extent(grad_strides[1])
    element = tl.arange(0, WIDTH)[None, :]
    phase = ACROSS[2] % ACROSS[1] if WIDTH % ACROSS[1] == 0 else (left + ACROSS[2]) % ACROSS[1]

    TOP: tl.constexpr = DOWN[3]
    BOTTOM: tl.constexpr = DOWN[4]
    FIRST: tl.constexpr = ACROSS[3]
    LAST: tl.constexpr = ACROSS[4]
    rows = ()
    for i in tl.static_range(TOP, BOTTOM + 1):
        row = down * (HEIGHT // DOWN[1]) + (DOWN[2] // DOWN[1] + i)
        is_row = is_patch & (row >= 0) & (row < extent(windows[0]))
        sums = tl.zeros((THREADS, WIDTH), tl.float32)
        for j in tl.static_range(FIRST, LAST + 1):
            column = (left + ACROSS[2]) // ACROSS[1] + j
            pointers = grad + row * extent(grad_strides[2]) + column * extent(grad_strides[3])
            value = tl.load(pointers, mask=is_row & (column >= 0) & (column < extent(windows[1])), other=0.0)
            value = value.to(tl.float32)
            if VARIES:
                value *= share(column, width, ACROSS, COUNTS_PADDING)
            within = phase + element - j * ACROSS[1]
            sums = tl.where((within >= 0) & (within < ACROSS[0]), sums + value, sums)
        rows = rows + (sums * (share(row, height, DOWN, COUNTS_PADDING) if VARIES else scale),)  # type: ignore[assignment]  # noqa: RUF005

    out += image * extent(out_strides[0]) + channel * extent(out_strides[1]) + (left + element) * extent(out_strides[3])
    for h in tl.static_range(HEIGHT):
        total = tl.zeros((THREADS, WIDTH), tl.float32)
        for i in tl.static_range(TOP, BOTTOM + 1):
            if DOWN[2] % DOWN[1] + h >= i * DOWN[1] and DOWN[2] % DOWN[1] + h - i * DOWN[1] < DOWN[0]:
                total += rows[i - TOP]
        tl.store(
            out + (down * HEIGHT + h) * extent(out_strides[2]), total, mask=is_patch & (down * HEIGHT + h < height)
        )


@per_layout
def _plan(
    out: Tensor, grad: Tensor, window: Extents, stride: Extents, padding: Extents, ceil_mode: bool,
    counts_padding: bool, divisor: int | None,
) -> Launch | None:  # fmt: skip
    require_float32_sums(grad)
    if divisor == 0:
        raise RuntimeError("the divisor must not be zero")
    vertical, horizontal = axes_of(out, window, stride, padding, [1], ceil_mode, grad)
    if not out.numel():
        return None
    if out.dim() == 3:
        out, grad = out[None], grad[None]
    images, channels, height, width = out.shape
    channels_last = out.stride(3) != 1 and width > 1
    patch_width = 1 if channels_last else math.gcd(width, VECTOR_BYTES // out.element_size(), WIDEST_PATCH)
    least_height = NARROW_HEIGHT if patch_width == 1 else SHARING_HEIGHT if vertical.stride == 1 else PATCH_HEIGHT
    patch_height = vertical.stride * ceil_div(min(least_height, height), vertical.stride)
    down = (*vertical.constants[:3], *vertical.touching(patch_height))
    across = (*horizontal.constants[:3], *horizontal.touching(patch_width))
    if max((down[4] - down[3] + 1) * (across[4] - across[3] + 1), patch_height) > MOST_WINDOWS:
        raise NotImplementedError("too many windows cover an element")
    patches = images * channels * ceil_div(height, patch_height) * (width // patch_width)
    varies = divisor is None and not (vertical.is_even(counts_padding) and horizontal.is_even(counts_padding))
    if not channels_last and grad.stride(0) == channels * grad.stride(1):
        # Every plane then counts as an image, which spares each thread a division.
        out, grad, channels = out.flatten(0, 1)[:, None], grad.flatten(0, 1)[:, None], 1
    counts = tuple(map(as_divisor, (channels, ceil_div(height, patch_height), width // patch_width)))
    return Launch(
        _avg_pool_backward, ceil_div(patches, THREADS), patches, 1 / (divisor or vertical.taps * horizontal.taps),
        counts, all_hinted((height, width)), all_hinted(grad.shape[2:]),
        all_hinted(out.stride(), patch_width), all_hinted(grad.stride()), down, across, patch_height, patch_width,
        varies, counts_padding, channels_last, THREADS, index_type(out, grad), warps=THREADS // 32,
    )  # fmt: skip


@replayed
def avg_pool2d_backward_kernel_impl(
    grad_output: Tensor,
    self: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    out, windows = empty_image(self), (pair(kernel_size), pair(stride), pair(padding))
    if launch := _plan(out, grad_output, *windows, ceil_mode, count_include_pad, divisor_override):
        launch(out, grad_output)
    return out
