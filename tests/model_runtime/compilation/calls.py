"""Calls of the kernels' host functions, on tensors that have only their shapes and types right."""

from typing import NamedTuple
from unittest.mock import patch

import torch

from kv_transfer.gather_kernel import gather
from model_runtime.kernels import sparse_kernels, triton_kernels
from model_runtime.kernels.attention import decode_attention
from model_runtime.kernels.operands import (
    FP8,
    DeltaWeights,
    Flat,
    GroupScales,
    Matrices,
    NormOutput,
    Pages,
    Quantized,
    Routing,
    Segments,
    Splits,
    Tiles,
)
from model_runtime.kernels.products.four_bit_product import reorder
from model_runtime.kernels.products.gated_product import gated_product
from model_runtime.kernels.reference.sparse import Index
from model_runtime.kernels.reproducible import in_fixed_order
from model_runtime.step.chunks import Chunk
from model_specs.formats.quantization import BLOCK
from model_specs.spec import SILU, DeltaNetSpec

KERNELS, SPARSE = triton_kernels(), sparse_kernels(triton=True)
FIXED = in_fixed_order(KERNELS)
BF16 = torch.bfloat16
# Steps of 2 to 8,192 tokens, near enough to each other to reach a product's tiles of every height.
EVERY_HEIGHT = [round(2 ** (quarter / 4)) for quarter in range(4, 53)]


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype)


def ints(*shape):
    return empty(torch.int32, *shape)


def floats(*shape):
    return empty(torch.float32, *shape)


def _paged(dtype, kv, size, page, group):
    """Queries, a cache and pages. `group` query heads share each of two KV heads."""
    pages = Pages(ints(16), ints(16), ints(16))
    return empty(dtype, 16, 2 * group, size), empty(kv, 2, 4, 2, page, size), pages


def _splits(merges):
    """Over 16 merges take a narrower kernel."""
    return Splits(ints(16, 3), ints(merges, 3) if merges else None)


def rope(dtype, kv, size, page, group, turning=None):
    _, cache, _ = _paged(dtype, kv, size, page, group)
    qkv, norm = empty(dtype, 16, 2 * group + 4, size), empty(dtype, size)
    cos_sin = floats(16, turning or size)
    KERNELS.rope_and_store(qkv, cos_sin, ints(16), ints(16), cache, (norm, norm), 1e-6)


def decode(*shape, merges=0, tiled=False, overlaps=False):
    q, cache, pages = _paged(*shape)
    tiles = Tiles(ints(8, 2), ints(16)) if tiled else None
    meanwhile = (lambda: None) if overlaps else None
    with patch.object(decode_attention, "overlap", lambda launch, *_: launch(1, ints(1))):
        KERNELS.decode_attention(q, cache, pages, _splits(merges), q, tiles, meanwhile)


def prefill(*shape, flat=False, window=None, images=False):
    q, cache, pages = _paged(*shape)
    layout = Flat(ints(16), ints(16)) if flat else None
    reach = ints(16) if images else None
    KERNELS.prefill_attention(q, cache, pages, ints(17), q, layout, window, reach=reach)


def fixed_order(*shape, flat=False, window=None):
    """The three kernels that must agree. With a window they have sinks too."""
    q, cache, pages = _paged(*shape)
    tiles, layout = Tiles(ints(8, 2), ints(16)), Flat(ints(16), ints(16)) if flat else None
    options = {"window": window, "sinks": window and q[0, :, 0]}
    if not flat:
        FIXED.decode_attention(q, cache, pages, _splits(4), q, tiles, **options)
    FIXED.prefill_attention(q, cache, pages, ints(17), q, layout, **options)


def probe(*shape):
    q, cache, _ = _paged(*shape)
    masses = SPARSE.probe(Chunk(q, cache, ints(16), 256))
    masses.bands(torch.empty_like(masses.columns, dtype=torch.bool))


