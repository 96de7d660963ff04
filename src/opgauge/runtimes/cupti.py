"""A reader of CUPTI's records, which give the times at which the device started and ended each kernel, copy and fill.

PyTorch ships the library. NVIDIA's own binding must match its version of CUDA, which no requirement can express, so
the four fields that are needed are read here. They lie at the same offsets from CUPTI 12.8 to 13.5.
"""

import atexit
import ctypes
import struct
from functools import cache
from typing import Any, NamedTuple

import torch

BUFFER_BYTES = 2**17
# A forced flush holds back no buffer.
_FORCED = 1
_COPY, _FILL, _KERNEL = 1, 2, 10
_KIND = struct.Struct("I")
# By kind: the word that a fill writes, the start, the end, and the correlation id.
_LAYOUTS = {
    _COPY: struct.Struct("=4xI8xQQ12xI"),
    _FILL: struct.Struct("=4xI8xQQ12xI"),
    _KERNEL: struct.Struct("=4xI8xQQ60xI"),
}
_Address, _Size = ctypes.c_void_p, ctypes.c_size_t
_Lender = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Address), ctypes.POINTER(_Size), ctypes.POINTER(_Size))
_Receiver = ctypes.CFUNCTYPE(None, _Address, ctypes.c_uint32, _Address, _Size, _Size)


class CuptiError(Exception):
    """This is raised if CUPTI cannot be loaded, or refuses to record."""


class Activity(NamedTuple):
    """One piece of the device's work. `launch` rises with each of the host's calls, and the times are in ns."""

    launch: int
    start: int
    end: int
    # The value that it wrote, if it is a fill.
    filled: int | None = None


def load_library() -> Any:
    try:
        return ctypes.CDLL(f"libcupti.so.{str(torch.version.cuda).partition('.')[0]}")
    except OSError as error:
        raise CuptiError(str(error)) from None


class Recorder:
    """This process's use of CUPTI. A process can have only one: use `recorder`.

    Every launch costs more while it records, and PyTorch's profiler cannot run. So it is stopped between measurements.
    """

    def __init__(self) -> None:
        self._library = load_library()
        self._callbacks = _Lender(self._lend), _Receiver(self._receive)
        self._buffers: dict[int, ctypes.Array[ctypes.c_uint64]] = {}
        self._free: list[int] = []
        self._activities: list[Activity] = []
        self._is_recording = False
        # Otherwise CUPTI would deliver its last buffer to an interpreter that has ended.
        atexit.register(self.stop)

    def start(self) -> None:
        if not self._is_recording:
            self._call("cuptiActivityRegisterCallbacks", *self._callbacks)
            for kind in _LAYOUTS:
                self._call("cuptiActivityEnable", kind)
            self._is_recording = True

    def collect(self) -> list[Activity]:
        """All that has been recorded since the last time. The device must be idle."""
        self._library.cuptiActivityFlushAll(_FORCED)
        activities, self._activities = self._activities, []
        return activities

    def stop(self) -> None:
        if self._is_recording:
            self._is_recording = False
            for kind in _LAYOUTS:
                self._library.cuptiActivityDisable(kind)
            self.collect()

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            text = ctypes.c_char_p(b"unknown error")
            self._library.cuptiGetResultString(status, ctypes.byref(text))
            raise CuptiError(f"{name} gave {(text.value or b'').decode()}")

    def _lend(self, address: Any, nbytes: Any, most_records: Any) -> None:
        if not self._free:
            buffer = (ctypes.c_uint64 * (BUFFER_BYTES // 8))()
            self._buffers[ctypes.addressof(buffer)] = buffer
            self._free.append(ctypes.addressof(buffer))
        address[0], nbytes[0], most_records[0] = self._free.pop(), BUFFER_BYTES, 0

    def _receive(self, _context: int, _stream: int, address: int, _nbytes: int, used: int) -> None:
        buffer, record = self._buffers[address], _Address()
        arguments, advance = (buffer, _Size(used), ctypes.byref(record)), self._library.cuptiActivityGetNextRecord
        while used and not advance(*arguments):
            offset = (record.value or 0) - address
            [kind] = _KIND.unpack_from(buffer, offset)
            if layout := _LAYOUTS.get(kind):
                word, start, end, launch = layout.unpack_from(buffer, offset)
                self._activities.append(Activity(launch, start, end, word if kind == _FILL else None))
        self._free.append(address)


recorder = cache(Recorder)
