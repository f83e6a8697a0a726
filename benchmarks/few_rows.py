"""Llama-3.1-8B's FP8 layer in steps of few rows, on Hopper: python -m benchmarks.few_rows [--tune]

Each product is timed in a CUDA graph, together with the kernel that quantises its input, over more
copies of its weights than the L2 cache holds. Where ours stops beating cuBLAS is where FEW_TOKENS
belongs. Decode attention is timed on rows as uneven as those that end a job of open-ended answers.
--tune instead tries other tilings and amounts of prefetching.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise, product
from statistics import median
from unittest.mock import patch

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from benchmarks.kernels import HEADS, KV_HEADS, SIZE, paged, splits_of
from benchmarks.models.four_bit import LLAMA_8B
from model_runtime.kernels import REFERENCE, early_launch, pointwise
from model_runtime.kernels.attention.decode_attention import decode_attention
from model_runtime.kernels.operands import FP8, PER_TOKEN, Quantized
from model_runtime.kernels.products.channel_product import (
    Tiling,
    channel_product,
    choose_tiling,
    tile_rows,
)
from model_runtime.step.capture import capture, side_stream

DEVICE, DTYPE = "cuda", torch.bfloat16
_ROTATED_BYTES, _MOST_ERROR, _LONGEST = 400 << 20, 0.01, 8192

Multiply = Callable[[Quantized, Tensor, Tensor], Tensor]


def _microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """Of one call, in a graph that makes each four times."""

    def step() -> Tensor:
        for call in [*calls] * 4:
            call()
        return torch.empty(0)

    with side_stream():
        calls[0]()
        graph, _ = capture(step, torch.cuda.graph_pool_handle())
    events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds: list[float] = [first.elapsed_time(second) for first, second in pairwise(events)]
    return 1000 * median(milliseconds) / (4 * len(calls))


@cache
def _copies(name: str) -> tuple[list[Tensor], Tensor]:
    values, scales, *_ = REFERENCE.quantize(torch.randn(LLAMA_8B[name], device=DEVICE))
    return [values.clone() for _ in range(-(-_ROTATED_BYTES // values.nbytes))], scales


def _input(name: str, rows: int) -> Callable[[], object]:
    """The kernel that comes before this matrix in a layer."""
    inputs = LLAMA_8B[name][1]
    x = torch.randn(rows, 2 * inputs if name == "down" else inputs, dtype=DTYPE, device=DEVICE)
    if name == "down":
        return partial(pointwise.gated_activation, x, PER_TOKEN)
    if name == "o":
        return partial(pointwise.quantize, x)
    residual, weight = torch.randn_like(x), torch.randn_like(x[0])
    return lambda: pointwise.add_rms_norm(x, residual, weight, 1e-5, PER_TOKEN)[0]


def _cublas(x: Quantized, weight: Tensor, scales: Tensor) -> Tensor:
    return torch._scaled_mm(
        x.values, weight.T, x.scales, scales.T, out_dtype=x.dtype, use_fast_accum=True
    )


def _time(name: str, rows: int, multiply: Multiply, early: bool) -> float:
    (weights, scales), before = _copies(name), _input(name, rows)

    def pair(weight: Tensor) -> tuple[Quantized, Tensor]:
        x = before()
        assert isinstance(x, Quantized)
        return x, multiply(x, weight, scales)

    with patch.object(early_launch, "FEW_TOKENS", rows if early else 0):
        x, got = pair(weights[0])
        expected = REFERENCE.channel_product(x, weights[0], scales).float()
        if not (got - expected).norm() < _MOST_ERROR * expected.norm():
            raise SystemExit(f"the product for {name} is wrong at {rows} rows")
        return _microseconds([partial(pair, weight) for weight in weights])


def _cell(size: int, microseconds: float) -> str:
    return f"{microseconds:6.1f} us {size / microseconds / 1e6:4.2f} TB/s"


def products(steps: list[int]) -> None:
    ways: dict[str, tuple[Multiply, bool]] = {
        "cuBLAS": (_cublas, False),
        "ours, not early": (channel_product, False),
        "ours": (channel_product, True),
    }
    sizes = {name: math.prod(shape) for name, shape in LLAMA_8B.items()}
    sizes["layer"] = sum(sizes.values())
    print(f"{'matrix, rows':>12}", *(f"{way:>19}" for way in ways), sep=" | ")
    for rows in steps:
        times = {name: [_time(name, rows, *way) for way in ways.values()] for name in LLAMA_8B}
        times["layer"] = list(map(sum, zip(*times.values(), strict=True)))
        for name, own in times.items():
            print(f"{name:>8} {rows:3}", *(_cell(sizes[name], x) for x in own), sep=" | ")


def tune(steps: list[int]) -> None:
    """A search from the chosen tiling: first the tile, then its pipeline, then the prefetching."""
    changes: list[list[dict[str, int]]] = [
        [{"height": h, "fold": f, "stages": 4} for h, f in product((64, 128), (1, 2))],
        [{"step": 128, "stages": 8}, {"step": 256, "stages": 3}, {"step": 256, "stages": 6}],
        [{"prefetched": megabytes << 20} for megabytes in (0, 4, 8, 16, 24)],
    ]
    for rows, (name, shape) in product(steps, LLAMA_8B.items()):
        chosen = choose_tiling(*shape, tile_rows(rows), _copies(name)[1].device)
        times: dict[Tiling, float] = {}
        best = chosen
        for alternatives in changes:
            for tiling in {best, *(best._replace(**x) for x in alternatives)} - set(times):
                with suppress(OutOfResources):
                    times[tiling] = _time(name, rows, partial(channel_product, tiling=tiling), True)
            best = min(times, key=times.__getitem__)
        for label, tiling in ("chosen", chosen), ("best", best):
            print(f"{name:>4} {rows:3} {label:>6} {_cell(math.prod(shape), times[tiling])}", tiling)


def attention(steps: list[int]) -> None:
    """A row is as old as it takes 1,000 rows to become so few, and older by its age back then."""
    count = max(*steps, 128)
    cache, pages = paged(count, _LONGEST, FP8)
    for rows in steps:
        prompts = (16 + torch.empty(count).log_normal_(5.7, 0.9)).clamp(max=4000)
        ages = 500 * math.log(1000 / rows) + torch.empty(count).exponential_(1 / 400)
        pages.lengths.copy_(prompts + ages.clamp(max=4096))
        parts = [pages.part(slice(n * rows, (n + 1) * rows)) for n in range(min(count // rows, 32))]
        size = sum(int(part.lengths.sum()) for part in parts) // len(parts) * 2 * KV_HEADS * SIZE
        q, out = torch.randn(2, rows, HEADS, SIZE, dtype=DTYPE, device=DEVICE)
        calls = [partial(decode_attention, q, cache, x, splits_of(cache, x), out) for x in parts]
        print(f"attention, {rows:3} rows: {_cell(size, _microseconds(calls))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--rows", type=int, nargs="+", help="at most 128")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if arguments.tune:
        tune(arguments.rows or [16, 64])
    else:
        products(arguments.rows or [1, 16, 32, 64, 128])
        attention(arguments.rows or [1, 4, 16, 32, 64, 128])
