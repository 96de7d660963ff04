"""These are the three Triton kernels of a mean cross-entropy, whose logits may come in several chunks of columns.

- `add_statistics` reads a chunk once, one row to a block. Each thread keeps a running maximum and a sum of
  exponentials, as in online softmax, and rescales the sum once for all the vectors that it loads together.
- `mean_loss` is one block, which turns the rows' statistics into the loss, and counts and checks the labels.
- `write_gradient` reads a chunk once and writes its gradient once, which it may do in place.

A row whose label is ignored is never read. If the vocabulary's size is odd, most rows start between two 16-byte
vectors. Such a row is read as the whole vectors that lie inside it, and the few elements at its two ends.

The statistics are three float32 for each row: its maximum, its sum and its label's logit. The maximum and the sum stay
apart, since a float32 of their log-sum-exp would lose the low bits of large logits. The count of labels comes last.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._activations.functions import LOG2_E
from .._common.addressing import VECTOR_BYTES, vectors_at
from .._common.dependent_launch import launch_dependents, wait_for_primary
from .._common.launch import Launch, per_layout, supports_pdl
from .._common.sizes import ceil_div, power_of_two

IGNORED = tl.constexpr(-100)
# A maximum starts here. From minus infinity, a row that starts with masked logits would give NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)
# The vectors that a thread loads before it waits for any.
UNROLL = 4
# A block for a row has as many warps as leave it this many rounds of loads. The quicker a row, the shorter the time at
# the end for which only a few blocks are running.
ROUNDS = 4
MOST_WARPS = 16
GRADIENT_UNROLL = 4
GRADIENT_WARPS = 4
LABELS_AT_ONCE = 4096


@triton.jit
def _split_row(
    start: tl.tensor, columns: tl.tensor, VECTOR: tl.constexpr, RAGGED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the number of elements before a row's first whole vector, and its number of whole vectors."""
    head = tl.minimum(((VECTOR - start % VECTOR) % VECTOR).to(tl.int32), columns) if RAGGED else 0
    return head, (columns - head) // VECTOR


