"""Routing, grouped products and block FP8 against their references."""

import pytest
import torch

from tests.model_runtime.operands import KERNELS

# isort: split
from model_runtime.kernels import REFERENCE
from model_runtime.kernels.operands import PER_BLOCK, Matrices, Rounding
from model_runtime.kernels.products.routing import sort_into_tiles
from model_runtime.kernels.reference.pointwise import dequantize
from model_runtime.weights.formats.block_fp8 import quantize_blocks
from model_specs.spec import GELU_TANH, Activation

CLAMPED = Activation("clamped", 1.5, 2.0)


def counts_for(make, experts):
    return torch.full((experts, 3), 7, dtype=torch.int32, device=make.device)[:, 0]


def uneven(make, *shape):
    """Blocks of very different sizes, so that a wrong scale cannot pass for rounding."""
    *matrices, rows, columns = shape
    sizes = torch.randn(*matrices, -(-rows // 128), -(-columns // 128), device=make.device).exp()
    return dequantize(make.randn(*shape), sizes) * columns**-0.5


@pytest.mark.parametrize(("experts", "top_k", "renormalize"), [(128, 8, True), (6, 3, False)])
def test_route(make, experts, top_k, renormalize):
    logits = torch.randn(37, experts, device=make.device) * 3
    scales = make.randn(experts) if renormalize else None
    got = KERNELS.route(logits, top_k, renormalize, counts_for(make, experts), scales)
    expected = REFERENCE.route(logits, top_k, renormalize, counts_for(make, experts), scales)
    assert torch.equal(got.experts, expected.experts)
    assert torch.equal(got.counts, expected.counts)
    torch.testing.assert_close(got.weights, expected.weights)
    for expert, count in enumerate(got.counts.tolist()):
        assert sorted(got.ranks[got.experts == expert].tolist()) == list(range(count))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_chooses_real_experts_and_stays_nan(make, value):
    logits = make.randn(3, 6)
    logits[1] = value
    routing = KERNELS.route(logits, 3, True, counts_for(make, 6))
    assert routing.experts[1].tolist() == [0, 1, 2]
    assert routing.weights.isnan().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize(("tokens", "skew"), [(1, 0), (300, 0), (300, 100)])
def test_tiles_hold_every_slot_once_under_its_expert(make, tokens, skew):
    logits = torch.randn(tokens, 5, device=make.device)
    logits[:, 3] += skew
    routing = REFERENCE.route(logits, 2, True, counts_for(make, 5))
    slots, tiles = sort_into_tiles(routing, 16, 8)
    seen = []
    for expert, first, rows, _ in tiles.tolist():
        own = slots[first : first + rows].tolist() if rows else []
        assert rows <= 16 and all(routing.experts.flatten()[own] == expert)
        seen += own
    assert sorted(seen) == list(range(2 * tokens))


@pytest.mark.parametrize(
    "tokens", [5, 50, pytest.param(200, marks=pytest.mark.slow)]
)  # each height
@pytest.mark.parametrize("number_format", ["plain", "fp8", "block"])
def test_experts(make, tokens, number_format):
    hidden, size = 272, 256 if number_format == "block" else 144
    logits = torch.randn(tokens, 4, device=make.device) + torch.arange(4, device=make.device)
    logits[:, 1] = -100  # an expert without tokens
    routing = REFERENCE.route(logits, 2, False, counts_for(make, 4))
    x, weights = (
        make.randn(tokens, hidden),
        [uneven(make, 4, 2 * size, hidden), uneven(make, 4, hidden, size)],
    )
    if number_format == "plain":
        matrices = [Matrices(each.to(make.dtype)) for each in weights]
        wide = [Matrices(each.values.float()) for each in matrices]
        expected = REFERENCE.experts(x.float(), routing, *wide)
    else:
        # The activation is rounded to FP8, which turns a small difference into a whole step: up
        # to an eighth of a value, which may dominate its row. Most rows are much nearer.
        make.tolerance = 0.125 if make.device == "cuda" else 0.15
        convert = quantize_blocks if number_format == "block" else REFERENCE.quantize
        matrices = [Matrices(*convert(each)[:2]) for each in weights]
        x = REFERENCE.quantize(x * 3, Rounding(per_block=number_format == "block"))
        expected = REFERENCE.experts(x, routing, *matrices)
    errors = make.check(KERNELS.experts(x, routing, *matrices), expected)
    assert errors.median() < 0.02 or make.device == "cpu"  # the interpreter rounds worse


@pytest.mark.parametrize("activation", [GELU_TANH, CLAMPED])
def test_other_activations(make, activation):
    gate_up = make.randn(3, 400) * 3
    expected = REFERENCE.gated_activation(gate_up.float(), None, activation)
    make.check(KERNELS.gated_activation(gate_up, None, activation), expected)
    # Only an output in FP8 takes the rough gate, and its scales are not rounded.
    scales = KERNELS.gated_activation(gate_up, PER_BLOCK, activation).scales
    assert torch.allclose(scales, REFERENCE.quantize(expected, PER_BLOCK).scales, rtol=1e-3)


@pytest.mark.parametrize(("activation", "fp8"), [(GELU_TANH, True), (CLAMPED, False)])
@pytest.mark.parametrize("tokens", [5, pytest.param(400, marks=pytest.mark.slow)])
def test_experts_with_biases_and_other_activations(make, tokens, activation, fp8):
    hidden, size = 144, 176
    logits = torch.randn(tokens, 3, device=make.device)
    routing, x = REFERENCE.route(logits, 2, True, counts_for(make, 3)), make.randn(tokens, hidden)
    matrices = [
        Matrices(make.randn(3, outputs, inputs) / 8, None, make.randn(3, outputs))
        for outputs, inputs in ((2 * size, hidden), (hidden, size))
    ]
    if fp8:
        make.tolerance, x = 0.125, REFERENCE.quantize(x)
        matrices = [Matrices(*REFERENCE.quantize(each.values)[:2], each.bias) for each in matrices]
        expected = REFERENCE.experts(x, routing, *matrices, activation)
    else:
        wide = [each._replace(values=each.values.float()) for each in matrices]
        expected = REFERENCE.experts(x.float(), routing, *wide, activation)
    make.check(KERNELS.experts(x, routing, *matrices, activation), expected)


@pytest.mark.parametrize("tokens", [3, 70, 513])  # each height of a tile
def test_block_product(make, tokens):
    x = REFERENCE.quantize(uneven(make, tokens, 400).to(make.dtype), PER_BLOCK)
    weight = uneven(make, 200, 400)
    weight[:128, 128:256] = 0
    values, scales = quantize_blocks(weight)
    scales[0, 1] = 0  # as a checkpoint may have it for a block of zeros
    make.check(KERNELS.block_product(x, values, scales), REFERENCE.block_product(x, values, scales))


@pytest.mark.parametrize("size", [64, 576])
def test_kernels_that_quantise_by_blocks(make, size):
    make.tolerance = 0.04 if make.device == "cuda" else 0.15  # the interpreter rounds worse
    x, weight = uneven(make, 5, 2 * size).to(make.dtype), make.randn(2 * size)
    both = Rounding(per_block=True, keeps_exact=True)
    normed = KERNELS.add_rms_norm(x, None, weight, 1e-5, both)[0]
    exact = REFERENCE.add_rms_norm(x.float(), None, weight, 1e-5)[0]
    torch.testing.assert_close(normed.exact, exact.to(make.dtype))
    for got, expected in [
        (KERNELS.quantize(x, PER_BLOCK), x),
        (KERNELS.gated_activation(x, PER_BLOCK), REFERENCE.gated_activation(x.float())),
        (normed, exact),
    ]:
        make.check(dequantize(got.values, got.scales), expected)
        assert torch.allclose(got.scales, REFERENCE.quantize(expected, PER_BLOCK).scales, rtol=0.02)
