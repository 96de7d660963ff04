"""Rests and wakes PyTorch's threads, for two processes that take turns on the same cores.

After a parallel operator, OpenMP's threads spin for milliseconds in case another follows. That would take cores from
the other process, and so from a timed call. Calls on a GPU do not use those threads, so there this does nothing.
"""

import ctypes

import torch

from opgauge.runtimes.runtime import Runtime

_SOFT_PAUSE = 1
# PyTorch splits an operator among its threads only above this many elements for each.
_GRAIN = 2**15

_pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)


def rest_threads(runtime: Runtime) -> None:
    if _pause is not None and not runtime.launches and torch.get_num_threads() > 1:
        _pause(_SOFT_PAUSE)


def wake_threads(runtime: Runtime) -> None:
    """Leaves them spinning, as the copying of a call's inputs does."""
    if not runtime.launches and torch.get_num_threads() > 1:
        torch.empty(2 * _GRAIN, dtype=torch.uint8, device="cpu").fill_(1)
