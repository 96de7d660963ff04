"""This module holds the rules that choose the tiles of the implicit matrix products, for an H100."""

from collections.abc import Mapping
from typing import NamedTuple

from .._common.launch import multiprocessors, shared_bytes
from .._common.sizes import ceil_div, power_of_two
from .problem import Problem

# A group of up to this many channels fills no vector, so its windows are gathered element by element.
FEW_CHANNELS = 4
REGISTERS, SPARE_SHARED_BYTES = 65536, 2048
# The bytes that one multiprocessor gets from the L2 in a clock, and that the whole GPU writes or reads there.
L2_BYTES_EACH, L2_BYTES = 40, 2500
# The largest filters that `pointwise` holds, and the fewest pixels for which its blocks take several steps each.
MOST_STREAMED_TERMS, MOST_SUMS, LEAST_STREAMED_PIXELS = 256, 2**17, 2**14


class Product(NamedTuple):
    """A product is `batch` independent matrix products of these sizes.

    A filter of few channels has `row_terms` in each row, and any other has 0. A product `gathers` if an operand's loads
    are under 4 bytes. Those cannot be copied to shared memory in the background, so they pass through registers, and
    only other blocks can hide their latency.
    """

    problem: Problem
    rows: int
    pixels: int
    terms: int
    batch: int
    row_terms: int
    gathers: bool


