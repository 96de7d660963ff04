"""Backend flags are PyTorch's global settings. This module keeps a kernel's changes to them inside its own calls."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils import _device


class _Flag(NamedTuple):
    """How to read and to set one setting."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]


def _attribute(owner: object, name: str) -> _Flag:
    return _Flag(partial(getattr, owner, name, None), partial(setattr, owner, name))


def _native(name: str) -> _Flag:
    """The flags are read twice in each timed call, and an attribute of `torch.backends` takes far longer than this."""
    return _Flag(getattr(torch._C, f"_get_{name}"), getattr(torch._C, f"_set_{name}"))


def _set_function_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


_backends: Any = torch.backends
# Setting an older TF32 flag sets the newer ones too, and the default tensor type sets the dtype, so those come first.
_FLAGS: list[_Flag] = [
    _Flag(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    *(_native(f"cudnn_{name}") for name in ("allow_tf32", "enabled", "benchmark", "deterministic")),
    *(
        _Flag(partial(torch._C._get_fp32_precision_getter, *at), partial(torch._C._set_fp32_precision_setter, *at))
        for at in (("generic", "all"), ("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"))
    ),
    *(
        _attribute(_backends.cuda.matmul, f"allow_{name}")
        for name in ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation")
    ),
    _native("mkldnn_enabled"),
    *(
        _Flag(getattr(_backends.cuda, f"{name}_sdp_enabled"), getattr(_backends.cuda, f"enable_{name}_sdp"))
        for name in ("flash", "mem_efficient", "math", "cudnn")
    ),
    _Flag(
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda mode: torch._C._set_deterministic_algorithms(mode[0], warn_only=mode[1]),
    ),
    _Flag(torch.get_num_threads, torch.set_num_threads),
    # PyTorch has no call that reads this one, but Python's own arithmetic shows it.
    _Flag(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
    _Flag(
        torch._C._get_default_device,
        lambda device: torch._C._set_default_tensor_type((torch.cuda if device == "cuda" else torch).FloatTensor),
    ),
    _Flag(torch.get_default_dtype, torch.set_default_dtype),
    _Flag(torch.is_grad_enabled, torch._C._set_grad_enabled),
    *(
        _Flag(partial(read, device), partial(write, device))
        for device in ("cpu", "cuda")
        for read, write in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        )
    ),
    # `torch.set_default_device` enters a function mode, and notes it in two more places.
    _Flag(torch.overrides._get_current_function_mode_stack, _set_function_modes),
    _attribute(torch._GLOBAL_DEVICE_CONTEXT, "device_context"),
    _attribute(_device, "CURRENT_DEVICE"),
]
_UNREADABLE = object()


class BackendFlags:
    """The global settings that one kernel has changed, such as TF32, the default device or a TorchFunctionMode."""

    def __init__(self) -> None:
        # The kernel's values, by their flag's position.
        self._changed: dict[int, Any] = {}

    @property
    def has_changes(self) -> bool:
        return bool(self._changed)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside this, the kernel's settings hold, and new ones are noted. After it, the caller's hold again."""
        stock = self.apply()
        try:
            yield
        finally:
            self.restore(stock)

    def apply(self) -> list[Any]:
        """The start of `applied`. It gives the caller's settings, for `restore`."""
        stock = _read()
        for position, value in self._changed.items():
            _FLAGS[position].write(value)
        return stock

    def restore(self, stock: list[Any]) -> None:
        now = _read()
        if self._changed or now != stock:
            self._changed = {
                at: value
                for at, value in enumerate(now)
                if value is not _UNREADABLE and (value != stock[at] or at in self._changed)
            }
        if now != stock:
            for flag, value in zip(_FLAGS, stock, strict=True):
                if value is not _UNREADABLE and _value_of(flag) != value:
                    flag.write(value)


def _read() -> list[Any]:
    try:
        return [read() for read, _ in _FLAGS]
    except RuntimeError:
        return [_value_of(flag) for flag in _FLAGS]


def _value_of(flag: _Flag) -> Any:
    try:
        return flag.read()
    except RuntimeError:
        # PyTorch refuses to read an older TF32 flag once a newer one contradicts it.
        return _UNREADABLE
