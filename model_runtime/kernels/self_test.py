"""Tries the kernels that every model needs against their references, on a few made-up rows."""

from collections.abc import Iterator

import torch
from torch import Tensor

from model_runtime.kernels import REFERENCE, Kernels
from model_runtime.kernels.operands import Pages, Splits

_TOLERANCE = 0.03  # of the largest value: well above bfloat16's rounding
_LENGTHS, _QUERY_STARTS = [5, 150], [0, 5, 75]
_HEADS, _KV_HEADS, _BLOCK_SIZE, _BLOCKS = 8, 2, 32, 6


def kernel_problem(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, head_size: int
) -> str | None:
    """Why the kernels cannot be used on this device, if they cannot."""
    expected = dict(_results(REFERENCE, torch.device("cpu"), torch.float32, head_size))
    try:
        for name, result in _results(kernels, device, dtype, head_size):
            error = (result.float().cpu() - expected[name]).abs().max()
            if not error <= _TOLERANCE * expected[name].abs().max():  # NaN too
                return f"the kernel for {name} gives wrong results"
    except Exception as failure:  # Triton's, the C compiler's or CUDA's
        cause = " ".join(str(failure).split())[-300:]
        return f"a kernel cannot be built or run ({type(failure).__name__}: {cause})"
    return None


def _results(
    kernels: Kernels, device: torch.device, dtype: torch.dtype, head_size: int
) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        """Values that every dtype holds exactly."""
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (values * 16).round().div(16).to(device, dtype)

    def ints(values: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    normed, _ = kernels.add_rms_norm(noise(3, 512), noise(3, 512), noise(512), 1e-5)
    activated = kernels.gated_activation(noise(3, 1024))
    assert isinstance(normed, Tensor) and isinstance(activated, Tensor)
    yield "the norm", normed
    yield "the activation", activated

    cache = noise(2, _BLOCKS, _KV_HEADS, _BLOCK_SIZE, head_size)
    pages = Pages(ints(_LENGTHS), ints([0, 1]), ints(list(reversed(range(_BLOCKS)))))
    whole = Splits(ints([[1, 0, 1], [0, 1, 1]]), None)
    split = Splits(ints([[1, 0, 2], [1, 0, 2], [0, 2, 1]]), ints([[1, 0, 2]]))
    for name, splits in ("decode attention", whole), ("split decode attention", split):
        q = noise(len(_LENGTHS), _HEADS, head_size)
        kernels.decode_attention(q, cache, pages, splits, out := torch.zeros_like(q))
        yield name, out
    q = noise(_QUERY_STARTS[-1], _HEADS, head_size)
    kernels.prefill_attention(q, cache, pages, ints(_QUERY_STARTS), out := torch.zeros_like(q))
    yield "prefill attention", out
