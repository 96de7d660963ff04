"""This kernel adds up the partial sums of a weight's and a bias's gradients, always in the same order.

The partial sums are a float32 array of [parts, results, run], of which the first and the last dimension are summed. The
weight's results come first, and then the bias's. The array was just written, so it is read from the L2.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._common.column_sums import column_sums
from .._common.dependent_launch import wait_for_primary
from .._common.hints import extent, hinted
from .._common.launch import Launch, multiprocessors, supports_pdl
from .._common.sizes import ceil_div
from .matrices import load_tile

TILE, WARPS = 4096, 8
# A tile's width, which is contiguous in memory, and how much of it lies along a run.
WIDTHS, RUNS = (1024, 128, 16), (1, 4, 16)


@triton.jit(do_not_specialize=["parts", "weights", "middle", "inner", "outer_step", "middle_step", "inner_step"])
def _add_partial_sums(
    partial: tl.tensor, weight_grad: tl.tensor, bias_grad: tl.tensor, parts: tl.tensor, weights: tl.tensor,
    middle: tl.tensor, inner: tl.tensor, outer_step: tl.tensor, middle_step: tl.tensor, inner_step: tl.tensor,
    results_hint: tl.tuple, run_hint: tl.tuple, PARTS: tl.constexpr, RESULTS: tl.constexpr, RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    results, run = extent(results_hint), extent(run_hint)
    across = tl.arange(0, RESULTS * RUN)[None, :]
    own = tl.program_id(0) * RESULTS + across // RUN
    sums = tl.zeros((PARTS, RESULTS * RUN), tl.float32)
    wait_for_primary(PDL)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)[:, None]
        is_sum = (part < parts) & (own < results)
        if RUN == 1:
            sums += tl.load(partial + part * results + own, mask=is_sum, other=0.0)
        else:
            for start in range(0, run, RUN):
                place = start + across % RUN
                sums += load_tile(partial + (part * results + own) * run + place, is_sum & (place < run), True)
    total = tl.sum(tl.reshape(column_sums(sums), (RESULTS, RUN)), 1)
    result = tl.program_id(0) * RESULTS + tl.arange(0, RESULTS)
    if weight_grad is not None:
        line = result // inner
        offset = line // middle * outer_step + line % middle * middle_step + result % inner * inner_step
        tl.store(weight_grad + offset, total, mask=result < weights)
    if bias_grad is not None:
        tl.store(bias_grad + (result - weights), total, mask=(result >= weights) & (result < results))


class PartialSums:
    """Allocates the partial sums of one call, and adds them up.

    The weight's results come in the order of three nested loops, with these `sizes` and `strides` in its gradient.
    """

    def __init__(
        self, parts: int, run: int, sizes: Sequence[int], strides: Sequence[int], wants_weight: bool, biases: int,
        device: torch.device,
    ) -> None:  # fmt: skip
        self.weights = math.prod(sizes) * wants_weight
        self.results = self.weights + biases
        self._size = parts * self.results * run
        if self._size >= 2**31:
            raise NotImplementedError("a weight whose partial sums need offsets of more than 32 bits is left to ATen")
        along = next((each for each in RUNS if each >= run), RUNS[-1])
        # A narrow tile gives more blocks, but is of no use unless there are parts enough to fill its height.
        blocks = {width: ceil_div(self.results, width // along) for width in WIDTHS}
        width = next(
            (each for each in WIDTHS if blocks[each] >= 2 * multiprocessors(device) or TILE // each >= parts),
            WIDTHS[-1],
        )
        pdl = supports_pdl(device)
        self.add_up = Launch(
            _add_partial_sums, blocks[width], parts, self.weights, *sizes[1:], *strides,
            hinted(self.results, 4 if run == 1 and self.results % 4 == 0 else 1), hinted(run), TILE // width,
            width // along, along, pdl, warps=WARPS, pdl=pdl,
        )  # fmt: skip

    def empty(self, like: Tensor) -> Tensor:
        return torch.empty(self._size, dtype=torch.float32, device=like.device)