class Tile(NamedTuple):
    """A tile is one step of a block. Shared memory holds `stages` steps, and a multiprocessor `resident` blocks."""

    rows: int
    pixels: int
    terms: int
    warps: int
    stages: int
    resident: int

    @property
    def registers(self) -> int:
        return min(REGISTERS // (self.resident * self.warps * 32) // 8 * 8, 255)


def _side(size: int, most: int) -> int:
    return max(16, min(power_of_two(size), most))


def _tuned(tile: Tile, tuning: Mapping[str, int], prefix: str) -> Tile:
    return tile._replace(**{name: tuning[prefix + name] for name in Tile._fields if prefix + name in tuning})


def _fitted(tile: Tile, problem: Problem, stage_elements: int) -> Tile:
    """Drops the stages for which a smaller GPU has no shared memory."""
    most = (shared_bytes(problem.device) - SPARE_SHARED_BYTES) // (stage_elements * problem.itemsize)
    return tile._replace(stages=max(min(tile.stages, most), 1))


def _image_tiles(product: Product) -> list[Tile]:
    """Returns the tiles that suit the output or the input's gradient, from the largest down."""
    rows, narrow, step = _side(product.rows, 128), _side(product.rows, 64), 32 if product.terms <= 32 else 64
    if product.problem.itemsize == 4:
        return [Tile(narrow, 128, 32, 4, 3, 2)] * product.problem.allows_tf32 + [Tile(narrow, 64, 32, 4, 2, 2)]
    if product.gathers and product.problem.taps > 1:
        return [Tile(rows, 128, 64 if product.row_terms > 32 else 32, 4, 2, 2 if rows == 128 else 3)]
    if product.gathers:
        large = Tile(64, 128, step, 4, 3, 3) if rows == 128 else Tile(rows, 128, 32, 4, 3, 4)
        return [large, Tile(narrow, 64, step, 4, 3, 4)]
    # The largest tile reads the least from the L2, but fits only once, so nothing overlaps its start and its end.
    tiles = [Tile(128, 256, 64, 8, 3, 1)] * (rows == 128 and product.terms >= 768)
    return [*tiles, Tile(rows, 128, step, 8 if rows == 128 else 4, 3, 2), Tile(narrow, 64, step, 4, 4, 3)]


def image_tile(product: Product, tuning: Mapping[str, int]) -> Tile:
    """Returns the first tile that gives every multiprocessor a block, or three if only one fits there at a time."""
    tiles = _image_tiles(product)
    for tile in tiles:
        blocks = ceil_div(product.rows, tile.rows) * ceil_div(product.pixels, tile.pixels) * product.batch
        if blocks >= multiprocessors(product.problem.device) * (3 if tile.resident == 1 else 1):
            break
    tile = _tuned(tile._replace(stages=1) if product.terms <= tile.terms else tile, tuning, "")
    return _fitted(tile, product.problem, (tile.rows + tile.pixels) * tile.terms)


def _weight_tiles(product: Product) -> list[Tile]:
    """Returns the tiles that suit the weight's gradient, whose steps go through the pixels."""
    rows = _side(product.rows, 128)
    # Under 64 rows, the operands of a product are held in registers.
    terms = _side(product.terms, 128 if rows >= 64 else 64)
    if product.problem.itemsize == 4:
        return [Tile(min(rows, 64), 32, min(terms, 64), 4, 2, 2)]
    if product.gathers and product.problem.taps > 1:
        is_long = product.row_terms > 0 and product.terms > 64
        return [Tile(min(rows, 64), 128, 64, 4, 2, 2) if is_long else Tile(min(rows, 64), 128, 32, 4, 3, 3)]
    if product.gathers:
        return [Tile(rows, 64, terms, 4, 3, 2) if rows * terms > 4096 else Tile(rows, 128, terms, 4, 3, 2)]
    if rows == terms == 128:
        return [Tile(128, 64, 128, 8, 3, 2), Tile(128, 64, 256, 8, 4, 1), Tile(64, 128, 64, 4, 3, 2)]
    return [Tile(rows, 64, terms, 4, 3, 3 if rows + terms > 128 else 4)]


def weight_tile(product: Product, tuning: Mapping[str, int]) -> tuple[Tile, int]:
    """Returns the tile of the weight's gradient and the splits of its pixels that should take the least time."""
    problem, rows, pixels, terms, batch, *_ = product

    def clocks(tile: Tile, splits: int) -> float:
        """More splits fill the GPU better, and leave more partial sums to be written and read."""
        blocks = ceil_div(rows, tile.rows) * ceil_div(terms, tile.terms) * batch * splits
        waves = ceil_div(blocks, tile.resident * multiprocessors(problem.device))
        step = tile.resident * (tile.rows + tile.terms) * tile.pixels * problem.itemsize / L2_BYTES_EACH
        sums = 2 * 4 * splits * batch * rows * terms / L2_BYTES
        return waves * (ceil_div(pixels, tile.pixels * splits) + tile.stages) * step + sums

    choices = [
        (tile, splits + 1)
        for tile in (_tuned(each, tuning, "weight_") for each in _weight_tiles(product))
        for splits in range(min(tile.resident * multiprocessors(problem.device), ceil_div(pixels, 2 * tile.pixels)))
    ]
    tile, splits = min(choices, key=lambda each: clocks(*each))
    return _fitted(tile, problem, (tile.rows + tile.terms) * tile.pixels), tuning.get("splits", splits)


def streamed_tile(
    problem: Problem, rows: int, pixels: int, terms: int, sums_weight: bool, tuning: Mapping[str, int]
) -> Tile | None:
    """Returns the tile for `pointwise`, which has all of the terms. None if the tiled products would be quicker."""
    height, depth = _side(rows, 128), _side(terms, 2**30)
    if sums_weight:
        tile = Tile(height, 64, depth, 8, 4, 1) if height * depth > 8192 else Tile(height, 64, depth, 4, 4, 2)
        # Past this, the product is bound by arithmetic, and the output's gradient is read again for every tile of rows.
        suits = depth <= MOST_STREAMED_TERMS and ceil_div(rows, height) * height * depth <= MOST_SUMS
    else:
        tile = Tile(height, 128, depth, 8, 4, 1) if height == 128 else Tile(height, 128, depth, 4, 4, 2)
        # A product that reads more than it writes keeps the memory busy as it is.
        suits = depth <= MOST_STREAMED_TERMS // 2 and rows >= terms and pixels >= LEAST_STREAMED_PIXELS
    if not tuning.get("streams", suits):
        return None
    room = (shared_bytes(problem.device) - SPARE_SHARED_BYTES) // tile.resident // problem.itemsize
    stages = (room - height * (depth + tile.pixels)) // ((depth + height * sums_weight) * tile.pixels)
    return tile._replace(stages=min(stages, tile.stages)) if stages > 1 else None
