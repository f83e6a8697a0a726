"""The GPUs that this machine has, found without importing torch."""

import ctypes
import logging
import re
from importlib import metadata

from protocol.config import Config
from protocol.errors import UsageError

log = logging.getLogger(__name__)


def find_devices(config: Config) -> list[str]:
    if config.device == "cpu":
        return ["cpu"]
    gpus = _count_gpus()
    if gpus and not metadata.version("torch").endswith("+cpu"):
        return [f"cuda:{index}" for index in range(gpus)]
    cause = "the installed torch is built for the CPU only" if gpus else "no GPU is visible"
    if config.device == "cuda":
        raise UsageError(f"--device cuda cannot be used: {cause}")
    if gpus:
        log.warning("running on the CPU, since %s", cause)
    return ["cpu"]


def parse_devices(text: str) -> list[str]:
    if not re.fullmatch(r"cpu(,cpu)*|cuda:\d+(,cuda:\d+)*", text):
        raise UsageError(f"--devices takes a list such as cuda:0,cuda:1 or cpu,cpu, not {text!r}")
    return text.split(",")


def _count_gpus() -> int:
    """Asks the driver, which applies CUDA_VISIBLE_DEVICES. Importing torch would take seconds."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value
