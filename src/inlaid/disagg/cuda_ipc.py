"""Device memory that another process can map.

It goes straight to the driver: torch's own sharing would expose a whole block of its allocator, and leave files in
/dev/shm when a process is killed.
"""

import ctypes
from functools import cache
from typing import Any

import torch

LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("content", ctypes.c_ubyte * 64),)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise OSError(f"{name} failed with the CUDA error {status}")


class SharedDeviceMemory:
    """New memory or, given its `handle`, another process's."""

    def __init__(self, device: torch.device, num_bytes: int, handle: bytes | None = None) -> None:
        self._device, self._pointer, self._is_own = device, ctypes.c_uint64(), handle is None
        self._enter_context()
        if handle is None:
            _call("cuMemAlloc_v2", ctypes.byref(self._pointer), ctypes.c_size_t(num_bytes))
            _call("cuIpcGetMemHandle", ctypes.byref(made := _Handle()), self._pointer)
            handle = bytes(made)
        else:
            theirs = _Handle.from_buffer_copy(handle)
            _call("cuIpcOpenMemHandle_v2", ctypes.byref(self._pointer), theirs, LAZY_PEER_ACCESS)
        self.handle = handle
        place = self._pointer.value, False
        self.__cuda_array_interface__ = {"shape": (num_bytes,), "typestr": "|u1", "data": place, "version": 2}

    def close(self) -> None:
        self._enter_context()
        _call("cuMemFree_v2" if self._is_own else "cuIpcCloseMemHandle", self._pointer)

    def _enter_context(self) -> None:
        torch.cuda.set_device(self._device)
        torch.cuda.current_stream().query()  # the runtime makes its context this thread's
