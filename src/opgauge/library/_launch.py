"""Keeps the host's share of a call small: plans are made once for each layout, and launches skip Triton's binder."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from opgauge.library._addressing import as_words

# Past this many layouts of one operator, their plans are forgotten.
MOST_PLANS = 4096
# For Triton's interpreter, where any numbers will do.
USUAL_MULTIPROCESSORS = 132
USUAL_CACHE_BYTES = 2**25

_Arguments = ParamSpec("_Arguments")
_Plan = TypeVar("_Plan")


def per_layout(plan: Callable[_Arguments, _Plan]) -> Callable[_Arguments, _Plan]:
    """Caches a function of tensors' shapes, strides, dtypes and devices. Its result must not hold the tensors."""
    plans: dict[tuple[Any, ...], _Plan] = {}

    @wraps(plan)
    def cached(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Plan:
        key = tuple(
            [
                (each.shape, each.stride(), each.dtype, each.device) if isinstance(each, Tensor) else each
                for each in args
            ]
        )
        found = plans.get(key)
        if found is None:
            if len(plans) >= MOST_PLANS:
                plans.clear()
            found = plans[key] = plan(*args, **kwargs)
        return found

    return cached


class Launch:
    """A kernel, its grid, and its last arguments. A call gives the first: tensors, None and unspecialised scalars.

    The first `moves_words` of those are seen as integers. With `follows`, it may start before the kernel ahead of it
    has ended, and must call `wait_for_previous`.
    """

    def __init__(
        self, kernel: Any, blocks: int, *last: Any, warps: int = 4, registers: int | None = None,
        moves_words: int = 0, follows: bool = False,
    ) -> None:  # fmt: skip
        self._kernel, self._grid, self._last = kernel, (blocks, 1, 1), last
        options = {"num_warps": warps, "maxnreg": registers, "launch_pdl": follows}
        self._options = {name: value for name, value in options.items() if value}
        self._moves_words = moves_words
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *first: Any) -> None:
        """The first argument is a tensor."""
        key: list[Any] = []
        values, device = _addresses(first, key), first[0].get_device()
        run = self._compiled.get(tuple(key))
        if run is not None and device == torch._C._cuda_getDevice():
            run(*values, *self._last, stream=torch._C._cuda_getCurrentRawStream(device))
            return
        words = [_as_words(each) for each in first[: self._moves_words]]
        with torch.cuda.device(device):
            compiled = self._kernel[self._grid](*words, *first[len(words) :], *self._last, **self._options)
        if device >= 0:
            self._compiled[tuple(key)] = compiled[self._grid]


def _addresses(arguments: tuple[Any, ...], key: list[Any]) -> list[Any]:
    """Adds to `key` all that Triton compiles in."""
    values: list[Any] = []
    for each in arguments:
        if isinstance(each, Tensor):
            address = each.data_ptr()
            key.append((each.dtype, address % 16 == 0, each.get_device()))
            values.append(address)
        elif type(each) is tuple:
            values.append(tuple(_addresses(each, key)))
        else:
            key.append(type(each))
            values.append(each)
    return values


def _as_words(value: Any) -> Any:
    return tuple(map(as_words, value)) if type(value) is tuple else as_words(value)


@cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return USUAL_MULTIPROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def cache_bytes(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).L2_cache_size) if device.type == "cuda" else USUAL_CACHE_BYTES


@cache
def can_overlap_launches(device: torch.device) -> bool:
    """Hopper can start a kernel while the one that it depends on is ending."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0)