def sparse(*shape):
    q, cache, _ = _paged(*shape)
    heads = q.shape[1]
    index = Index(ints(heads, 16), ints(heads, 1, 16), ints(heads, 1, 2))
    SPARSE.sparse_attention(Chunk(q, cache, ints(16), 256), index, q)


def windowed(*shape):
    """With sinks too, and the norm of V."""
    q, cache, pages = _paged(*shape)
    sinks, tiles = empty(q.dtype, q.shape[1]), Tiles(ints(8, 2), ints(16))
    KERNELS.decode_attention(q, cache, pages, _splits(4), q, tiles, window=1024, sinks=sinks)
    KERNELS.prefill_attention(q, cache, pages, ints(17), q, window=1024, sinks=sinks)
    for own in (cache, None):
        KERNELS.rope_and_store(
            q, floats(16, q.shape[2]), ints(16), ints(16), own, None, 1e-6, v_norm=True
        )


def attention(*shape):
    """Every kernel that attends to the paged cache."""
    decode(*shape, merges=17, tiled=True)
    prefill(*shape)
    probe(*shape)
    sparse(*shape)


def encoder(dtype, size):
    KERNELS.encoder_attention(empty(dtype, 16, 3, 12, size), ints(5), 100)
    x = empty(dtype, 16, 12 * size)
    KERNELS.add_layer_norm(x, x, x[0], x[0], 1e-12)


def delta_rule(dtype, size=128, heads=32, key_heads=16, kernels=KERNELS):
    spec = DeltaNetSpec(
        heads=heads, key_heads=key_heads, key_size=size, value_size=size, conv_size=4
    )
    channels = (2 * key_heads + heads) * size
    weights = DeltaWeights(spec, empty(dtype, 4, channels), floats(heads), floats(heads))
    qkv, gates = (
        empty(dtype, 16, channels + heads * size)[:, :channels],
        empty(dtype, 16, 2 * heads),
    )
    given = qkv, gates, weights, floats(2, heads, spec.record_size(dtype.itemsize))
    out, segments = empty(dtype, 16, heads, size), Segments(ints(16), ints(16), ints(16, 2))
    kernels.delta_decode(*given, ints(16), out)
    kernels.delta_prefill(*given, segments, ints(16), ints(16), out)


def delta_by_token(*shape):
    delta_rule(*shape, kernels=FIXED)


def linear(dtype, steps=(1, 64, 130, 400, 8192), outputs=4096, inputs=4096):
    for tokens in steps:
        FIXED.linear(empty(dtype, tokens, inputs), empty(dtype, outputs, inputs))


def fixed_order_fp8_products():
    experts("channel", kernels=FIXED)
    experts("block", kernels=FIXED)
    block_product(kernels=FIXED)
    weight, scales, _ = _matrices("channel", 1, 4096, 4096)
    gate = gated_product(weight[0], scales[0], fixed_order=True)
    for tokens in EVERY_HEIGHT:
        gate(_activations("channel", tokens, 4096))


def gate_heads(dtype, heads, size, rounding, normed=True):
    x = empty(dtype, 16, heads, size)
    KERNELS.gate_heads(x, x.flatten(1), rounding, x[0, 0] if normed else None, 1e-6)


class FourBit(NamedTuple):
    floats: bool
    group: int
    dtype: torch.dtype = BF16
    reordered: bool = False


