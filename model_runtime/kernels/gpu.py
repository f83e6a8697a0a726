"""What the Triton kernels know of where they run."""

from functools import cache

import torch
import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
HOPPER = (9, 0)


@cache
def capability(device: torch.device) -> tuple[int, int]:
    """The interpreter, on the CPU, takes the tilings that are tuned for Hopper."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else HOPPER


@cache
def multiprocessors(device: torch.device) -> int:
    """The interpreter takes an H100's."""
    if device.type != "cuda":
        return 132
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count
