"""A stand-in for libcuda's IPC calls on shared files, so that the IPC transport runs with no GPU.

Everything above the driver is the real code: the choice of transport, the calls to the source,
the tensor made from a raw address, and the closing of the mapping.
"""

import ctypes
import mmap
import os
from pathlib import Path

import torch

from kv_transfer import cuda_driver, endpoint
from model_runtime.cache.pool import memory_of

OFFSET = 512  # of a pool in its allocation
INVALID_HANDLE = 400


class HostDriver:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.allocations = {}  # base address -> (file name, size)
        self.mapped = {}  # base address -> mmap

    def install(self, patch):
        patch.setattr(cuda_driver, "_driver", lambda: self)
        patch.setattr(cuda_driver, "_use", lambda device: None)
        patch.setattr(endpoint, "device_type", lambda pool: "cuda")

    def adopt(self, *pools):
        """Moves a rank's pools into memory that other processes can map."""
        name, size = os.urandom(32).hex(), OFFSET + len(memory_of(pools))
        memory = torch.from_file(str(self.folder / name), True, size, dtype=torch.uint8)
        self.allocations[memory.data_ptr()] = (name, size)
        values = memory[OFFSET:].copy_(memory_of(pools))
        for pool in pools:
            pool.data = values.view(pool.data.dtype).as_strided(pool.data.shape, pool.data.stride())

    def cuMemGetAddressRange_v2(self, base, size, address):
        base._obj.value = max(start for start in self.allocations if start <= address.value)
        size._obj.value = self.allocations[base._obj.value][1]

    def cuIpcGetMemHandle(self, handle, base):
        ctypes.memmove(handle, self.allocations[base.value][0].encode(), 64)

    def cuIpcOpenMemHandle_v2(self, base, handle, flags):
        path = self.folder / bytes(handle).decode()
        if not path.exists():
            return INVALID_HANDLE
        with path.open("r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        base._obj.value = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.mapped[base._obj.value] = memory

    def cuIpcCloseMemHandle(self, base):
        self.mapped.pop(base.value).close()

    def cuGetErrorName(self, status, name):
        name._obj.value = b"CUDA_ERROR_INVALID_HANDLE"
