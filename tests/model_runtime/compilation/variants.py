"""What is compiled for which GPUs.

Attention's shape is its dtype, the KV's dtype, the head size, the block size, and the query heads
for each KV head. A product's memory depends on its tiling and number format, not on its size.
"""

from functools import partial
from typing import NamedTuple

from torch import bfloat16, float16, float32

from model_runtime.kernels.operands import FP8, PER_BLOCK, PER_TOKEN
from model_specs.spec import GELU_TANH, Activation
from tests.model_runtime.compilation import calls
from tests.model_runtime.compilation.gpus import EVERY, HOPPER, WITH_FP8


class Variant(NamedTuple):
    to_binary: bool  # or only until its memory is laid out, which takes half the time or less
    gpus: tuple[int, ...]
    call: partial


def binary(gpus, call, *args, **options):
    return Variant(True, gpus, partial(call, *args, **options))


def memory(gpus, call, *args, **options):
    return Variant(False, gpus, partial(call, *args, **options))


USUAL, USUAL_FP8 = (bfloat16, bfloat16, 128, 32, 16), (bfloat16, FP8, 128, 32, 16)
WIDEST = (float32, float32, 256, 64, 64)
LARGEST, LARGEST_FP8 = (bfloat16, bfloat16, 512, 32, 8), (bfloat16, FP8, 512, 32, 8)
GEMMA_HEADS = (bfloat16, bfloat16, 256, 32, 2)
GPT_OSS = {"hidden": 2880, "size": 2880, "activation": Activation("clamped")}
GEMMA = {"hidden": 2816, "size": 704, "activation": GELU_TANH}
INT4, MXFP4, NVFP4 = calls.FourBit(False, 128), calls.FourBit(True, 32), calls.FourBit(True, 16)

# Each kernel as a binary for each GPU, and the variants that come nearest to a GPU's limit.
TIGHTEST = [
    binary(EVERY, calls.copy_blocks),
    binary(EVERY, calls.sample, bfloat16),
    binary(EVERY, calls.route, bfloat16, 128, 8),
    binary(EVERY, calls.rope, *USUAL),
    binary((80,), calls.pointwise, bfloat16, 8192, None),
    binary(WITH_FP8, calls.pointwise, bfloat16, 8192, PER_BLOCK._replace(keeps_exact=True)),
    binary(EVERY, calls.attention, *USUAL),
    binary(EVERY, calls.encoder, float16, 16),
    binary((89, 90), calls.decode, *USUAL_FP8),
    binary(HOPPER, calls.prefill, *USUAL_FP8, flat=True),
    memory(HOPPER, calls.prefill, *LARGEST_FP8, flat=True),
    binary(HOPPER, calls.gate, bfloat16),
    binary(HOPPER, calls.gate, "channel"),
    binary(HOPPER, calls.channel_product, [64], 4096, bias=True),
    binary((80,), calls.experts, bfloat16, steps=[2]),
    binary(WITH_FP8, calls.experts, "block", steps=[2]),
    binary(WITH_FP8, calls.block_product, steps=[2]),
    binary(EVERY, calls.four_bit_product, INT4._replace(reordered=True), steps=[2, 768]),
    binary((80,), calls.gate_heads, bfloat16, 32, 128, None),
    binary(WITH_FP8, calls.gate_heads, bfloat16, 48, 128, PER_BLOCK),
    binary(HOPPER, calls.delta_rule, bfloat16),
    binary((80, 89, 100, 120), calls.delta_rule, float16, 16, 3, 1),
    binary(EVERY, calls.delta_by_token, float16, 16, 3, 1),
    binary(EVERY, calls.linear, bfloat16, steps=[1]),
    memory((89,), calls.attention, *WIDEST),
    memory((89,), calls.windowed, *LARGEST),
    memory(HOPPER, calls.experts, bfloat16),
    memory((89, 90), calls.experts, "block"),
    memory((89, 90), calls.block_product),
]

