"""A stand-in for libcuda's IPC calls on shared files, so that the IPC transport runs with no GPU.

Everything above the driver is the real code: the choice of transport, the calls to the source,
cuda-bindings' types, the tensor made from a raw address, and the closing of the mapping.
"""

import ctypes
import mmap
import os
from pathlib import Path

import torch
from cuda.bindings import driver

from kv_transfer import cuda_driver, endpoint
from model_runtime.cache.pool import memory_of

OFFSET = 512  # of a pool in its allocation
SUCCESS = driver.CUresult.CUDA_SUCCESS


class HostDriver:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.allocations = {}  # base address -> (file name, size)
        self.mapped = {}  # base address -> mmap

    def install(self, patch):
        for name in dir(self):
            if name.startswith("cu"):
                patch.setattr(driver, name, getattr(self, name))
        patch.setattr(cuda_driver, "_use", lambda device: None)
        patch.setattr(endpoint, "device_type", lambda pool: "cuda")

    def adopt(self, *pools):
        """Moves a rank's pools into memory that other processes can map."""
        # The file is named by its handle, in which a zero byte must not end anything.
        name, size = "00" + os.urandom(63).hex(), OFFSET + len(memory_of(pools))
        memory = torch.from_file(str(self.folder / name), True, size, dtype=torch.uint8)
        self.allocations[memory.data_ptr()] = (name, size)
        values = memory[OFFSET:].copy_(memory_of(pools))
        for pool in pools:
            pool.data = values.view(pool.data.dtype).as_strided(pool.data.shape, pool.data.stride())

    def cuMemGetAddressRange(self, address):
        base = max(start for start in self.allocations if start <= address)
        return SUCCESS, driver.CUdeviceptr(base), self.allocations[base][1]

    def cuIpcGetMemHandle(self, base):
        handle = driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), bytes.fromhex(self.allocations[int(base)][0]), 64)
        return SUCCESS, handle

    def cuIpcOpenMemHandle(self, handle, flags):
        path = self.folder / ctypes.string_at(handle.getPtr(), 64).hex()
        if not path.exists():
            return driver.CUresult.CUDA_ERROR_INVALID_HANDLE, None
        with path.open("r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.mapped[base] = memory
        return SUCCESS, driver.CUdeviceptr(base)

    def cuIpcCloseMemHandle(self, base):
        self.mapped.pop(int(base)).close()
        return (SUCCESS,)
