"""Memory that two processes share through a file descriptor, on the host or on a GPU.

Each block is an allocation of its own. A handle from PyTorch's allocator would expose its neighbours too.
"""

import ctypes
import fcntl
import mmap
import os
import weakref

import torch

from opgauge.runtimes.cuda_driver import call

# A GPU maps memory in pages of this size.
PAGE_BYTES = 2**21
# The driver's names for these are CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
# CU_MEM_LOCATION_TYPE_DEVICE and CU_MEM_ACCESS_FLAGS_PROT_READWRITE.
_PINNED, _DESCRIPTOR, _ON_DEVICE, _READ_WRITE = 1, 1, 1, 3
_Word = ctypes.c_uint64


def new_block(nbytes: int, device: torch.device) -> tuple[torch.Tensor, int]:
    """At least this many bytes of zeros, and the descriptor by which another process can map them."""
    nbytes = -(-nbytes // PAGE_BYTES) * PAGE_BYTES
    if device.type == "cpu":
        descriptor = os.memfd_create("opgauge-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(descriptor, nbytes)
        # If the other process could shrink it, this one's next access would be a bus error.
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
        return mapped_block(descriptor, nbytes, device), descriptor
    handle, exported = _Word(), ctypes.c_int()
    properties = (ctypes.c_int * 8)(_PINNED, _DESCRIPTOR, _ON_DEVICE, device.index)
    if nbytes > torch.cuda.mem_get_info(device)[0]:
        torch.cuda.empty_cache()
    call("cuMemCreate", ctypes.byref(handle), _Word(nbytes), properties, _Word(0))
    try:
        block = _on_gpu(handle, nbytes, device).zero_()
        call("cuMemExportToShareableHandle", ctypes.byref(exported), handle, _DESCRIPTOR, _Word(0))
    finally:
        call("cuMemRelease", handle)
    return block, exported.value


def mapped_block(descriptor: int, nbytes: int, device: torch.device) -> torch.Tensor:
    """The block as a tensor of bytes. It stays mapped for as long as any view of it lasts."""
    if device.type == "cpu":
        return torch.frombuffer(mmap.mmap(descriptor, nbytes), dtype=torch.uint8)
    # The driver needs a context, which PyTorch makes only on demand.
    torch.cuda.synchronize(device)
    call("cuMemImportFromShareableHandle", ctypes.byref(handle := _Word()), ctypes.c_void_p(descriptor), _DESCRIPTOR)
    try:
        return _on_gpu(handle, nbytes, device)
    finally:
        call("cuMemRelease", handle)


class _Mapping:
    """A range of a GPU's addresses, in the form that PyTorch can make a tensor of."""

    def __init__(self, address: int, nbytes: int) -> None:
        self.__cuda_array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        weakref.finalize(self, _unmap, _Word(address), _Word(nbytes)).atexit = False


def _on_gpu(handle: _Word, nbytes: int, device: torch.device) -> torch.Tensor:
    address, size, zero = _Word(), _Word(nbytes), _Word(0)
    call("cuMemAddressReserve", ctypes.byref(address), size, zero, zero, zero)
    call("cuMemMap", address, size, zero, handle, zero)
    mapping = _Mapping(address.value, nbytes)
    call("cuMemSetAccess", address, size, (ctypes.c_int * 3)(_ON_DEVICE, device.index, _READ_WRITE), _Word(1))
    return torch.as_tensor(mapping, device=device)


def _unmap(address: _Word, size: _Word) -> None:
    torch.cuda.synchronize()
    call("cuMemUnmap", address, size)
    call("cuMemAddressFree", address, size)
