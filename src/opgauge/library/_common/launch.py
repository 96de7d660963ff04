"""These helpers launch Triton kernels with little time spent on the host.

A kernel plans its tiles once for each layout of its arguments, and later launches skip Triton's argument binding.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from triton import knobs

from .addressing import as_words

# Past this many layouts of one operator, their plans are forgotten.
MOST_PLANS = 4096
# These stand in for a GPU's figures in Triton's interpreter, where any numbers will do.
USUAL_MULTIPROCESSORS = 132
USUAL_CACHE_BYTES = 2**25
USUAL_SHARED_BYTES = 227 * 1024

_Arguments = ParamSpec("_Arguments")
_Plan = TypeVar("_Plan")
# The `Recording` that is to be told of each launch, if any.
observer: ContextVar[Any] = ContextVar("observer", default=None)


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
    """A launch is a Triton kernel together with its grid and its last arguments, ready to be called many times.

    A call supplies the first arguments. They may be tensors, None, or scalars on which the kernel does not specialize.
    The first `as_integers` of them are viewed as integers, for a kernel that only moves bits.

    With `pdl`, it is a programmatic dependent launch. It may start before the kernel ahead of it in the stream has
    ended, and must call `wait_for_primary` before it reads that kernel's results.

    With `asserts`, the kernel's calls of `tl.device_assert` are compiled in. As with ATen's, one that fails is reported
    at the next synchronisation, and ends the process's use of the device.
    """

    def __init__(
        self, kernel: Any, blocks: int, *last: Any, warps: int = 4, registers: int | None = None,
        as_integers: int = 0, pdl: bool = False, asserts: bool = False,
    ) -> None:  # fmt: skip
        self._kernel, self._grid, self._last = kernel, (blocks, 1, 1), last
        # Triton's backend for ROCm has no limit on registers, and refuses the option.
        options = {"num_warps": warps, "maxnreg": None if torch.version.hip else registers, "launch_pdl": pdl}
        self._options = {name: value for name, value in options.items() if value}
        if asserts:
            # By itself, `debug` would also check every integer operation for overflow.
            self._options |= {"debug": True, "sanitize_overflow": False}
        self._as_integers = as_integers
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, *first: Any) -> None:
        """Launches the kernel on the current stream of the first argument's device. That argument must be a tensor."""
        key: list[Any] = []
        values, place = _addresses(first, key), current_place(first[0])
        found, recording = self._compiled.get(tuple(key)), observer.get()
        if found is not None and place and not has_hooks():
            run, function, metadata, compiled = found
            # This is the call that Triton ends in. The Nones stand for its two hooks and for what it would tell them.
            head = *self._grid, place[1], function, metadata, None, None, None
            run(*head, *values, *self._last)
            if recording:
                recording.launched(compiled, head, first, self._last)
            return
        if recording:
            recording.give_up()
        words = [_as_words(each) for each in first[: self._as_integers]]
        with torch.cuda.device(first[0].get_device()):
            compiled = self._kernel[self._grid](*words, *first[len(words) :], *self._last, **self._options)
        if place:
            # The compiled kernel is kept too, since its function may be unloaded with it.
            self._compiled[tuple(key)] = compiled.run, compiled.function, compiled.packed_metadata, compiled


def current_place(tensor: Tensor) -> tuple[int, int] | None:
    """Returns the current GPU and the handle of its current stream, if the tensor is on that GPU."""
    if tensor.is_cuda and (device := tensor.get_device()) == torch._C._cuda_getDevice():
        return device, torch._C._cuda_getCurrentRawStream(device)
    return None


def has_hooks() -> bool:
    """Whether a profiler has asked Triton to tell it of each launch. A hook is a chain of functions, one, or None."""
    before, after = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


def _addresses(arguments: tuple[Any, ...], key: list[Any]) -> list[Any]:
    """Replaces tensors with their addresses, and adds to `key` everything about them that Triton compiles in."""
    values: list[Any] = []
    for each in arguments:
        if isinstance(each, Tensor):
            address = each.data_ptr()
            key += each.dtype, address % 16 == 0, each.get_device()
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


def shared_bytes(device: torch.device) -> int:
    """Returns the most shared memory that one block may use. PyTorch does not say on ROCm, where 64 KiB is safe."""
    if device.type != "cuda":
        return USUAL_SHARED_BYTES
    return int(getattr(torch.cuda.get_device_properties(device), "shared_memory_per_block_optin", 2**16))


@cache
def supports_pdl(device: torch.device) -> bool:
    """Whether the device has programmatic dependent launch, which NVIDIA added in Hopper."""
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device) >= (9, 0)
