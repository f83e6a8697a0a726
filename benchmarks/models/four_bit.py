"""The 4-bit products beside those in bf16, on one GPU.

python -m benchmarks.models.four_bit [--tune]

A dense one is timed with its weights unpacked in registers, and widened into scratch memory first.
Where the two meet is where `model_specs/formats/four_bit.py` should switch. --tune tries Hopper's
tilings.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from model_runtime.kernels.operands import GroupScales, Matrices
from model_runtime.kernels.products import experts, four_bit_product, routing
from model_runtime.kernels.products.tile_product import Tiling
from model_runtime.weights.declared import Shard, Weight
from model_runtime.weights.formats.four_bit import FourBit
from model_runtime.weights.formats.four_bit_readers import Matrix
from model_specs.spec import Activation

LLAMA_8B = {"qkv": (6144, 4096), "o": (4096, 4096), "gate": (28672, 4096), "down": (4096, 14336)}
SIZE, EXPERTS, TOP_K = 2880, 32, 4  # of gpt-oss-20b
DEVICE, DTYPE = "cuda", torch.bfloat16
_MOST_ERROR = 0.01

Call = Callable[[], Tensor]


def _matrices(floats: bool, *shape: int) -> tuple[Tensor, GroupScales, Tensor]:
    """In MXFP4, or integers in groups of 128; and the same in bf16."""
    group, shard = 32 if floats else 128, Shard("", shape)
    codes = torch.randint(16, shape, dtype=torch.uint8, device=DEVICE)
    scales = (codes[..., ::group] % 3).float().exp2() / 512
    zeros = None if floats else codes[..., 1::group] % 2 + 7
    stored = Matrix(codes, scales, torch.arange(shape[-1]) // group, zeros).stored(shard)
    weight = Weight([shard], None, shape[0] if len(shape) == 3 else None)
    words, kept = FourBit().assemble(weight, [stored], DTYPE)
    assert kept is not None
    return words, kept, four_bit_product.widen(words, kept, DTYPE)


def _microseconds(call: Call, expected: Tensor) -> float:
    if not (call() - expected).float().norm() < _MOST_ERROR * expected.float().norm():
        raise SystemExit("a product is wrong")
    milliseconds: float = do_bench(call, 5, 30)
    return 1000 * milliseconds


def _report(name: str, operations: int, plain: Call, *others: Call) -> None:
    times = [_microseconds(call, plain()) for call in (plain, *others)]
    cells = (f"{time:8,.0f} us {operations / time / 1e6:4.0f} TFLOP/s" for time in times)
    print(f"{name:>14}", *cells, sep=" | ", flush=True)


def _tilings(parts: int) -> Iterator[Tiling]:
    for (outputs, warps), stages in product([(64, 4), (128, 4), (128, 8), (256, 8)], [3, 4, 6]):
        yield Tiling(outputs // parts, warps, stages)


def _tune(call: Call, table: dict[int, Any], candidates: list[Any]) -> None:
    """Puts each candidate in every row of `table`, of which `call` takes one."""
    times, expected = [], call()
    for candidate in candidates:
        with patch.dict(table, dict.fromkeys(table, candidate)), suppress(OutOfResources):
            times.append((round(_microseconds(call, expected)), candidate))
    print(*(f"{'':>17}{time:8,} us {each}" for time, each in sorted(times)[:3]), sep="\n")


def dense(steps: list[int], tune: bool) -> None:
    for name, (outputs, inputs) in LLAMA_8B.items():
        words, scales, wide = _matrices(False, outputs, inputs)
        for tokens in steps:
            x = torch.randn(tokens, inputs, dtype=DTYPE, device=DEVICE)
            packed = partial(four_bit_product.multiply_packed, x, words, scales, None)
            widened = partial(four_bit_product.multiply_widened, x, words, scales, None)
            plain = partial(torch.mm, x, wide.T)
            _report(f"{name} {tokens}", 2 * tokens * wide.numel(), plain, packed, widened)
            if tune and tokens <= 512:
                _tune(packed, four_bit_product.HOPPER_TILINGS, list(_tilings(1)))


def grouped(steps: list[int], tune: bool) -> None:
    narrow, wide = [], []
    for outputs in (2 * SIZE, SIZE):
        words, scales, values = _matrices(True, EXPERTS, outputs, SIZE)
        bias = torch.randn(EXPERTS, outputs, dtype=DTYPE, device=DEVICE)
        narrow.append(Matrices(words, scales, bias))
        wide.append(Matrices(values, None, bias))

    def layer(x: Tensor, logits: Tensor, matrices: list[Matrices]) -> Tensor:
        counts = torch.empty(EXPERTS, 32, dtype=torch.int32, device=DEVICE)[:, 0]
        chosen = routing.route(logits, TOP_K, True, counts)
        return experts.experts(x, chosen, matrices[0], matrices[1], Activation("clamped"))

    for tokens in steps:
        x, logits = (torch.randn(tokens, n, dtype=DTYPE, device=DEVICE) for n in (SIZE, EXPERTS))
        plain, packed = (partial(layer, x, logits, each) for each in (wide, narrow))
        _report(f"experts {tokens}", 6 * tokens * TOP_K * SIZE**2, plain, packed)
        if tune:
            pairs = list(zip(_tilings(2), _tilings(1), strict=True))
            _tune(packed, experts.HOPPER_FOUR_BIT_TILINGS, pairs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--dense", type=int, nargs="*", default=[16, 128, 256, 512, 1024, 8192])
    parser.add_argument("--experts", type=int, nargs="*", default=[64, 256, 2048, 8192, 16384])
    arguments = parser.parse_args()
    print(f"{'tokens':>14}", *(f"{x:>24}" for x in ("bf16", "in registers", "widened")), sep=" | ")
    grouped(arguments.experts, arguments.tune)
    dense(arguments.dense, arguments.tune)
