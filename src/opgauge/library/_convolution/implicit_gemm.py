"""These kernels compute a convolution and its gradients as matrix products on tensor cores, one for each group.

A term is one tap of one channel. The output is the filters, [channels, terms], times the windows, [terms, pixels]. The
windows are never stored: each tile of them is gathered from the image as it is multiplied. Pixels are counted through
the whole batch, so small images waste no part of a tile. The input's gradient is the same product with the filter
turned round. With a stride, its pixels fall into phases that meet different taps, and each phase takes only its own.
The weight's gradient is the output's gradient, [channels, pixels], times the transposed windows. Its pixels are split
among blocks, and `partial_sums` adds their results. The bias's gradient is a product with a column of ones, from the
same tiles.

The windows are read in one of three ways:

- Those of a 1x1 filter are the image itself. It is read in its own layout, in vectors as wide as its alignment allows.
  If it allows none and the product is large, each channel of the whole batch is first copied end to end.
- With up to 4 channels in a group, they are gathered element by element. A step takes whole rows of the filter, so that
  each term's place is a constant.
- Larger groups are read in vectors of channels. A channels-first image and its filters are first copied to
  channels-last.

Results are written straight in their own layout. Each product reads its image and writes its result once, and repeats
for further taps and tiles come from the caches. A copy reads and writes the image once more.
"""

import math
from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .._common.addressing import VECTOR_BYTES, is_below
from .._common.dependent_launch import launch_dependents, wait_for_primary
from .._common.hints import all_hinted, extent, hinted
from .._common.launch import Launch, supports_pdl
from .._common.sizes import ceil_div
from .matrices import Matrix, dot, fixed, inside, load_channels, load_tile, pixels_hint, store_tile, tile_at
from .packing import Packing, packed_layout
from .partial_sums import PartialSums
from .problem import Layout, Problem, Window
from .tiles import FEW_CHANNELS, Product, image_tile, weight_tile

# With this many channels on both sides, a dense convolution hides cuDNN's own copies to channels-last and back.
MANY_CHANNELS = 256
# What a tile of terms holds: channels of the only tap, channels of one tap, whole rows of the filter, or any terms.
POINTWISE, ONE_TAP, WHOLE_ROWS, ANY_TERMS = map(tl.constexpr, range(4))


@triton.jit
def _terms(
    first: tl.tensor, channels: tl.tensor, taps_across: tl.tensor, TERMS: tl.constexpr, KIND: tl.constexpr
) -> tl.tuple:
    """Returns each term's channel, and its tap's row and column. Channels count fastest.

    The row comes as a part that the tile shares and a part for each term, so that the latter can be a constant.
    """
    term, shared = tl.arange(0, TERMS), 0
    if KIND == POINTWISE:
        channel, tap = first + term, tl.zeros_like(term)
    elif KIND == ONE_TAP:
        channel, tap = tl.multiple_of(first % channels, TERMS) + term, tl.zeros_like(term) + first // channels
    elif KIND == WHOLE_ROWS:
        channel, tap, shared = term % channels, term // channels, first // (channels * taps_across)
    else:
        channel, tap = (first + term) % channels, (first + term) // channels
    return channel, shared, tap // taps_across, tap % taps_across


@triton.jit
def _place(pixel: tl.tensor, matrix: tl.tuple) -> tl.tuple:
    """Returns each pixel's image, row and column, in a matrix whose loops are those three."""
    line, column = pixel // extent(matrix[1][2]), pixel % extent(matrix[1][2])
    return line // extent(matrix[1][1]), line % extent(matrix[1][1]), column