@triton.jit
def _ends(
    lane: tl.tensor, head: tl.tensor, vectors: tl.tensor, columns: tl.tensor, VECTOR: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a column outside the whole vectors for each of the first lanes, and which lanes have one."""
    column = tl.where(lane < head, lane, lane + vectors * VECTOR)
    return column, column < columns


@triton.jit(do_not_specialize=["first", "columns", "down", "label_stride"])
def _add_statistics(
    statistics: tl.tensor, logits: tl.tensor, labels: tl.tensor, first: tl.tensor, columns: tl.tensor, down: tl.tensor,
    across: tl.tensor, label_stride: tl.tensor, THREADS: tl.constexpr, UNROLL: tl.constexpr, VECTOR: tl.constexpr,
    RAGGED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    launch_dependents(PDL)
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, THREADS)
    label, start = tl.load(labels + row * label_stride), row * down
    if label == IGNORED:
        return
    own, column = statistics + 3 * row, label.to(tl.int64) - first
    has_label = (column >= 0) & (column < columns)
    picked = tl.load(logits + start + column * across, mask=has_label, other=0.0).to(tl.float32)
    old_top, old_total = tl.load(own, mask=first > 0, other=LOWEST), tl.load(own + 1, mask=first > 0, other=0.0)
    head, vectors = _split_row(start, columns, VECTOR, RAGGED)
    tops, totals = tl.full((THREADS,), LOWEST, tl.float32), tl.zeros((THREADS,), tl.float32)
    if RAGGED:
        end, is_end = _ends(lane, head, vectors, columns, VECTOR)
        x = tl.load(logits + start + end, mask=is_end, other=-float("inf")).to(tl.float32)
        tops = tl.maximum(tops, x)
        totals = tl.exp2((x - tops) * LOG2_E)
    body = logits + (start + head) // VECTOR * VECTOR
    for done in range(0, vectors, UNROLL * THREADS):
        loaded, raised = (), tops
        for i in tl.static_range(UNROLL):
            index = done + i * THREADS + lane
            pointers = vectors_at(body, index.to(tl.int64) * across, VECTOR)
            loaded = loaded + (tl.load(pointers, mask=(index < vectors)[:, None], other=-float("inf")).to(tl.float32),)  # type: ignore[assignment]  # noqa: RUF005
        for i in tl.static_range(UNROLL):
            raised = tl.maximum(raised, tl.max(loaded[i], 1))
        totals *= tl.exp2((tops - raised) * LOG2_E)
        for i in tl.static_range(UNROLL):
            totals += tl.sum(tl.exp2((loaded[i] - raised[:, None]) * LOG2_E), 1)
        tops = raised
    top = tl.maximum(tl.max(tops), old_top)
    total = tl.sum(totals * tl.exp2((tops - top) * LOG2_E)) + old_total * tl.exp2((old_top - top) * LOG2_E)
    tl.store(own, top)
    tl.store(own + 1, total)
    tl.store(own + 2, picked, mask=has_label)


@triton.jit(do_not_specialize=["vocabulary", "rows", "label_stride"])
def _mean_loss(
    out: tl.tensor, statistics: tl.tensor, labels: tl.tensor, vocabulary: tl.tensor, rows: tl.tensor,
    label_stride: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    losses, counts = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    are_valid = tl.full((BLOCK,), True, tl.int1)
    wait_for_primary(PDL)
    for done in range(0, rows, BLOCK):
        row = (done + tl.arange(0, BLOCK)).to(tl.int64)
        own, is_row = statistics + 3 * row, row < rows
        label = tl.load(labels + row * label_stride, mask=is_row, other=IGNORED)
        # An ignored row's statistics were never written. Masking them afterwards lets all four loads start together.
        top, total = tl.load(own, mask=is_row, other=0.0), tl.load(own + 1, mask=is_row, other=1.0)
        picked, is_counted = tl.load(own + 2, mask=is_row, other=0.0), label != IGNORED
        losses += tl.where(is_counted, top - picked + tl.log(total), 0.0)
        counts += is_counted.to(tl.int32)
        are_valid &= (label == IGNORED) | ((label >= 0) & (label < vocabulary))
    count = tl.sum(counts).to(tl.float32)
    tl.store(out, tl.sum(losses) / count)
    tl.store(statistics + 3 * rows.to(tl.int64), count)
    tl.device_assert(are_valid, "a label of the cross-entropy is out of range")


@triton.jit
def _slopes(x: tl.tensor, is_label: tl.tensor, top: tl.tensor, share: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.exp2((x.to(tl.float32) - top) * LOG2_E) * share - tl.where(is_label, scale, 0.0)


@triton.jit(do_not_specialize=["first", "rows", "columns", "strips", "out_down", "down", "label_stride"])
def _write_gradient(
    out: tl.tensor, logits: tl.tensor, labels: tl.tensor, statistics: tl.tensor, grad: tl.tensor, first: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, strips: tl.tensor, out_down: tl.tensor, down: tl.tensor, across: tl.tensor,
    label_stride: tl.tensor, BLOCK: tl.constexpr, VECTOR: tl.constexpr, RAGGED: tl.constexpr,
) -> None:  # fmt: skip
    row, strip = (tl.program_id(0) // strips).to(tl.int64), tl.program_id(0) % strips
    label, start, out_start = tl.load(labels + row * label_stride), row * down, row * out_down
    is_counted, column = label != IGNORED, label.to(tl.int32) - first
    head, vectors = _split_row(start, columns, VECTOR, RAGGED)
    index = strip * BLOCK + tl.arange(0, BLOCK)
    inside = (index < vectors)[:, None]
    pointers = vectors_at(logits + (start + head) // VECTOR * VECTOR, index.to(tl.int64) * across, VECTOR)
    x = tl.load(pointers, mask=tl.where(is_counted, inside, False), other=0.0)
    # With these stand-ins, an ignored row's gradient comes out as zeros.
    top = tl.load(statistics + 3 * row, mask=is_counted, other=0.0)
    total = tl.load(statistics + 3 * row + 1, mask=is_counted, other=1.0)
    scale = tl.where(is_counted, tl.load(grad) / tl.load(statistics + 3 * rows.to(tl.int64)), 0.0)
    is_label = tl.arange(0, VECTOR)[None, :] == (column - head - index * VECTOR)[:, None]
    targets = vectors_at(out + (out_start + head) // VECTOR * VECTOR, index, VECTOR)
    tl.store(targets, _slopes(x, is_label, top, scale / total, scale), mask=inside)
    if RAGGED:  # noqa: SIM102
        if strip == 0:
            end, is_end = _ends(tl.arange(0, 2 * VECTOR), head, vectors, columns, VECTOR)
            rest = tl.load(logits + start + end, mask=tl.where(is_counted, is_end, False), other=0.0)
            tl.store(out + out_start + end, _slopes(rest, end == column, top, scale / total, scale), mask=is_end)


class _Rows(NamedTuple):
    """This says how rows of logits are cut into vectors. Ragged rows may have elements left at their ends."""

    vector: int
    is_ragged: bool
    vectors: int


def _cut(logits: Tensor, out_down: int) -> _Rows:
    """Rows of the output must start at the same places within a vector as the logits' do."""
    (down, across), columns, vector = logits.stride(), logits.shape[1], VECTOR_BYTES // logits.element_size()
    while vector > 1 and (across != 1 or (down - out_down) % vector):
        vector //= 2
    return _Rows(vector, bool(down % vector or columns % vector), max(columns // vector, 1))


@per_layout
def _plan_statistics(logits: Tensor, labels: Tensor) -> Launch:
    rows = _cut(logits, logits.stride(0))
    warps = min(power_of_two(ceil_div(rows.vectors, 32 * UNROLL * ROUNDS)), MOST_WARPS)
    return Launch(
        _add_statistics, len(logits), logits.shape[1], *logits.stride(), labels.stride(0), 32 * warps, UNROLL,
        rows.vector, rows.is_ragged, supports_pdl(logits.device), warps=warps,
    )  # fmt: skip


@per_layout
def _plan_mean(labels: Tensor) -> Launch:
    block, pdl = min(max(power_of_two(len(labels)), 128), LABELS_AT_ONCE), supports_pdl(labels.device)
    return Launch(
        _mean_loss, 1, len(labels), labels.stride(0), block, pdl, warps=min(block // 128, 16), pdl=pdl, asserts=True
    )


@per_layout
def _plan_gradient(out: Tensor, logits: Tensor, labels: Tensor) -> Launch:
    rows = _cut(logits, out.stride(0))
    block = min(32 * GRADIENT_WARPS * GRADIENT_UNROLL, max(power_of_two(rows.vectors), 32))
    strips = ceil_div(rows.vectors, block)
    return Launch(
        _write_gradient, len(logits) * strips, *logits.shape, strips, out.stride(0), *logits.stride(), labels.stride(0),
        block, rows.vector, rows.is_ragged, warps=min(block // 32, GRADIENT_WARPS),
    )  # fmt: skip


def require_labels(labels: Tensor, rows: int, vocabulary: int) -> None:
    """Declines anything but a class for each row."""
    if labels.dtype is not torch.int64 or labels.shape != (rows,):
        raise NotImplementedError("needs one int64 label for each row")
    if not 0 < vocabulary < 2**30 or rows >= 2**30:
        raise NotImplementedError("needs at least one class, and under 2^30 classes and rows")


def empty_statistics(labels: Tensor) -> Tensor:
    return labels.new_empty(3 * len(labels) + 1, dtype=torch.float32)


def add_statistics(statistics: Tensor, logits: Tensor, labels: Tensor, first: int = 0) -> None:
    """Takes in the chunk that starts at column `first`. The chunk at 0 must come first."""
    if len(labels):
        _plan_statistics(logits, labels)(statistics, logits, labels, first)


def mean_loss(statistics: Tensor, labels: Tensor, vocabulary: int) -> Tensor:
    """Returns the loss, which is NaN if no label counts. A label out of range fails a device-side assertion."""
    out = statistics.new_empty(())
    _plan_mean(labels)(out, statistics, labels, vocabulary)
    return out


def write_gradient(
    out: Tensor, logits: Tensor, labels: Tensor, statistics: Tensor, grad: Tensor, first: int = 0
) -> None:
    """Writes the gradient of the chunk that starts at column `first`. Each row of `out` must be contiguous."""
    if len(labels):
        _plan_gradient(out, logits, labels)(out, logits, labels, statistics, grad, first)
