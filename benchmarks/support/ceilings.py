"""What the GPU allows, and the limit that follows for a fixed-length workload."""

import time
from collections.abc import Callable
from functools import cache
from statistics import fmean
from typing import NamedTuple

import torch

from model_runtime.kernels.reference.pointwise import quantize
from model_specs.sizes.cache_layout import layer_groups
from model_specs.sizes.memory import weight_bytes
from model_specs.spec import DeltaNetSpec, DenseSpec, ModelSpec

_ATTENTION_FLOPS = 600e12  # the best causal attention seen on an H100
_MEMORY = 78e9  # for weights, KV and state


class Ceilings(NamedTuple):
    flops: float  # bf16 matrix products, sustained
    layer_flops: float  # the same, or in FP8
    bandwidth: float  # bytes per second

    def __str__(self) -> str:
        return (
            f"bf16 {self.flops / 1e12:.0f} TFLOP/s, layers {self.layer_flops / 1e12:.0f} TFLOP/s, "
            f"memory {self.bandwidth / 1e12:.2f} TB/s"
        )

    def limit(self, spec: ModelSpec, prompt: int, output: int, kv_item_size: int) -> float:
        """Output tokens/s if matrix work, prefill attention and KV reads each ran at its best.

        The MLPs cost the larger of their arithmetic and one read of their weights in each step,
        which has as many rows as fit at their mean length. A recurrent state costs a read and a
        write in each step, so deferred writes can pass this limit.
        """
        hidden, tokens = spec.hidden_size, prompt + output - 1
        row_bytes = kv_item_size * sum(
            group.token_values() * _mean_seen(prompt, prompt + output, group.window)
            for group in layer_groups(spec)
        )
        state_bytes = 4 * sum(x.heads * x.key_size * x.value_size for x in spec.recurrences)
        rows = (_MEMORY - weight_bytes(spec, 1, 2)) / (row_bytes + state_bytes)
        weight_size = 0.5 if spec.weight_format == "4-bit" else 1 if spec.fp8 else 2
        seconds = 2 * hidden * spec.vocab_size * output / self.flops
        seconds += (row_bytes + 2 * state_bytes) * (output - 1) / self.bandwidth
        for layer in spec.layer_specs:
            if isinstance(x := layer.mixer, DeltaNetSpec):
                width = 2 * x.key_heads * x.key_size + 3 * x.heads * x.value_size
            else:
                q_width = x.heads * x.head_size
                kv_width = 2 * x.kv_heads * x.head_size * (x.kv_layer is None)
                width = (2 + x.output_gate) * q_width + kv_width
                seconds += 4 * q_width * prompt * _mean_seen(0, prompt, x.window) / _ATTENTION_FLOPS
            seconds += 2 * hidden * width * tokens / self.layer_flops
            for mlp in layer.mlps:
                experts, top_k = (1, 1) if isinstance(mlp, DenseSpec) else (mlp.experts, mlp.top_k)
                arithmetic = 2 * top_k * tokens / self.layer_flops
                reads = experts * weight_size * output / rows / self.bandwidth
                seconds += 3 * hidden * mlp.size * max(arithmetic, reads)
        return output / seconds


@cache
def _mean_seen(first: int, end: int, window: int | None) -> float:
    """The tokens that the queries at these positions attend to, on average."""
    return fmean(min(position + 1, window or end) for position in range(first, end))


def measure(fp8: bool) -> Ceilings:
    x, weight = (torch.randn(n, 4096, device="cuda").bfloat16() for n in (8192, 28672))
    work = 2 * x.numel() * len(weight)
    flops = layer_flops = work / _sustained(lambda: x @ weight.T, 1.0)
    if fp8:
        (a, a_scales, dtype, _), (b, b_scales, *_) = quantize(x), quantize(weight)
        operands = a, b.T, a_scales, b_scales.T
        layer_flops = work / _sustained(
            lambda: torch._scaled_mm(*operands, out_dtype=dtype, use_fast_accum=True), 1.0
        )
    source, target = torch.randn(2, 1 << 29, device="cuda")
    bandwidth = 2 * source.nbytes / _sustained(lambda: target.copy_(source), 0.2)
    return Ceilings(flops, layer_flops, bandwidth)


def _sustained(work: Callable[[], object], seconds: float) -> float:
    """Seconds per call, after running as long again for the clocks to settle under the load."""
    for _ in range(2):
        began, calls = time.perf_counter(), 0
        while time.perf_counter() - began < seconds:
            for _ in range(20):
                work()
            torch.cuda.synchronize()
            calls += 20
    return (time.perf_counter() - began) / calls
