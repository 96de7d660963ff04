"""This kernel computes a 1x1 convolution whose filters fit in shared memory, which makes it bound by memory.

A block of `implicit_gemm` would take only a step or two for such a filter, and would then wait for its stores. Here the
blocks are persistent. Each loads its rows of the filters once, and streams tiles of pixels past them, with the next
tiles already on their way.

The input's gradient is the same product with the filters transposed. The weight's gradient needs the same tile of the
output's gradient, so the same loop sums it, in registers. `partial_sums` then adds up the blocks' sums.

Each pass reads its images once and writes its result once, in their own layouts. Blocks that own other rows read the
same tiles at the same time, from the L2. A larger filter is left to `implicit_gemm`.
"""

import math
from collections.abc import Mapping

import triton
import triton.language as tl
from torch import Tensor

from .._common.addressing import VECTOR_BYTES
from .._common.dependent_launch import launch_dependents
from .._common.hints import all_hinted, extent, hinted
from .._common.launch import Launch, multiprocessors, supports_pdl
from .._common.sizes import ceil_div
from . import implicit_gemm
from .matrices import Matrix, dot, inside, load_channels, pixels_hint, store_tile, tile_at
from .partial_sums import PartialSums
from .problem import Layout, Problem
from .tiles import streamed_tile