@triton.jit
def _windows(
    source: tl.tensor, matrix: tl.tuple, bounds: tl.tuple, channel: tl.tensor, down: tl.tensor, across: tl.tensor,
    is_term: tl.tensor, pixel: tl.tensor, is_pixel: tl.tensor, top: tl.tensor, left: tl.tensor,
    DOWN_STRIDE: tl.constexpr, ACROSS_STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gathers a tile of terms by pixels. The first window is at `top` and `left`, and its terms `down` and `across`."""
    image, row, column = _place(pixel, matrix)
    row, column, strides = top + row * DOWN_STRIDE, left + column * ACROSS_STRIDE, matrix[2]
    by_pixel = source + (image * extent(strides[0]) + row * extent(strides[1]) + column * extent(strides[2]))
    by_term = channel * extent(matrix[0]) + down * extent(strides[1]) + across * extent(strides[2])
    mask = is_term[:, None] & is_pixel[None, :]
    if bounds is not None:
        mask &= is_below(down[:, None] + row[None, :], extent(bounds[0]))
        mask &= is_below(across[:, None] + column[None, :], extent(bounds[1]))
    return load_tile(by_pixel[None, :] + by_term[:, None], mask, matrix[3])


@triton.jit
def _taps_of_phase(phase: tl.tensor, WINDOW: tl.constexpr, BACKWARD: tl.constexpr) -> tl.tuple:
    """Returns how many taps a phase meets along one axis, the first of them, and the distance to its source."""
    if BACKWARD:
        first = (phase + WINDOW[2]) % WINDOW[1]
        return (WINDOW[0] + WINDOW[1] - 1 - first) // WINDOW[1], first, (phase + WINDOW[2]) // WINDOW[1]
    else:
        zero = tl.zeros_like(phase)
        return zero + WINDOW[0], zero, zero - WINDOW[2]


@triton.jit
def _image_product(
    out: tl.tensor, source: tl.tensor, weight: tl.tensor, bias: tl.tensor, groups_hint: tl.tuple, rows_hint: tl.tuple,
    channels_hint: tl.tuple, pixels_hint: tl.tuple, out_matrix: tl.tuple, source_matrix: tl.tuple, bounds: tl.tuple,
    phases: tl.tuple, weight_strides: tl.tuple, DOWN: tl.constexpr, ACROSS: tl.constexpr, BACKWARD: tl.constexpr,
    KIND: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr, PIXELS: tl.constexpr, TERMS: tl.constexpr,
    STAGES: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Computes a tile of the output, or of the input's gradient. Its rows are the result's channels in one group.

    `DOWN` and `ACROSS` are windows. `weight_strides` are by group, row, channel, and the tap's row and column. If there
    are several phases, `phases` has the result's height and width and their strides. A step takes `SPAN` terms.
    """
    launch_dependents(PDL)
    DOWN_PHASES: tl.constexpr = DOWN[1] if BACKWARD else 1
    ACROSS_PHASES: tl.constexpr = ACROSS[1] if BACKWARD else 1
    SIGN: tl.constexpr = -1 if BACKWARD else 1
    groups, rows, channels = extent(groups_hint), extent(rows_hint), extent(channels_hint)
    # Blocks that read the same pixels run together, so that all but one find them in the L2.
    row_tile, block = tl.program_id(0) % tl.cdiv(rows, ROWS), tl.program_id(0) // tl.cdiv(rows, ROWS)
    across_phase, block = block % ACROSS_PHASES, block // ACROSS_PHASES
    down_phase, block = block % DOWN_PHASES, block // DOWN_PHASES
    group, pixel = block % groups, block // groups * PIXELS + tl.arange(0, PIXELS)
    row = row_tile * ROWS + tl.arange(0, ROWS)
    is_row, is_pixel = row < rows, pixel < extent(pixels_hint)

    taps_down, first_down, top = _taps_of_phase(down_phase, DOWN, BACKWARD)
    taps_across, first_across, left = _taps_of_phase(across_phase, ACROSS, BACKWARD)
    terms = taps_down * taps_across * channels
    source += group * channels * extent(source_matrix[0])
    weight += group * extent(weight_strides[0]) + row[:, None] * extent(weight_strides[1])
    total = tl.zeros((ROWS, PIXELS), tl.float32)
    for first in tl.range(0, terms, SPAN, num_stages=STAGES):
        channel, shared, down, across = _terms(first, channels, taps_across, TERMS, KIND)
        is_term = (tl.arange(0, TERMS) < terms - first) & (tl.arange(0, TERMS) < SPAN)
        tap = (first_down + (shared + down) * DOWN_PHASES) * extent(weight_strides[3])
        tap += (first_across + across * ACROSS_PHASES) * extent(weight_strides[4])
        place = channel * extent(weight_strides[2]) + tap
        filters = tl.load(weight + place[None, :], mask=is_row[:, None] & is_term[None, :], other=0.0)
        if KIND == POINTWISE:
            windows = load_channels(source, source_matrix, first, terms - first, pixel, is_pixel, TERMS)
        else:
            windows = _windows(
                source, source_matrix, bounds, channel, down * (SIGN * DOWN[3]), across * (SIGN * ACROSS[3]), is_term,
                pixel, is_pixel, top + shared * (SIGN * DOWN[3]), left, DOWN[1] // DOWN_PHASES,
                ACROSS[1] // ACROSS_PHASES,
            )  # fmt: skip
        total = dot(filters, windows, total, PRECISION)

    if bias is not None:
        total += tl.load(bias + group * rows + row, mask=is_row).to(tl.float32)[:, None]
    if phases is not None:
        _, pixel_row, pixel_column = _place(pixel, out_matrix)
        is_pixel &= pixel_row * DOWN_PHASES + down_phase < extent(phases[0])
        is_pixel &= pixel_column * ACROSS_PHASES + across_phase < extent(phases[1])
        out += down_phase * extent(phases[2]) + across_phase * extent(phases[3])
    mask = inside(rows - row_tile * ROWS, is_pixel, ROWS, out_matrix[3])
    store_tile(tile_at(out, out_matrix, group * rows + row_tile * ROWS, pixel, ROWS), total, mask, out_matrix[3])


@triton.jit(do_not_specialize=["term_tiles", "steps"])
def _weight_product(
    partial: tl.tensor, grad: tl.tensor, source: tl.tensor, groups_hint: tl.tuple, rows_hint: tl.tuple,
    channels_hint: tl.tuple, pixels_hint: tl.tuple, term_tiles: tl.tensor, steps: tl.tensor,
    results_hint: tl.tuple, grad_matrix: tl.tuple, source_matrix: tl.tuple, bounds: tl.tuple, DOWN: tl.constexpr,
    ACROSS: tl.constexpr, SUMS_BIAS: tl.constexpr, KIND: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr,
    PIXELS: tl.constexpr, TERMS: tl.constexpr, STAGES: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Sums one split of the pixels, for a tile of the weight's gradient if `source` is given, and for the bias's.

    With `PDL`, it fills the multiprocessors that the last wave of the input's gradient leaves idle.
    """
    groups, rows, channels = extent(groups_hint), extent(rows_hint), extent(channels_hint)
    term_tile, block = tl.program_id(0) % term_tiles, tl.program_id(0) // term_tiles
    row_tile, block = block % tl.cdiv(rows, ROWS), block // tl.cdiv(rows, ROWS)
    group, split = block % groups, block // groups
    top = row_tile * ROWS
    row = top + tl.arange(0, ROWS)
    is_row, row, terms = row < rows, group * rows + row, channels * (DOWN[0] * ACROSS[0])
    first = term_tile * SPAN
    channel, shared, down, across = _terms(first, channels, ACROSS[0], TERMS, KIND)
    term = first + tl.arange(0, TERMS)
    is_term = (tl.arange(0, TERMS) < terms - first) & (tl.arange(0, TERMS) < SPAN)

    total, bias_total = tl.zeros((ROWS, TERMS), tl.float32), tl.zeros((ROWS, 16), tl.float32)
    last = tl.minimum((split + 1) * steps, tl.cdiv(extent(pixels_hint), PIXELS))
    for step in tl.range(split * steps, last, num_stages=STAGES):
        pixel = step * PIXELS + tl.arange(0, PIXELS)
        is_pixel = pixel < extent(pixels_hint)
        grads = load_channels(grad, grad_matrix, group * rows + top, rows - top, pixel, is_pixel, ROWS)
        if source is not None:
            own = source + group * channels * extent(source_matrix[0])
            if KIND == POINTWISE:
                windows = load_channels(own, source_matrix, first, terms - first, pixel, is_pixel, TERMS)
            else:
                windows = _windows(
                    own, source_matrix, bounds, channel, down * DOWN[3], across * ACROSS[3], is_term, pixel, is_pixel,
                    shared * DOWN[3] - DOWN[2], -ACROSS[2], DOWN[1], ACROSS[1],
                )  # fmt: skip
            total = dot(grads, tl.trans(windows), total, PRECISION)
        if SUMS_BIAS:
            if grads.dtype == tl.float32:
                # ATen never sums a bias in TF32.
                bias_total += tl.sum(grads, 1)[:, None]
            else:
                bias_total = dot(grads, tl.full((PIXELS, 16), 1, tl.float32).to(grads.dtype), bias_total, PRECISION)

    partial += split * extent(results_hint)
    if source is not None:
        tl.store(partial + row[:, None] * terms + term[None, :], total, mask=is_row[:, None] & is_term[None, :])
        partial += groups * rows * terms
    if SUMS_BIAS:
        tl.store(partial + row, tl.max(bias_total, 1), mask=is_row & (tl.zeros_like(row) == term_tile))
    # It needs nothing from that launch, but the next one in the stream must find both ended.
    wait_for_primary(PDL)


def handles(problem: Problem) -> bool:
    sides = problem.weight.shape[:2]
    is_narrow = min(sides) < MANY_CHANNELS and not any(each % 4 for each in sides)
    saves_copies = is_narrow and problem.itemsize == 2 and not problem.channels_last
    is_family = problem.taps == 1 or problem.groups > 1 or problem.input.shape[1] <= FEW_CHANNELS or saves_copies
    return is_family and all(1 in (each.stride, each.dilation) for each in (problem.down, problem.across))


def _precision(problem: Problem) -> str:
    return "tf32" if problem.allows_tf32 else "ieee"


class _Windows:
    """This describes to a kernel the windows of an image whose groups have `channels`, at `sizes` positions."""

    def __init__(self, problem: Problem, image: Layout, sizes: tuple[int, ...], is_backward: bool) -> None:
        self.channels, self.windows = image.shape[1] // problem.groups, (problem.down, problem.across)
        strides = [each.stride for each in self.windows]
        is_padded = any(each.padding for each in self.windows)
        self.is_pointwise = problem.taps == 1 and not is_padded
        self.matrix = Matrix.of(image, self.channels, problem.itemsize, sizes=sizes, merges=self.is_pointwise)
        self.bounds = all_hinted(image.shape[2:]) if (is_padded or is_backward) and not self.is_pointwise else None
        are_few = self.channels <= FEW_CHANNELS and problem.taps > 1
        self.channels_hint = (
            fixed(self.channels) if are_few else hinted(self.channels, VECTOR_BYTES // problem.itemsize)
        )
        # The phases of a strided backward pass meet rows of different lengths.
        self.row_terms = self.channels * problem.across.taps * (are_few and not (is_backward and max(strides) > 1))

    def hints(self, divides_in_loop: bool) -> tuple[Any, ...]:
        return self.matrix.hints(1) if self.is_pointwise else self.matrix.hints(3, 2 * divides_in_loop)

    def tiled(self, terms: int) -> tuple[int, int]:
        """Returns what a tile with room for this many terms holds, and how many terms that is."""
        if self.is_pointwise:
            return POINTWISE.value, terms
        if 0 < self.row_terms <= terms:
            return WHOLE_ROWS.value, min(terms // self.row_terms, self.windows[0].taps) * self.row_terms
        return (ANY_TERMS if self.channels % terms else ONE_TAP).value, terms


def _weight_strides(problem: Problem, weight: Layout, is_backward: bool) -> tuple[Any, ...]:
    filters, channel, *taps = weight.steps
    group = filters * weight.shape[0] // problem.groups
    matrix = (channel, filters) if is_backward else (filters, channel)
    return all_hinted((group, *matrix, *taps), weight.run(1, VECTOR_BYTES // problem.itemsize))


def _image_launch(
    problem: Problem, out: Layout, source: Layout, weight: Layout, is_backward: bool, tuning: Mapping[str, int]
) -> Launch:
    skips = (problem.down.stride, problem.across.stride) if is_backward else (1, 1)
    sizes, phases = tuple(map(ceil_div, out.shape[2:], skips)), math.prod(skips)
    rows, windows = out.shape[1] // problem.groups, _Windows(problem, source, sizes, is_backward)
    matrix = Matrix.of(out, rows, problem.itemsize, sizes=sizes, skips=skips, merges=phases == 1)
    pixels = math.prod(matrix.sizes)
    terms = windows.channels * math.prod(map(ceil_div, weight.shape[2:], skips))
    gathers = windows.matrix.vector * problem.itemsize < 4 or not problem.is_aligned
    tile = image_tile(
        Product(problem, rows, pixels, terms, problem.groups * phases, windows.row_terms, gathers), tuning
    )
    return Launch(
        _image_product, ceil_div(rows, tile.rows) * phases * problem.groups * ceil_div(pixels, tile.pixels),
        hinted(problem.groups), hinted(rows, VECTOR_BYTES // problem.itemsize), windows.channels_hint,
        pixels_hint(matrix, windows.matrix), matrix.hints(1), windows.hints(False), windows.bounds,
        (*all_hinted(out.shape[2:]), *all_hinted(out.steps[2:], matrix.vector)) if phases > 1 else None,
        _weight_strides(problem, weight, is_backward), *map(tuple, windows.windows), is_backward,
        *windows.tiled(tile.terms), tile.rows, tile.pixels, tile.terms, tile.stages, _precision(problem),
        is_backward and supports_pdl(problem.device), warps=tile.warps, registers=tile.registers,
    )  # fmt: skip


def _weight_launch(
    problem: Problem, grad: Layout, source: Layout, wanted: tuple[bool, ...], tuning: Mapping[str, int]
) -> tuple[Launch, PartialSums | None]:
    """There are no partial sums if the launch can write the weight's gradient itself."""
    for_input, for_weight, for_bias = wanted
    pdl = for_input and supports_pdl(problem.device)
    filters, rows = grad.shape[1], grad.shape[1] // problem.groups
    matrix, windows = Matrix.of(grad, rows, problem.itemsize), _Windows(problem, source, grad.shape[2:], False)
    pixels, terms = math.prod(matrix.sizes), windows.channels * problem.taps if for_weight else 1
    gathers = min(matrix.vector, windows.matrix.vector) * problem.itemsize < 4 or not problem.is_aligned
    tile, splits = weight_tile(
        Product(problem, rows, pixels, terms, problem.groups, windows.row_terms, gathers), tuning
    )
    steps = ceil_div(ceil_div(pixels, tile.pixels), splits)
    kind, span = windows.tiled(tile.terms)
    splits, term_tiles = ceil_div(pixels, steps * tile.pixels), ceil_div(terms, span)
    strides = problem.result(problem.weight).strides
    loops = (filters, problem.taps, windows.channels), (strides[0], strides[3], strides[1])
    sums = PartialSums(splits, 1, *loops, for_weight, filters * for_bias, problem.device)
    launch = Launch(
        _weight_product, term_tiles * ceil_div(rows, tile.rows) * problem.groups * splits, hinted(problem.groups),
        hinted(rows, VECTOR_BYTES // problem.itemsize), windows.channels_hint, pixels_hint(matrix, windows.matrix),
        term_tiles, steps, hinted(sums.results, 4), matrix.hints(1), windows.hints(True), windows.bounds,
        *map(tuple, windows.windows), for_bias, kind, span, tile.rows, tile.pixels,
        tile.terms, tile.stages, _precision(problem), pdl, warps=tile.warps, registers=tile.registers, pdl=pdl,
    )  # fmt: skip
    return launch, None if splits == problem.taps == 1 and not for_bias else sums


def _without_skips(problem: Problem) -> Problem:
    """A 1x1 filter with a stride and no padding is one with neither, on a view of the input."""
    if problem.taps > 1 or problem.down.padding or problem.across.padding:
        return problem
    (images, channels, _, _), (*outer, row, column) = problem.input
    strides = (*outer, row * problem.down.stride, column * problem.across.stride)
    view, window = Layout((images, channels, *problem.output.shape[2:]), strides), Window(1, 1, 0, 1)
    return problem._replace(input=view, down=window, across=window)


def _packing(problem: Problem, layout: Layout, channels: int, is_backward: bool, tuning: Mapping[str, int]) -> Packing:
    return Packing(layout, packed_layout(problem, layout, channels, is_backward, tuning), problem.itemsize)


class Forward:
    def __init__(self, problem: Problem, tuning: Mapping[str, int]) -> None:
        problem, channels = _without_skips(problem), problem.weight.shape[1]
        self._input = _packing(problem, problem.input, channels, False, tuning)
        self._weight = _packing(problem, problem.weight, channels, False, {**tuning, "joins": 0})
        self._launch = _image_launch(problem, problem.output, self._input.layout, self._weight.layout, False, tuning)

    def __call__(self, out: Tensor, source: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self._launch(out, self._input(source), self._weight(weight), bias)


class Backward:
    def __init__(self, problem: Problem, wanted: tuple[bool, ...], tuning: Mapping[str, int]) -> None:
        for_input, for_weight, for_bias = wanted
        viewed, (filters, channels) = _without_skips(problem), problem.weight.shape[:2]
        # The weight's gradient can read the output's gradient in any layout, and shares the copy if there is one.
        for_grad = tuning if for_input else {**tuning, "packs": 0}
        self._grad = _packing(problem, problem.output, filters // problem.groups, True, for_grad)
        self._weight = _packing(problem, problem.weight, channels, True, {**tuning, "joins": 0})
        self._input = _packing(viewed, viewed.input, channels, True, tuning)
        if for_input:
            out = problem.result(problem.input)
            self._for_input = _image_launch(problem, out, self._grad.layout, self._weight.layout, True, tuning)
        if for_weight or for_bias:
            self._for_weight, self._sums = _weight_launch(viewed, self._grad.layout, self._input.layout, wanted, tuning)

    def __call__(
        self, input_grad: Tensor | None, weight_grad: Tensor | None, bias_grad: Tensor | None, grad: Tensor,
        source: Tensor, weight: Tensor,
    ) -> None:  # fmt: skip
        grad, image = self._grad(grad), None if weight_grad is None else self._input(source)
        if input_grad is not None:
            # A copy of the filters is kept to the end, or the overlapping launch could be given its memory.
            self._for_input(input_grad, grad, weight := self._weight(weight), None)
        if weight_grad is None and bias_grad is None:
            return
        if self._sums is None:
            self._for_weight(weight_grad, grad, image)
        else:
            self._for_weight(partial := self._sums.empty(grad), grad, image)
            self._sums.add_up(partial, weight_grad, bias_grad)
