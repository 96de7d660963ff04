"""This helper sums a tile down its columns, where different warps hold its rows."""

import triton
import triton.language as tl

# A matrix product needs this many terms. In a narrower tile than this, few lanes share a bank.
LEAST_HEIGHT, LEAST_WIDTH = tl.constexpr(16), tl.constexpr(64)


@triton.jit
def column_sums(tile: tl.tensor) -> tl.tensor:
    """Returns the sums of a float32 tile as one row.

    `tl.sum` puts a thread's neighbouring columns in shared memory so that a warp's lanes all hit one bank, which takes
    microseconds. A product with a row of ones has no such conflicts, and rounds just as a sum does.
    """
    if tile.shape[0] >= LEAST_HEIGHT and tile.shape[1] >= LEAST_WIDTH:
        return tl.dot(tl.full((1, tile.shape[0]), 1, tl.float32), tile, input_precision="ieee")
    else:
        return tl.sum(tile, 0, keep_dims=True)