@triton.jit(do_not_specialize=["splits"])
def _stream(
    out: tl.tensor, source: tl.tensor, weight: tl.tensor, bias: tl.tensor, input: tl.tensor, partial: tl.tensor,
    splits: tl.tensor, rows_hint: tl.tuple, terms_hint: tl.tuple, pixels_hint: tl.tuple, results_hint: tl.tuple,
    out_matrix: tl.tuple, source_matrix: tl.tuple, input_matrix: tl.tuple, weight_strides: tl.tuple,
    SUMS_BIAS: tl.constexpr, ROWS: tl.constexpr, PIXELS: tl.constexpr, TERMS: tl.constexpr, STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `out`, whose channels are the rows. With an `input`, it also sums the weight's gradient into `partial`."""
    launch_dependents(PDL)
    rows, terms, pixels = extent(rows_hint), extent(terms_hint), extent(pixels_hint)
    top, split = tl.program_id(0) % tl.cdiv(rows, ROWS) * ROWS, tl.program_id(0) // tl.cdiv(rows, ROWS)
    row, term = top + tl.arange(0, ROWS), tl.arange(0, TERMS)
    is_row, is_term = row < rows, term < terms
    place = row[:, None] * extent(weight_strides[0]) + term[None, :] * extent(weight_strides[1])
    filters = tl.load(weight + place, mask=is_row[:, None] & is_term[None, :], other=0.0)
    if bias is not None:
        added = tl.load(bias + row, mask=is_row).to(tl.float32)[:, None]
    sums, bias_sums = tl.zeros((TERMS, ROWS), tl.float32), tl.zeros((TERMS, 16), tl.float32)
    for step in tl.range(split, tl.cdiv(pixels, PIXELS), splits, num_stages=STAGES):
        pixel = step * PIXELS + tl.arange(0, PIXELS)
        is_pixel = pixel < pixels
        tile = load_channels(source, source_matrix, 0, terms, pixel, is_pixel, TERMS)
        total = dot(filters, tile, tl.zeros((ROWS, PIXELS), tl.float32), "ieee")
        if input is not None:
            inputs = load_channels(input, input_matrix, top, rows - top, pixel, is_pixel, ROWS)
            sums = dot(tile, tl.trans(inputs), sums, "ieee")
        if SUMS_BIAS:
            bias_sums = dot(tile, tl.full((PIXELS, 16), 1, tl.float32).to(tile.dtype), bias_sums, "ieee")
        if bias is not None:
            total += added
        mask = inside(rows - top, is_pixel, ROWS, out_matrix[3])
        store_tile(tile_at(out, out_matrix, top, pixel, ROWS), total, mask, out_matrix[3])
    if input is not None:
        partial += split * extent(results_hint)
        tl.store(partial + term[:, None] * rows + row[None, :], sums, mask=is_term[:, None] & is_row[None, :])
    if SUMS_BIAS:
        tl.store(partial + terms * rows + term, tl.max(bias_sums, 1), mask=is_term & (tl.zeros_like(term) == top))


def handles(problem: Problem) -> bool:
    is_plain = all(each[:3] == (1, 1, 0) for each in (problem.down, problem.across))
    return is_plain and problem.groups == 1 and problem.itemsize == 2 and problem.is_aligned


def _planned(
    problem: Problem, is_backward: bool, for_weight: bool, for_bias: bool, tuning: Mapping[str, int]
) -> tuple[Launch, PartialSums | None] | None:
    """Plans the output, or the input's gradient with the other two if they are wanted. None if that does not suit."""
    layouts: tuple[Layout, ...] = (problem.output, problem.input)
    if is_backward:
        layouts = (problem.result(problem.input), problem.output, *[problem.input] * for_weight)
    matrices = [Matrix.of(each, each.shape[1], problem.itemsize) for each in layouts]
    rows, terms, pixels = layouts[0].shape[1], layouts[1].shape[1], math.prod(matrices[0].sizes)
    # A narrower load cannot be copied to shared memory in the background.
    if min(each.vector for each in matrices) * problem.itemsize < 4:
        return None
    if (tile := streamed_tile(problem, rows, pixels, terms, for_weight, tuning)) is None:
        return None
    row_tiles, steps, sums = ceil_div(rows, tile.rows), ceil_div(pixels, tile.pixels), None
    splits = ceil_div(steps, ceil_div(steps, max(tile.resident * multiprocessors(problem.device) // row_tiles, 1)))
    if for_weight:
        sums = PartialSums(splits, 1, (terms, 1, rows), (rows, 0, 1), True, terms * for_bias, problem.device)
    most, strides = VECTOR_BYTES // problem.itemsize, problem.weight.steps[:2]
    launch = Launch(
        _stream, row_tiles * splits, splits, hinted(rows, most), hinted(terms, most), pixels_hint(*matrices),
        hinted(sums.results if sums else 1, 4), *(matrices[at].hints() for at in (0, 1, -1)),
        all_hinted(strides[::-1] if is_backward else strides, problem.weight.run(1, most)), for_bias, tile.rows,
        tile.pixels, tile.terms, tile.stages, for_weight and supports_pdl(problem.device), warps=tile.warps,
        registers=tile.registers,
    )  # fmt: skip
    return launch, sums


class Forward:
    def __init__(self, problem: Problem, tuning: Mapping[str, int]) -> None:
        planned = _planned(problem, False, False, False, tuning)
        self._launch = planned[0] if planned else None
        self._tiled = None if self._launch else implicit_gemm.Forward(problem, tuning)

    def __call__(self, out: Tensor, source: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        if self._launch:
            self._launch(out, source, weight, bias, None, None)
        elif self._tiled:
            self._tiled(out, source, weight, bias)


class Backward:
    """The backward pass streams as many of the gradients as suit it, and leaves the rest to `implicit_gemm`."""

    def __init__(self, problem: Problem, wanted: tuple[bool, ...], tuning: Mapping[str, int]) -> None:
        for_input, for_weight, for_bias = wanted
        planned = _planned(problem, True, True, for_bias, tuning) if for_input and for_weight else None
        if for_input and not planned:
            planned = _planned(problem, True, False, False, tuning)
        self._launch = planned[0] if planned else None
        self._sums = planned[1] if planned else None
        rest = (for_input and not planned, for_weight, for_bias)
        self._tiled = implicit_gemm.Backward(problem, rest, tuning) if any(rest) and not self._sums else None

    def __call__(
        self, input_grad: Tensor | None, weight_grad: Tensor | None, bias_grad: Tensor | None, grad: Tensor,
        source: Tensor, weight: Tensor,
    ) -> None:  # fmt: skip
        if self._launch and self._sums:
            self._launch(input_grad, grad, weight, None, source, partial := self._sums.empty(grad))
            self._sums.add_up(partial, weight_grad, bias_grad)
        elif self._launch:
            self._launch(input_grad, grad, weight, None, None, None)
        if self._tiled:
            self._tiled(None if self._launch else input_grad, weight_grad, bias_grad, grad, source, weight)
