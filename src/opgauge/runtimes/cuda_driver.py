"""The few calls of CUDA's driver that PyTorch does not offer. They act on the context that PyTorch has made current."""

import ctypes
from functools import cache

import torch

_OUT_OF_MEMORY = 2
_EQUAL = 1


def has_driver() -> bool:
    """On an AMD GPU there is none."""
    return not torch.version.hip


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    """Raises a RuntimeError if the call fails, as PyTorch's own do. A plain integer is passed as 32 bits."""
    if status := getattr(_library(), name)(*arguments):
        text = ctypes.c_char_p(b"unknown error")
        _library().cuGetErrorString(status, ctypes.byref(text))
        error = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"CUDA error: {name}: {(text.value or b'').decode()}")


def write_word(address: int, value: int, stream: torch.cuda.Stream) -> None:
    """Queues a fill of four bytes."""
    words = ctypes.c_size_t(1)
    call("cuMemsetD32Async", ctypes.c_uint64(address), value, words, ctypes.c_void_p(stream.cuda_stream))


def wait_for_word(address: int, value: int, stream: torch.cuda.Stream) -> None:
    """Holds the stream's later work until four bytes have this value. Meanwhile the GPU is free for other work."""
    call("cuStreamWaitValue32_v2", ctypes.c_void_p(stream.cuda_stream), ctypes.c_uint64(address), value, _EQUAL)


def reset_persisting_lines() -> None:
    """Lets the L2 evict the lines that a kernel has asked it to keep. A device that has no such lines refuses this."""
    _library().cuCtxResetPersistingL2Cache()
