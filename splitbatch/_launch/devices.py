"""The GPUs that this machine has, found without importing torch.

The launcher and `doctor` ask libcuda through ctypes. Importing cuda-bindings would slow every
start, and its recent versions cannot load a driver from before CUDA 12, which must be named as
too old.
"""

import ctypes
import logging
import re
from importlib import metadata

from model_specs.formats.precision import Device
from model_specs.sizes.memory import CUDA_CONTEXT, gpu_name
from protocol.config import Config
from protocol.errors import UsageError
from protocol.host import memory_bytes

log = logging.getLogger(__name__)

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # values of CUdevice_attribute
_STUB_LIBRARY, _NO_DEVICE = 34, 100  # values of CUresult


def find_devices(config: Config) -> list[str]:
    if config.device == "cpu":
        return ["cpu"]
    if gpus := usable_gpus():
        return gpus
    cause = "the installed torch is built for the CPU only" if count_gpus() else driver_problem()
    if config.device == "cuda":
        raise UsageError(f"--device cuda cannot be used: {cause or 'no GPU is visible'}")
    if cause:
        log.warning("running on the CPU, since %s; see `splitbatch doctor`", cause)
    return ["cpu"]


def usable_gpus() -> list[str]:
    gpus = count_gpus()
    if gpus and metadata.version("torch").endswith("+cpu"):
        return []
    return [f"cuda:{index}" for index in range(gpus)]


def parse_devices(text: str) -> list[str]:
    if not re.fullmatch(r"cpu(,cpu)*|cuda:\d+(,cuda:\d+)*", text):
        raise UsageError(f"--devices takes a list such as cuda:0,cuda:1 or cpu,cpu, not {text!r}")
    return text.split(",")


def describe(name: str, memory_share: float) -> Device | None:
    """What a rank on this device will have, at the most. None if the driver does not say."""
    if name == "cpu":
        return Device("this machine", memory_bytes(), None)
    driver, gpu, total = _driver(), ctypes.c_int(), ctypes.c_size_t()
    major, minor = ctypes.c_int(), ctypes.c_int()
    if (
        driver is None
        or driver.cuDeviceGet(ctypes.byref(gpu), _index(name))
        or driver.cuDeviceTotalMem_v2(ctypes.byref(total), gpu)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, gpu)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, gpu)
    ):
        return None
    memory = int(total.value * memory_share) - CUDA_CONTEXT
    return Device(gpu_name(name, memory_share), memory, (major.value, minor.value))


def count_gpus() -> int:
    driver, count = _driver(), ctypes.c_int()
    return 0 if driver is None or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def are_peers(one: str, other: str) -> bool:
    driver, first, second, answer = _driver(), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    return not (
        driver is None
        or driver.cuDeviceGet(ctypes.byref(first), _index(one))
        or driver.cuDeviceGet(ctypes.byref(second), _index(other))
        or driver.cuDeviceCanAccessPeer(ctypes.byref(answer), first, second)
    ) and bool(answer.value)


def driver_version() -> tuple[int, int] | None:
    """The latest CUDA that the driver supports."""
    driver, version = _driver(), ctypes.c_int()
    if driver is None or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def driver_problem() -> str | None:
    """Why a driver that is installed does not start. Having no GPU is not a problem."""
    library = _library()
    if library is None or (status := library.cuInit(0)) in (0, _STUB_LIBRARY, _NO_DEVICE):
        return None
    name = ctypes.c_char_p()
    library.cuGetErrorName(status, ctypes.byref(name))
    return f"the NVIDIA driver does not start ({name.value.decode() if name.value else status})"


def _index(name: str) -> int:
    """A bare `cuda` is whichever GPU Ray will pick, for which the first stands in."""
    return int(name.partition(":")[2] or 0)


def _driver() -> ctypes.CDLL | None:
    """It applies CUDA_VISIBLE_DEVICES. Importing torch to ask the same would take seconds."""
    library = _library()
    return None if library is None or library.cuInit(0) else library


def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