def _activations(number_format, tokens, size):
    """A number format is a dtype, a `FourBit`, or FP8 with scales by "channel" or by "block"."""
    if isinstance(number_format, FourBit):
        return empty(number_format.dtype, tokens, size)
    if isinstance(number_format, torch.dtype):
        return empty(number_format, tokens, size)
    scales = floats(tokens, -(-size // BLOCK) if number_format == "block" else 1)
    return Quantized(empty(FP8, tokens, size), scales, BF16)


def _matrices(number_format, count, outputs, inputs):
    if isinstance(number_format, FourBit):
        is_float, group, _, reordered = number_format
        own = (-(-inputs // 64), outputs * 16 // group) if is_float else (inputs // group, outputs)
        scales = GroupScales(
            group,
            ints(count, *own),
            floats(count, outputs) if is_float else None,
            ints(count, inputs) if reordered else None,
        )
        return Matrices(ints(count, inputs // 32, outputs, 4), scales)
    if isinstance(number_format, torch.dtype):
        return Matrices(empty(number_format, count, outputs, inputs))
    scales = (
        (-(-outputs // BLOCK), -(-inputs // BLOCK)) if number_format == "block" else (outputs, 1)
    )
    return Matrices(empty(FP8, count, outputs, inputs), floats(count, *scales))


def experts(
    number_format,
    steps=EVERY_HEIGHT,
    hidden=2048,
    size=768,
    count=16,
    top_k=2,
    activation=SILU,
    kernels=KERNELS,
):
    gate_up = _matrices(number_format, count, 2 * size, hidden)
    down = _matrices(number_format, count, hidden, size)
    if activation.kind == "clamped":  # as in gpt-oss
        gate_up, down = (x._replace(bias=empty(BF16, count, x.outputs)) for x in (gate_up, down))
    for tokens in steps:
        chosen = ints(tokens, top_k)
        routing = Routing(chosen, floats(tokens, top_k), chosen, ints(count, 32)[:, 0])
        kernels.experts(
            _activations(number_format, tokens, hidden), routing, gate_up, down, activation
        )


def route(dtype, count, top_k, scaled=False):
    scales = empty(dtype, count) if scaled else None
    KERNELS.route(empty(dtype, 16, count), top_k, True, ints(count, 32)[:, 0], scales)


def channel_product(steps, outputs, bias=False):
    weight, scales, _ = _matrices("channel", 1, outputs, 4096)
    for tokens in steps:
        x = _activations("channel", tokens, 4096)
        KERNELS.channel_product(x, weight[0], scales[0], empty(BF16, outputs) if bias else None)


def block_product(steps=EVERY_HEIGHT, outputs=5120, inputs=2048, kernels=KERNELS):
    weight, scales, _ = _matrices("block", 1, outputs, inputs)
    for tokens in steps:
        kernels.block_product(_activations("block", tokens, inputs), weight[0], scales[0])


def four_bit_product(number_format, steps=(2, 100, 400, 512), outputs=512, inputs=1024):
    words, scales, _ = _matrices(number_format, 1, outputs, inputs)
    for tokens in steps:
        x = _activations(number_format, tokens, inputs)
        KERNELS.four_bit_product(x, words[0], scales.of(0), x.new_empty(outputs))


def reorder_for_experts():
    reorder(empty(BF16, 16, 2048), ints(4, 2176), ints(32))


def gate(number_format, size=14336, hidden=4096, activation=SILU):
    weight, scales, _ = _matrices(number_format, 1, 2 * size, hidden)
    gated_product(weight[0], None if scales is None else scales[0], activation)


def pointwise(dtype, size, rounding, activation=SILU):
    x = empty(dtype, 16, size)
    KERNELS.add_rms_norm(x, x, x[0], 1e-6, rounding)
    norms = [NormOutput(x[0], rounding), NormOutput(x[0], None)]
    KERNELS.add_normed(x, x, x[0], 1e-6, norms, (x, x[0], x[0]), x[0])
    KERNELS.gated_activation(empty(dtype, 16, 2 * size), rounding, activation)
    if rounding:
        KERNELS.quantize(x, rounding)


def sample(dtype, vocabulary=151936):
    logits, ones = empty(dtype, 2, vocabulary), floats(2)
    KERNELS.cap_logits(logits, 30.0)
    KERNELS.mask_logits(logits, ints(2), ints(2, -(-vocabulary // 32)))
    KERNELS.sample(logits, ints(2), ones, ones, ones, ints(2, 2))


def copy_blocks():
    pool = empty(BF16, 2, 2, 4, 2, 32, 128)
    gather(pool, pool, empty(torch.int64, 2, 2))
