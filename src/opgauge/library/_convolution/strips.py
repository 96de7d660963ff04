"""This module chooses the strip that each thread of the depthwise kernel owns, by estimating the time of a few.

The counts of instructions and registers are fitted to the compiler's code for an H100. The clocks are round figures for
that card.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from .._common.launch import multiprocessors
from .._common.sizes import ceil_div
from .problem import Layout, Problem
from .sliding import Axis
from .words import WORD_BYTES, Piece

THREADS = 128
# The choices for a strip: its channels if they are innermost, its width, and the height of a step.
CHANNELS, WIDTHS, STRIDED_WIDTHS, DEPTHS = (1, 2), (2, 4, 7), (1, 2, 4), (1, 2, 4)
# A step is written out in full. It must fit in the instruction cache, and Triton's time to compile it grows with the
# square of its loads.
MOST_PRODUCTS, MOST_LOADS = 450, 36
# The registers that a thread may have, for each number of blocks that then fit on a multiprocessor.
REGISTERS = {6: 80, 5: 96, 4: 128, 3: 168, 2: 255}
# A shorter band would spend most of its time on its filter and on the rows that it shares with the band above.
LEAST_STEPS = 3
# The clocks that a load from memory takes, that the L1 takes for a line, and that the L2 takes for a stored sector.
LATENCY, LINE_CLOCKS, SECTOR_CLOCKS = 900, 1, 1.6


def fuses_gradients(problem: Problem) -> bool:
    """Whether one launch computes both gradients, for which a thread holds the filter and its gradient."""
    return problem.taps <= (25 if problem.across.stride == 1 else 49)


@dataclass(frozen=True)
class Task:
    """A task is what one launch does. It `writes` the target, and sums the weight's gradient if it has an `input`."""

    problem: Problem
    source: Layout
    target: Layout
    input: Layout | None
    is_backward: bool
    writes: bool
    sums_bias: bool


