"""Lets the blocks of one launch hand each other float32 sums.

Each sum is posted in one 64-bit word with the tag of its launch. So a reader needs no fence, and a launch need not
wait for another that clears the board. Like CUB's scan, its users rely on blocks starting in order.
"""

import threading

import torch
import triton
import triton.language as tl

from opgauge.library._sizes import power_of_two

LAST_TAG = 2**31 - 1
# The most that a thread should collect. Each takes two registers.
WORDS_PER_THREAD = 16


class _Board:
    def __init__(self, words: int, device: torch.device) -> None:
        self.words = torch.zeros(words, dtype=torch.int64, device=device)
        self.size = words
        self.tag = 0


# Launches on one stream take turns, so they can share a board.
_boards: dict[tuple[int, int, str], _Board] = {}
_boards_lock = threading.Lock()


def claim_board(words: int, device: torch.device, use: str = "sums") -> tuple[torch.Tensor | None, int]:
    """The board and a new tag; or, for no words, no board."""
    if not words:
        return None, 0
    # A graph replays one tag for ever, so it has to clear a board of its own.
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return _Board(words, device).words, 1
    key = (device.index, torch._C._cuda_getCurrentRawStream(device.index), use)
    with _boards_lock:
        board = _boards.get(key)
        if board is None or board.size < words or board.tag == LAST_TAG:
            board = _boards[key] = _Board(power_of_two(words), device)
        board.tag += 1
        return board.words, board.tag


@triton.jit
def prefetch(slots: tl.tensor) -> None:
    """Brings a block's own slots into the L2 while its data are on their way, so that no reader waits for memory."""
    tl.load(slots, volatile=True)


@triton.jit
def post(slots: tl.tensor, sums: tl.tensor, tag: tl.tensor) -> None:
    bits = sums.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(slots, (tag.to(tl.int64) << 32) | bits, cache_modifier=".cg")


@triton.jit
def collect(slots: tl.tensor, wanted: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """Waits for the wanted sums; the others are 0.

    There must be at least a slot a thread: two threads that polled one could disagree on whether it is there.
    """
    blank = tag.to(tl.int64) << 32
    words = tl.load(slots, mask=wanted, other=blank, volatile=True)
    while tl.max(((words >> 32) != tag).to(tl.int32)) != 0:
        words = tl.load(slots, mask=wanted, other=blank, volatile=True)
    return words.to(tl.int32).to(tl.float32, bitcast=True)