OTHERS = [
    memory(EVERY, calls.attention, bfloat16, bfloat16, 256, 64, 64),
    memory((90, 100, 120), calls.attention, *USUAL_FP8),
    memory((89, 100), calls.attention, bfloat16, FP8, 256, 64, 64),
    memory((100, 120), calls.attention, *WIDEST),
    memory((89,), calls.attention, float32, float32, 128, 16, 64),
    memory((89,), calls.attention, float32, FP8, 256, 16, 64),
    memory((89, 120), calls.decode, bfloat16, bfloat16, 256, 16, 32),
    binary(EVERY, calls.windowed, *LARGEST),
    binary(WITH_FP8, calls.windowed, *LARGEST_FP8),
    binary(EVERY, calls.windowed, bfloat16, bfloat16, 256, 32, 2),
    binary(WITH_FP8, calls.windowed, bfloat16, FP8, 64, 32, 8),
    binary(EVERY, calls.encoder, float16, 64),
    binary((80, 90), calls.encoder, bfloat16, 32),
    binary((89, 90), calls.encoder, float32, 64),
    memory((89,), calls.encoder, bfloat16, 128),
    memory((89,), calls.encoder, float32, 256),
    # The smallest tiles, which a tensor core may refuse.
    binary((80, 90, 100), calls.attention, float16, float16, 16, 16, 1),
    binary(WITH_FP8, calls.decode, float16, FP8, 16, 16, 1, merges=4),
    binary(HOPPER, calls.decode, *USUAL, overlaps=True),
    binary(HOPPER, calls.decode, *USUAL_FP8, overlaps=True),
    binary(HOPPER, calls.prefill, float16, float16, 64, 16, 1, flat=True),
    binary(HOPPER, calls.prefill, bfloat16, FP8, 256, 32, 2, flat=True, window=1024),
    binary(HOPPER, calls.prefill, *GEMMA_HEADS, flat=True, window=1024, images=True),
    binary(EVERY, calls.prefill, *GEMMA_HEADS, window=1024, images=True),
    binary(WITH_FP8, calls.rope, float32, FP8, 256, 64, 64),
    binary(WITH_FP8, calls.pointwise, bfloat16, 53248, PER_TOKEN),
    binary(WITH_FP8, calls.rope, bfloat16, FP8, 256, 32, 8, turning=64),
    binary(WITH_FP8, calls.gate_heads, bfloat16, 16, 256, PER_TOKEN, normed=False),
    binary((80, 89, 100, 120), calls.delta_rule, bfloat16),
    binary(HOPPER, calls.delta_rule, float16, 16, 3, 1),
    binary((89, 90), calls.delta_rule, float32),
    binary(EVERY, calls.experts, float32),
    memory((80, 89, 100, 120), calls.experts, bfloat16),
    memory((100, 120), calls.experts, "block"),
    memory((100, 120), calls.block_product),
    memory(WITH_FP8, calls.experts, "channel"),
    binary(HOPPER, calls.experts, "block", hidden=2064, size=144),  # in no whole number of blocks
    binary(WITH_FP8, calls.block_product, steps=[8192], outputs=2064, inputs=2064),
    binary((80, 90), calls.experts, bfloat16, **GPT_OSS),
    binary((89, 90), calls.experts, "channel", **GPT_OSS),
    binary((89, 90), calls.experts, "channel", **GEMMA),
    binary(EVERY, calls.route, bfloat16, 128, 8, scaled=True),
    binary(HOPPER, calls.gate, "channel", activation=GELU_TANH),
    *(binary(HOPPER, calls.channel_product, [1, 32, 64], n) for n in (4096, 6144, 12288, 57344)),
    binary(WITH_FP8, calls.pointwise, bfloat16, 2112, PER_TOKEN, GELU_TANH),
    binary(EVERY, calls.experts, MXFP4, **GPT_OSS),
    binary((89, 90), calls.experts, calls.FourBit(False, 16, float16)),
    binary(EVERY, calls.reorder_for_experts),
    binary((89,), calls.experts, NVFP4._replace(dtype=float32), steps=[2]),
    binary(EVERY, calls.four_bit_product, NVFP4, outputs=544, inputs=1056),  # in no whole tiles
    binary(EVERY, calls.four_bit_product, calls.FourBit(False, 16, float16)),
    binary((89, 90), calls.four_bit_product, INT4._replace(dtype=float32)),
]

# Those of `--reproducible`, in which a tensor core must always take the same terms together.
FIXED_ORDER = [
    binary(EVERY, calls.fixed_order, *USUAL),
    binary(WITH_FP8, calls.fixed_order, *USUAL_FP8),
    binary(HOPPER, calls.fixed_order, *USUAL_FP8, flat=True),
    binary((89, 90), calls.fixed_order, bfloat16, FP8, 64, 16, 8, window=128),
    binary((89, 90), calls.fixed_order, bfloat16, FP8, 256, 32, 2, window=1024),
    binary(HOPPER, calls.fixed_order, *GEMMA_HEADS, flat=True, window=1024),
    binary((89, 90), calls.fixed_order, *LARGEST_FP8),
    binary(HOPPER, calls.fixed_order, *LARGEST_FP8, flat=True),
    memory((89,), calls.fixed_order, *WIDEST),
    binary((80, 89, 90), calls.linear, bfloat16),
    memory((100, 120), calls.linear, bfloat16),
    binary((89,), calls.linear, float32, steps=[1]),
    binary(HOPPER, calls.fixed_order_fp8_products),
    binary(HOPPER, calls.delta_by_token, bfloat16),
]