@dataclass(frozen=True)
class Strip:
    """A strip is `channels` deep and `width` units wide, and a step moves it down by `depth` units."""

    task: Task
    channels: int
    width: int
    depth: int
    # How many times the blocks fill the GPU.
    waves: int = 1

    @property
    def down(self) -> Axis:
        return Axis(self.task.problem.down, self.task.is_backward)

    @property
    def across(self) -> Axis:
        return Axis(self.task.problem.across, self.task.is_backward)

    @property
    def rows(self) -> tuple[int, int]:
        """The rows of one step, in the source and in the target."""
        return self.depth * self.down.source_unit, self.depth * self.down.target_unit

    @property
    def columns(self) -> tuple[int, int]:
        return self.width * self.across.source_unit, self.width * self.across.target_unit

    @cached_property
    def pieces(self) -> tuple[Piece, Piece, Piece]:
        """The thread's pieces of a row of the source, of the target and of the input."""
        task, (source_columns, columns) = self.task, self.columns

        def piece(layout: Layout, own: int, is_source: bool) -> Piece:
            word = 1 if task.problem.channels_last else min(_run(task.problem, layout), own & -own)
            needed = self.across.sources_of(self.width, word) if is_source else range(own)
            return Piece(len(needed) // word, word * self.channels, word, needed[0], layout.steps[3])

        target = piece(task.target, columns, False)
        own_input = piece(task.input, columns, False) if task.input else target
        return piece(task.source, source_columns, True), target, own_input

    @property
    def count(self) -> int:
        """The strips across an image. For the bias, they must cover the source too."""
        source = ceil_div(self.task.source.shape[3], self.columns[0]) * self.task.sums_bias
        return max(ceil_div(self.task.target.shape[3], self.columns[1]), source)

    @cached_property
    def period(self) -> int:
        return self.down.period(self.task.source.shape[2], self.task.target.shape[2], self.depth)

    @property
    def blocks(self) -> int:
        """The blocks of one band."""
        return ceil_div(self.task.target.shape[1] // self.channels * self.count, THREADS)

    @cached_property
    def band_steps(self) -> int:
        bands = max(multiprocessors(self.task.problem.device) * self.resident * self.waves // self.blocks, 1)
        return max(ceil_div(self.task.target.shape[0] * self.period, bands), LEAST_STEPS)

    @property
    def bands(self) -> int:
        return ceil_div(self.task.target.shape[0] * self.period, self.band_steps)

    @property
    def products(self) -> int:
        return self._sums * self.depth * self.width * self.channels * self.task.problem.taps

    @cached_property
    def registers(self) -> int:
        source, _, own_input = self.pieces
        per_word = [max(each.pack * self.task.problem.itemsize // 4, 1) for each in (source, own_input)]
        ahead = self.rows[0] * source.words * per_word[0]
        ahead += self.rows[1] * own_input.words * per_word[1] if self.task.input else 0
        held = self.task.problem.taps + (self._open_rows + self.rows[1]) * self.columns[1]
        return (
            self._sums * self.channels * held + ahead + self._values + (34 if self.task.problem.channels_last else 24)
        )

    @property
    def fits(self) -> bool:
        loads = self.rows[0] * self.pieces[0].words + self.rows[1] * self.pieces[2].words * bool(self.task.input)
        return self.registers <= max(REGISTERS.values()) and self.products <= MOST_PRODUCTS and loads <= MOST_LOADS

    @property
    def resident(self) -> int:
        """The blocks that fit on one multiprocessor."""
        return next((blocks for blocks, most in REGISTERS.items() if self.registers <= most), min(REGISTERS))

    @property
    def instructions(self) -> int:
        """The instructions of one step."""
        (source, target, own_input), row = self.pieces, self.columns[1] * self.channels
        count = 16 + self.products + self._values + self.rows[0] * (3 * source.words + 7)
        if self.task.writes:
            count += self.rows[1] * (3 * row // 2 + 2 * target.words + 8)
        if self.task.input:
            count += self.rows[1] * (row + 3 * own_input.words + 14) + self._open_rows * row
        return count

    @property
    def clocks(self) -> float:
        """The time of the launch, were memory's bandwidth no limit."""
        problem, (source, target, _) = self.task.problem, self.pieces
        each = self.bands * self.blocks / multiprocessors(problem.device)
        resident = min(max(each, 1), self.resident)
        # Where neighbouring threads take neighbouring strips, each access of a warp spans all 32 of them.
        spans = [32 * problem.itemsize * (self.channels if problem.channels_last else own) for own in self.columns]
        # In a narrow image they lie in many channels, and each of those has its own line.
        planes = 1 if problem.channels_last else 32 / self.count
        loads = self.rows[0] * source.words * max(ceil_div(spans[0], 128), planes) * LINE_CLOCKS
        stores = self.rows[1] * target.words * max(spans[1] / 32, planes) * SECTOR_CLOCKS * self.task.writes
        busy = resident * max(self.instructions, THREADS // 32 * max(loads, stores))
        step = (busy**2 + LATENCY**2) ** 0.5
        # A band also loads its filter, starts early, and stores its partial sums.
        return float(max(each / self.resident, 1) * step * (self.band_steps + self._open_rows / self.rows[1] + 2))

    @property
    def _sums(self) -> int:
        return self.task.writes + (self.task.input is not None)

    @cached_property
    def _open_rows(self) -> int:
        return len(self.down.targets_of(self.depth)) - self.rows[1]

    @property
    def _values(self) -> int:
        return self.rows[0] * len(self.across.sources_of(self.width, 1)) * self.channels


def _run(problem: Problem, layout: Layout) -> int:
    """Returns the most values that a word of this image can hold."""
    return layout.run(1 if problem.channels_last else 3, WORD_BYTES // problem.itemsize if problem.is_aligned else 1)


def strip_of(task: Task, tuning: Mapping[str, int]) -> Strip:
    problem, layouts = task.problem, [each for each in (task.source, task.target, task.input) if each]
    most_channels = min(_run(problem, each) for each in layouts) if problem.channels_last else 1
    choices = product(CHANNELS, WIDTHS if problem.across.stride == 1 else STRIDED_WIDTHS, DEPTHS)
    strips = [Strip(task, *each) for each in choices if each[0] <= most_channels]
    best = min([each for each in strips if each.fits] or strips[:1], key=lambda each: each.clocks)
    tuned = replace(best, **{name: tuning[name] for name in ("width", "depth", "waves") if name in tuning})  # type: ignore[arg-type]
    return replace(tuned, channels=min(tuning.get("channels", best.channels), most_channels))
