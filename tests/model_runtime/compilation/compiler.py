"""Turns each launch of a Triton kernel into a compilation for a GPU that need not be there.

It patches torch and Triton for good, and so has a process to itself.
"""

import re
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton._C.libtriton import nvidia
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.jit import JITFunction

from model_runtime.kernels import gpu


class Compiler:
    """Triton's driver. Make it before any kernel is imported, as they import `capability`."""

    def __init__(self):
        self.gpu, self.to_binary, self.launches = 0, True, []
        self._seen = set()
        triton.runtime.driver.set_active(self)
        triton.knobs.compilation.disable_line_info = True
        triton.knobs.runtime.jit_cache_hook = self._is_repeat
        gpu.capability = lambda device: divmod(self.gpu, 10)
        torch.Tensor.is_cuda = True
        torch.cuda.get_device_properties = lambda _: SimpleNamespace(multi_processor_count=132)
        JITFunction.__getitem__ = lambda kernel, grid: (
            lambda *args, **options: self._launch(kernel, args, options)
        )

    def get_current_device(self):
        return self.gpu  # Triton keeps its kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.gpu, 32)

    def _launch(self, kernel, args, options):
        try:
            with nullcontext() if self.to_binary else _stop_after_allocation():
                compiled = kernel.warmup(*args, grid=(1,), **options)
        except _Allocated as allocated:
            self._record(kernel, *allocated.args)
        else:
            if compiled is not None:
                sizes = compiled.metadata.shared, compiled.metadata.tmem_size
                widths = set(re.findall(r"kWidth = (\d+)", compiled.asm["ttgir"]))
                self._record(kernel, *sizes, sorted(widths), "wgmma" in compiled.asm["ptx"])

    def _record(self, kernel, shared, tensor_columns, widths=(), wgmma=None):
        """`widths` are the neighbouring terms of a product that one thread holds."""
        name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
        memory = {"shared": shared, "columns": tensor_columns or 0}
        self.launches.append({"kernel": name, "widths": widths, "wgmma": wgmma} | memory)

    def _is_repeat(self, *, key, fn, **_):
        """Triton skips a compilation for which this hook is true."""
        variant = self.gpu, self.to_binary, fn.module, fn.name, key
        repeat = variant in self._seen
        self._seen.add(variant)
        return repeat


class _Allocated(Exception):
    """Has the bytes of shared memory and the columns of tensor memory."""


@contextmanager
def _stop_after_allocation():
    """A kernel's memory is laid out before it goes to LLVM and ptxas, which take most time."""
    make_llir = CUDABackend.make_llir

    def allocate(backend, module, *rest):
        def stop(passes, *_):
            passes.run(module, "allocate")
            raise _Allocated(*map(module.get_int_attr, ("ttg.shared", "ttg.tensor_memory_size")))

        with patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", stop):
            make_llir(backend, module, *rest)

    with patch.object(CUDABackend, "make_llir", allocate):
        yield
