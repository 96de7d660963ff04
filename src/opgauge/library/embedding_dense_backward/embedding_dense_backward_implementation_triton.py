"""This kernel computes an embedding's gradient by having each block search the indices for the rows that it owns.

So no gradients are added atomically, and sums are added in a fixed order, in at least float32. The table's size and the
number of indices choose among the three algorithms in `_embedding/`, whose tiles are 1 to 128 rows, or more in a very
large table, of up to 1,024 columns. Each reads the gradient once and writes the table once.
"""

import threading

import torch
from torch import Tensor

from .._common.launch import per_layout
from .._common.replay import replayed
from .._embedding.lane_search import Scatter, plan_lane_search
from .._embedding.row_search import plan_marked_rows, plan_row_search

# From this many indices for each row, or in all, a row's own search has too many to go through one by one.
MANY_HITS = 64
MANY_INDICES = 2**14
# Up to this many rows, and comparisons in all, every row can afford a search.
FEW_ROWS = 2**13
FEW_COMPARISONS = 10**7
# With few indices and this much to write, searching hides behind the writes, and marking would cost a launch.
FEW_INDICES = 2**10
LARGE_TABLE_BYTES = 2**24


# The marks of a large table are in a workspace that all threads share.
_marking = threading.Lock()


@per_layout
def _plan(out: Tensor, grad: Tensor, mean: bool) -> Scatter:
    table_rows, count = len(out), len(grad)
    if mean or out.dtype is torch.float64 or count >= MANY_HITS * table_rows or count > MANY_INDICES:
        return plan_lane_search(out, grad, mean)
    if table_rows <= FEW_ROWS and table_rows * count <= FEW_COMPARISONS:
        return plan_row_search(out, grad)
    if count <= FEW_INDICES and out.nbytes >= LARGE_TABLE_BYTES:
        return plan_lane_search(out, grad, mean)
    return plan_marked_rows(out, grad)


@replayed
def _scatter(
    grad_output: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    count, width = indices.numel(), grad_output.shape[-1]
    if not grad_output.is_floating_point() or max(count, num_weights) >= 2**30:
        raise NotImplementedError("needs real floating-point gradients, and under 2^30 indices and rows")
    out = grad_output.new_empty((num_weights, width))
    if out.numel() == 0 or count == 0:
        return out.zero_()
    grad, padding = grad_output.reshape(count, width), padding_idx if 0 <= padding_idx < num_weights else -1
    _plan(out, grad, bool(scale_grad_by_freq))(out, grad, indices.contiguous(), padding)
    return out


def embedding_dense_backward_kernel_impl(
    grad_output: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    with _marking:
        return _scatter(grad_output, indices, num_weights, padding_idx, scale_grad_by_freq)
