"""The look-back workspace is a buffer through which the blocks of one launch pass each other float32 sums.

As in CUB's decoupled look-back scan, a block publishes its sum in a slot, and other blocks poll that slot. Blocks start
in order, so a block may wait for an earlier one. A later one may have no room to start until this one ends, so a wait
for it must be able to give up.

A slot is one 64-bit word, with the sum in its low half and the launch's epoch in its high half. Every launch gets a
higher epoch than the one before. So a reader can tell a new sum from an old one without a fence, and the workspace need
not be cleared between launches.
"""

import threading
from functools import partial

import torch
import triton
import triton.language as tl

from .launch import observer
from .sizes import power_of_two

LAST_EPOCH = 2**31 - 1
# The handle of CUDA's default stream, which cannot be captured.
DEFAULT_STREAM = 0
# The most slots that one thread should poll. Each takes two registers.
WORDS_PER_THREAD = 16


class _Workspace:
    """A workspace is a zeroed buffer of slots, with the last epoch that was used in it.

    The buffer and its epoch are created and dropped together, so separate copies of this module cannot confuse each
    other's sums.
    """

    def __init__(self, words: int, device: torch.device) -> None:
        self.words = torch.zeros(words, dtype=torch.int64, device=device)
        self.size = words
        self.epoch = 0


# Launches on a device's default stream run one after the other, so they can share a workspace.
_workspaces: dict[tuple[int, str], _Workspace] = {}
_workspaces_lock = threading.Lock()


def claim_workspace(words: int, device: torch.device, use: str = "sums") -> tuple[torch.Tensor | None, int]:
    """Returns a workspace and a new epoch for one launch on the current stream, or None and 0 if it needs no words.

    The default stream keeps a workspace for each `use`. Any other stream gets a new one, at the cost of clearing it,
    since that is where CUDA graphs are made. A graph replays one epoch, so it must clear its workspace anyway. And
    torch.compile first warms a graph up, with every allocation going to the graph's pool, where nothing may stay.
    PyTorch has no way to ask whether that is happening.
    """
    if not words:
        return None, 0
    if device.type != "cuda" or torch._C._cuda_getCurrentRawStream(device.index) != DEFAULT_STREAM:
        return _Workspace(words, device).words, 1
    key = (device.index, use)
    with _workspaces_lock:
        workspace = _workspaces.get(key)
        if workspace is None or workspace.size < words or workspace.epoch == LAST_EPOCH:
            workspace = _workspaces[key] = _Workspace(power_of_two(words), device)
        workspace.epoch += 1
        if recording := observer.get():
            recording.claimed(workspace.words, partial(claim_workspace, words, device, use))
        return workspace.words, workspace.epoch


@triton.jit
def prefetch(slots: tl.tensor) -> None:
    """Brings a block's own slots into the L2 while its data are loading, so that no reader waits for memory."""
    tl.load(slots, volatile=True)


@triton.jit
def publish_sums(slots: tl.tensor, sums: tl.tensor, epoch: tl.tensor) -> None:
    """Writes each sum, together with the epoch, to its slot."""
    bits = sums.to(tl.uint32, bitcast=True).to(tl.int64)
    tl.store(slots, (epoch.to(tl.int64) << 32) | bits, cache_modifier=".cg")


@triton.jit
def wait_for_sums(slots: tl.tensor, wanted: tl.tensor, epoch: tl.tensor) -> tl.tensor:
    """Polls the wanted slots until all hold this epoch, and returns their sums. The other slots give 0.

    There must be at least one slot for each thread, since two threads that polled the same slot could disagree on
    whether it was ready.
    """
    blank = epoch.to(tl.int64) << 32
    words = tl.load(slots, mask=wanted, other=blank, volatile=True)
    while tl.max(((words >> 32) != epoch).to(tl.int32)) != 0:
        words = tl.load(slots, mask=wanted, other=blank, volatile=True)
    return words.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def poll_for_sums(
    slots: tl.tensor, wanted: tl.tensor, epoch: tl.tensor, POLLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Waits as `wait_for_sums` does on a vector of slots, but gives up after that many polls.

    It returns the sums and the position of the first that is missing. If none is, that is the vector's length.
    """
    blank, position, polls = epoch.to(tl.int64) << 32, tl.arange(0, slots.shape[0]), tl.full((), 1, tl.int32)
    words = tl.load(slots, mask=wanted, other=blank, volatile=True)
    missing = tl.min(tl.where((words >> 32) != epoch, position, slots.shape[0]))
    while (missing < slots.shape[0]) & (polls < POLLS):
        words = tl.load(slots, mask=wanted, other=blank, volatile=True)
        missing, polls = tl.min(tl.where((words >> 32) != epoch, position, slots.shape[0])), polls + 1
    return words.to(tl.int32).to(tl.float32, bitcast=True), missing
