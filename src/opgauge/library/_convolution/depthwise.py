# mypy: disable-error-code="assignment, var-annotated"
"""This kernel computes a depthwise convolution or its gradients, with the filter and a sliding window in registers.

A thread owns a strip of a few columns of one or two channels, and slides down it. In each step it loads the next rows
of the source once, multiplies each value by every tap that it meets, and adds the products to the sums of the target's
rows that are still open. It then stores the rows that are complete. So a 7x7 filter over 7 columns takes 13 loads for
343 multiply-adds, with no shared memory and no barrier. The loads run one step ahead of the arithmetic.

The batch is treated as one tall image, with blank rows between the images, and is cut into as many equal bands as fill
the GPU once. A thread thus loads its filter once, however small the images are. Neighbouring threads take neighbouring
channels of a channels-last image, and otherwise neighbouring strips.

The backward pass is the same loop, with the output's gradient as the source and the input's as the target. The weight's
gradient needs the same values of the source, times a window of the input that lies where the target does. So one launch
computes both if they fit in the registers. Each thread then stores its sums, and `partial_sums` adds them up.

The forward pass reads the input once and writes the output once. The backward pass reads the input once, reads the
output's gradient once for each launch, and writes the input's gradient once.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.addressing import is_below
from .._common.launch import Launch
from .partial_sums import PartialSums
from .problem import Layout, Problem
from .sliding import products
from .strips import REGISTERS, THREADS, Task, fuses_gradients, strip_of
from .words import load_row, store_row, unpack

LONGEST_FILTER, LONGEST_STRIDE = 9, 2
HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret and torch.version.hip is None)


@triton.jit
def _load_source(
    start: tl.tensor, image: tl.tensor, top: tl.tensor, images: tl.tensor, height: tl.tensor, image_stride: tl.tensor,
    row_stride: tl.tensor, before: tl.tensor, room: tl.tensor, ROWS: tl.constexpr, PIECE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    rows = tl.where(is_below(image, images), height, 0)
    words = ()
    for i in tl.static_range(ROWS):
        words += load_row(start + (image * image_stride + (top + i) * row_stride), top + i < rows, before, room, PIECE)
    return words


@triton.jit
def _load_window(
    start: tl.tensor, image: tl.tensor, top: tl.tensor, step: tl.tensor, first: tl.tensor, last: tl.tensor,
    height: tl.tensor, period: tl.tensor, image_stride: tl.tensor, row_stride: tl.tensor, room: tl.tensor,
    ROWS: tl.constexpr, OPEN_ROWS: tl.constexpr, PIECE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Loads the rows that enter the window in this step, which may be the next image's. Another band's are zero."""
    words = ()
    for i in tl.static_range(OPEN_ROWS, OPEN_ROWS + ROWS):
        wraps = top + i >= period * ROWS
        row = tl.where(wraps, top + i - period * ROWS, top + i)
        # A row belongs to the band that stores the target's row in the same place.
        is_own = is_below(step + i // ROWS - first, last - first)
        is_row = is_below(row, tl.where(is_own, height, 0))
        offset = tl.where(wraps, image + 1, image) * image_stride + row * row_stride
        words += load_row(start + offset, is_row, room, room, PIECE)
    return words


@triton.jit
def _add_products(sums: tl.tuple, left: tl.tuple, right: tl.tuple, PRODUCTS: tl.constexpr) -> tl.tuple:
    totals = ()
    for i in tl.static_range(len(sums)):
        total = sums[i]
        for j in tl.static_range(tl.constexpr(PRODUCTS[i]), tl.constexpr(PRODUCTS[i + 1]), 2):
            terms = left[PRODUCTS[j]], right[PRODUCTS[j + 1]], total
            if HAS_PTX:
                # LLVM would pair plain multiply-adds into vectors, which costs a tenth more instructions in moves.
                total = tl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", terms, tl.float32, True, 1)
            else:
                total = terms[0] * terms[1] + terms[2]
        totals += (total,)
    return totals


@triton.jit(
    do_not_specialize=[
        *("images", "channels", "strips", "period", "band_steps", "source_height", "source_width", "height", "width"),
        *(f"{tensor}_{stride}" for tensor in ("source", "out", "input") for stride in ("image", "channel", "row")),
        *("weight_channel", "weight_row", "weight_column"),
    ],
    do_not_specialize_on_alignment=["source", "out", "weight", "bias", "input", "partial"],
)
def _depthwise(
    source: tl.tensor, out: tl.tensor, weight: tl.tensor, bias: tl.tensor, input: tl.tensor, partial: tl.tensor,
    images: tl.tensor, channels: tl.tensor, strips: tl.tensor, period: tl.tensor, band_steps: tl.tensor,
    source_height: tl.tensor, source_width: tl.tensor, height: tl.tensor, width: tl.tensor,
    source_image: tl.tensor, source_channel: tl.tensor, source_row: tl.tensor,
    out_image: tl.tensor, out_channel: tl.tensor, out_row: tl.tensor,
    input_image: tl.tensor, input_channel: tl.tensor, input_row: tl.tensor,
    weight_channel: tl.tensor, weight_row: tl.tensor, weight_column: tl.tensor,
    SOURCE: tl.constexpr, OUT: tl.constexpr, INPUT: tl.constexpr, BY_TARGET: tl.constexpr, BY_TAP: tl.constexpr,
    TAPS_ACROSS: tl.constexpr, CHANNELS: tl.constexpr, SOURCE_ROWS: tl.constexpr, SOURCE_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TOP: tl.constexpr, SUMS_BIAS: tl.constexpr, CHANNELS_LAST: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `out` if it is given, and the weight's gradient to `partial` if `input` is given.

    `SOURCE`, `OUT` and `INPUT` are a thread's pieces of one row. A strip is `COLUMNS` of the target wide, and a step
    moves down by `ROWS`. An image takes `period` steps, and the first row that its first step reaches is `TOP`.
    """
    DTYPE: tl.constexpr = source.dtype.element_ty
    TAPS: tl.constexpr = (BY_TAP[0] - 1) // CHANNELS
    ROW: tl.constexpr = COLUMNS * CHANNELS
    OPEN_ROWS: tl.constexpr = (BY_TARGET[0] - 1) // ROW - ROWS

    vectors = channels // CHANNELS
    blocks = tl.cdiv(vectors * strips, THREADS)
    band, lane = tl.program_id(0) // blocks, tl.program_id(0) % blocks * THREADS + tl.arange(0, THREADS)
    is_lane = lane < vectors * strips
    if CHANNELS_LAST:
        channel, strip = lane % vectors * CHANNELS, lane // vectors
    else:
        channel, strip = lane // strips, lane % strips
    before = strip * SOURCE_COLUMNS
    source_room = tl.where(is_lane, source_width - before, -(1 << 29))
    room = tl.where(is_lane, width - strip * COLUMNS, 0)
    source += channel * source_channel + before * SOURCE[4]

    zero = tl.zeros((THREADS,), tl.float32)
    taps, initial, sums, window, tap_sums, bias_sums = (), (), (), (), (), ()
    if out is not None:
        out += channel * out_channel + strip * (COLUMNS * OUT[4])
        weight += tl.where(is_lane, channel, 0) * weight_channel
        for i in tl.static_range(TAPS * CHANNELS):
            place = i // CHANNELS // TAPS_ACROSS * weight_row + i // CHANNELS % TAPS_ACROSS * weight_column
            taps += (tl.load(weight + (place + i % CHANNELS * weight_channel)).to(tl.float32),)
        for i in tl.static_range(CHANNELS):
            initial += (zero if bias is None else tl.load(bias + channel + i, mask=is_lane).to(tl.float32),)
        for i in tl.static_range((OPEN_ROWS + ROWS) * ROW):
            sums += (initial[i % CHANNELS],)
        sums, fresh = sums[: OPEN_ROWS * ROW], sums[OPEN_ROWS * ROW :]
    if input is not None:
        input += channel * input_channel + strip * (COLUMNS * INPUT[4])
        for _ in tl.static_range(OPEN_ROWS * ROW):
            window += (zero,)
        for _ in tl.static_range(TAPS * CHANNELS):
            tap_sums += (zero,)
    for _ in tl.static_range(CHANNELS * SUMS_BIAS):
        bias_sums += (zero,)

    # The band starts early, with the steps that add to its first rows. Those are less than two images.
    first = band * band_steps
    last = tl.minimum(first + band_steps, images * period)
    start = first - (OPEN_ROWS + ROWS - 1) // ROWS
    image, phase = (start + 2 * period) // period - 2, (start + 2 * period) % period
    source_ahead = _load_source(
        source, image, phase * SOURCE_ROWS, images, source_height, source_image, source_row, before, source_room,
        SOURCE_ROWS, SOURCE,
    )  # fmt: skip
    if input is not None:
        input_ahead = _load_window(
            input, image, phase * ROWS + TOP, start, first, last, height, period, input_image, input_row, room, ROWS,
            OPEN_ROWS, INPUT,
        )  # fmt: skip
    for step in range(start, last):
        ends = phase + 1 == period
        next_image, next_phase = tl.where(ends, image + 1, image), tl.where(ends, 0, phase + 1)
        values = unpack(source_ahead, DTYPE, SOURCE)
        source_ahead = _load_source(
            source, next_image, next_phase * SOURCE_ROWS, images, source_height, source_image, source_row, before,
            source_room, SOURCE_ROWS, SOURCE,
        )  # fmt: skip
        if input is not None:
            inputs = window + unpack(input_ahead, DTYPE, INPUT)
            input_ahead = _load_window(
                input, next_image, next_phase * ROWS + TOP, step + 1, first, last, height, period, input_image,
                input_row, room, ROWS, OPEN_ROWS, INPUT,
            )  # fmt: skip
            tap_sums, window = _add_products(tap_sums, values, inputs, BY_TAP), inputs[ROWS * ROW :]
        if out is not None:
            totals = _add_products(sums + fresh, values, taps, BY_TARGET)
            for i in tl.static_range(ROWS):
                row = phase * ROWS + (TOP + i)
                is_row = is_below(row, tl.where(step >= first, height, 0))
                store_row(out + (image * out_image + row * out_row), totals[i * ROW : (i + 1) * ROW], is_row, room, OUT)
            sums = totals[ROWS * ROW :]
        if SUMS_BIAS:
            totals = ()
            for i in tl.static_range(CHANNELS):
                total = bias_sums[i]
                for j in tl.static_range(SOURCE_ROWS):
                    for k in tl.static_range(SOURCE_COLUMNS):
                        total += values[j * SOURCE[0] * SOURCE[1] + (k - SOURCE[3]) * CHANNELS + i]
                totals += (tl.where(step >= first, total, 0.0),)
            bias_sums = totals
        image, phase = next_image, next_phase

    if partial is not None:
        totals = tap_sums + bias_sums
        if CHANNELS_LAST:
            pitch = channels
            partial += (band * strips + strip) * (len(totals) // CHANNELS) * pitch + channel
        else:
            pitch = channels * strips
            partial += band * len(totals) * pitch + lane
        for i in tl.static_range(len(totals)):
            tl.store(partial + i // CHANNELS * pitch + i % CHANNELS, totals[i], mask=is_lane)


def handles(problem: Problem) -> bool:
    return problem.groups == problem.input.shape[1] == problem.output.shape[1] and all(
        each.padding < each.taps <= LONGEST_FILTER
        and each.stride <= min(LONGEST_STRIDE, each.taps)
        and each.dilation == 1
        for each in (problem.down, problem.across)
    )


def _readable(problem: Problem, layout: Layout) -> Layout:
    """Returns the layout in which an image is read. One that runs across the threads' order is copied first."""
    inner = 1 if problem.channels_last else 3
    return layout if layout.steps[inner] <= 1 else problem.result(layout)


def _read(tensor: Tensor, layout: Layout) -> Tensor:
    return tensor if tensor.stride() == layout.strides else layout.empty(tensor).copy_(tensor)


class _Slide:
    """A slide is the launch that does one task, and the partial sums that it leaves, if any."""

    def __init__(self, task: Task, tuning: Mapping[str, int]) -> None:
        problem, strip = task.problem, strip_of(task, tuning)
        images, channels, height, width = task.target.shape
        self.launch = Launch(
            _depthwise, strip.bands * strip.blocks, images, channels, strip.count, strip.period, strip.band_steps,
            *task.source.shape[2:], height, width,
            *(step for each in (task.source, task.target, task.input or task.target) for step in each.steps[:3]),
            problem.weight.steps[0], *problem.weight.steps[2:], *map(tuple, strip.pieces),
            *products(strip.down, strip.across, strip.depth, strip.width, strip.pieces[0].span, strip.channels),
            problem.across.taps, strip.channels, strip.rows[0], strip.columns[0], strip.rows[1], strip.columns[1],
            strip.down.targets_of(strip.depth)[0], task.sums_bias, problem.channels_last, THREADS, warps=THREADS // 32,
            registers=REGISTERS[strip.resident],
        )  # fmt: skip
        self.sums = None
        if task.input or task.sums_bias:
            parts, run = (strip.bands * strip.count, 1) if problem.channels_last else (strip.bands, strip.count)
            loops = (1, problem.taps, channels), (0, 1, problem.taps)
            self.sums = PartialSums(parts, run, *loops, bool(task.input), channels * task.sums_bias, problem.device)


class Forward:
    def __init__(self, problem: Problem, tuning: Mapping[str, int]) -> None:
        self._input = _readable(problem, problem.input)
        task = Task(problem, self._input, problem.output, None, is_backward=False, writes=True, sums_bias=False)
        self._slide = _Slide(task, tuning)

    def __call__(self, out: Tensor, source: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self._slide.launch(_read(source, self._input), out, weight, bias, None, None)


class Backward:
    def __init__(self, problem: Problem, wanted: tuple[bool, ...], tuning: Mapping[str, int]) -> None:
        for_input, for_weight, for_bias = wanted
        self._grad = _readable(problem, problem.output)
        self._input = _readable(problem, problem.input) if for_weight else None
        task = Task(problem, self._grad, problem.result(problem.input), self._input, True, for_input, for_bias)
        self._input_alone = None
        if for_input and for_weight and not tuning.get("fuses", fuses_gradients(problem)):
            self._input_alone = _Slide(replace(task, input=None, sums_bias=False), tuning)
            task = replace(task, writes=False)
        self._slide = _Slide(task, tuning)

    def __call__(
        self, input_grad: Tensor | None, weight_grad: Tensor | None, bias_grad: Tensor | None, grad: Tensor,
        source: Tensor, weight: Tensor,
    ) -> None:  # fmt: skip
        grad, sums = _read(grad, self._grad), self._slide.sums
        if self._input_alone:
            self._input_alone.launch(grad, input_grad, weight, None, None, None)
            input_grad = None
        partial = sums.empty(grad) if sums else None
        self._slide.launch(grad, input_grad, weight, None, _read(source, self._input) if self._input else None, partial)
        if sums:
            sums.add_up(partial, weight_grad, bias_grad)
