"""Maps one process's GPU tensor into another, through the CUDA driver.

torch's own sharing would open the memory in a context on the *source's* GPU, keep counters in
/dev/shm, and unmap only when the last view is collected. Here it is mapped into the context of
the GPU that reads it, and closed at a known moment.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from kv_transfer.wire import IpcHandle, TransferError


def export(tensor: torch.Tensor) -> IpcHandle:
    """The driver shares whole allocations, and torch may have put the tensor anywhere in one."""
    driver = _driver()
    _use(tensor.device)
    base, _ = _call(driver.cuMemGetAddressRange, tensor.data_ptr())
    [handle] = _call(driver.cuIpcGetMemHandle, base)
    # By address, here and in `Mapping`: recent cuda-bindings has no field for a handle's bytes.
    allocation = ctypes.string_at(handle.getPtr(), driver.CU_IPC_HANDLE_SIZE)
    return IpcHandle(allocation, tensor.data_ptr() - int(base))


class Mapping:
    """`tensor` is another process's memory, which stays allocated until `close`."""

    def __init__(
        self,
        handle: IpcHandle,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        like: torch.Tensor,
    ) -> None:
        driver = _driver()
        self._device = like.device
        _use(self._device)
        allocation = driver.CUipcMemHandle()
        ctypes.memmove(allocation.getPtr(), handle.allocation, driver.CU_IPC_HANDLE_SIZE)
        flags = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        [self._base] = _call(driver.cuIpcOpenMemHandle, allocation, flags)
        values = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        storage = torch._C._construct_storage_from_data_pointer(
            int(self._base) + handle.offset, self._device, values * like.itemsize
        )
        self.tensor = like.new_empty(0).set_(storage, 0, shape, strides)

    def close(self) -> None:
        """No kernel may still be reading the tensor."""
        del self.tensor
        _use(self._device)
        _call(_driver().cuIpcCloseMemHandle, self._base)


def _driver() -> Any:
    from cuda.bindings import driver  # only on Linux, and a worker on the CPU does without it

    return driver


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> list[Any]:
    """The function's outputs, which follow its status."""
    try:
        status, *outputs = function(*arguments)
    except RuntimeError as error:
        raise TransferError(f"the CUDA driver cannot be loaded: {error}") from error
    if status != _driver().CUresult.CUDA_SUCCESS:
        raise TransferError(f"{function.__name__} gave {status.name}")
    return outputs


@functools.cache
def _primary_context(index: int) -> object:
    [device] = _call(_driver().cuDeviceGet, index)
    [context] = _call(_driver().cuDevicePrimaryCtxRetain, device)
    return context


def _use(device: torch.device) -> None:
    """Makes torch's context current: the driver, unlike the runtime, does not do so itself."""
    _call(_driver().cuCtxSetCurrent, _primary_context(device.index))
