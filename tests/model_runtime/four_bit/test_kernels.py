"""The 4-bit kernels against their references, and those against the codes that were packed."""

import pytest
import torch

from tests.model_runtime.operands import KERNELS, Maker

# isort: split
from model_runtime.kernels import REFERENCE
from model_runtime.kernels.operands import Matrices
from model_runtime.kernels.products import four_bit_product
from model_runtime.kernels.reference.four_bit import unpack
from model_runtime.weights.declared import Shard, Weight
from model_runtime.weights.formats import FORMATS
from model_runtime.weights.formats.four_bit_readers import Matrix
from model_runtime.weights.formats.plain import widen
from model_specs.spec import Activation

# By name: whether the codes are floats, the group size, and whether they have an activation order.
KINDS = {
    "int 128": (False, 128, False),
    "int 32": (False, 32, False),
    "int in order": (False, 40, True),
    "mxfp4": (True, 32, False),
    "nvfp4": (True, 16, False),
}
slow = pytest.mark.slow


def matrices(make, kind, count, outputs, inputs):
    """`count` matrices as they are kept, and what they stand for. None stands for a single one."""
    floats, size, reordered = KINDS[kind]
    shard, parts = Shard("matrix", (outputs, inputs)), []
    for _ in range(count or 1):
        groups = (torch.randperm(inputs) if reordered else torch.arange(inputs)) // size
        codes, zeros = (
            torch.randint(16, (outputs, n), dtype=torch.uint8, device=make.device)
            for n in (inputs, -(-inputs // size))
        )
        scales = (torch.randn_like(zeros.float()).exp() * 20).clamp(max=448).to(torch.float8_e4m3fn)
        scale = torch.tensor(inputs**-0.5 / 150, device=make.device)
        if floats:
            parts.append(Matrix(codes, scales, groups, scale=scale).stored(shard))
        else:
            exact = (scales.float() * scale).to(make.dtype)
            parts.append(Matrix(codes, exact, groups, zeros).stored(shard))
    kept = FORMATS["4-bit"].assemble(Weight([shard], None, count), parts, make.dtype)
    meant = torch.stack([widen(part) for part in parts])
    return *kept, meant if count else meant[0]


@pytest.mark.parametrize(
    "kind", [x if x in ("int 32", "mxfp4") else pytest.param(x, marks=slow) for x in KINDS]
)
def test_every_dtype_widens_to_the_rounded_weights(make, kind):
    inputs = 384 if kind == "int 128" else 96  # the last tile is half full
    words, scales, meant = matrices(make, kind, 2, 32, inputs)
    torch.testing.assert_close(unpack(words, scales), meant, rtol=2e-6, atol=0)
    if scales.order is not None:
        meant = meant.take_along_dim(scales.order.long().clamp(min=0)[:, None], 2)
    real = torch.tensor(True) if scales.order is None else (scales.order >= 0)[:, None]
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        got = four_bit_product.widen(words, scales, dtype).float()
        # A scale and a product are rounded, and the interpreter rounds bfloat16 towards zero.
        tolerance = {"rtol": max(2 * torch.finfo(dtype).eps, 2e-6), "atol": 1e-6}
        torch.testing.assert_close(got * real, meant * real, **tolerance)


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [
        ("int 128", 3),
        ("int in order", 40),
        ("mxfp4", 200),
        *(pytest.param(kind, n, marks=slow) for kind in KINDS for n in (1, 70, 767, 800)),
    ],
)
def test_product(make, kind, tokens):
    inputs = 256 if kind == "int 128" else 160
    words, scales, meant = matrices(make, kind, None, 160, inputs)
    x, bias = make.randn(tokens, inputs), make.randn(160) if tokens > 3 else None
    expected = torch.nn.functional.linear(x.float(), meant, None if bias is None else bias.float())
    make.check(KERNELS.four_bit_product(x, words, scales, bias), expected)
    make.check(REFERENCE.four_bit_product(x, words, scales, bias), expected)


@pytest.mark.parametrize("kind", ["int 32", "nvfp4"])
def test_product_in_float16(make, kind):
    make.dtype, make.tolerance = torch.float16, 2e-3
    words, scales, meant = matrices(make, kind, None, 64, 96)
    x = make.randn(5, 96)
    make.check(KERNELS.four_bit_product(x, words, scales, None), x.float() @ meant.T)


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_large_matrix_is_widened_in_slabs(make, monkeypatch, has_bias):
    monkeypatch.setattr(four_bit_product, "MOST_WIDENED", 128 * 64)
    words, scales, meant = matrices(make, "mxfp4", None, 288, 64)
    x, bias = make.randn(768, 64), make.randn(288) * has_bias
    got = KERNELS.four_bit_product(x, words, scales, bias if has_bias else None)
    make.check(got, x.float() @ meant.T + bias)


def check_experts(make, kind, tokens, count, hidden, size):
    logits = torch.randn(tokens, count, device=make.device)
    logits[:, 1] = -100  # an expert without tokens
    counts = torch.zeros(count, dtype=torch.int32, device=make.device)
    routing, x = REFERENCE.route(logits, 2, True, counts), make.randn(tokens, hidden)
    kept, wide, activation = [], [], Activation("clamped", 1.5, 2.0)
    for outputs, inputs in (2 * size, hidden), (hidden, size):
        words, scales, meant = matrices(make, kind, count, outputs, inputs)
        kept.append(Matrices(words, scales, bias := make.randn(count, outputs)))
        wide.append(Matrices(meant, None, bias))
    expected = REFERENCE.experts(x.float(), routing, *wide, activation)
    make.check(KERNELS.experts(x, routing, *kept, activation), expected)
    make.check(REFERENCE.experts(x.float(), routing, *kept, activation), expected)


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [
        ("mxfp4", 3),
        ("int in order", 3),
        ("nvfp4", 3),
        *(pytest.param(kind, tokens, marks=slow) for kind in KINDS for tokens in (40, 150)),
    ],
)
def test_experts(make, kind, tokens):
    hidden, size = (256, 128) if kind == "int 128" else (96, 96)
    check_experts(make, kind, tokens, 3, hidden, size)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [7, 100, 1000, 3000])
def test_experts_of_gpt_oss_size(tokens):
    check_experts(Maker("cuda", torch.bfloat16, 1e-2), "mxfp4", tokens, 4, 2880, 2880)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 100, 700])
def test_a_product_gives_the_same_bits_each_time(tokens):
    """A product whose registers are overwritten under it is seldom wrong, and not by much."""
    make = Maker("cuda", torch.bfloat16, 1e-2)
    words, scales, _ = matrices(make, "mxfp4", None, 28672, 4096)
    x = make.randn(tokens, 4096)
    first, *others = (four_bit_product.multiply_packed(x, words, scales, None) for _ in range(200))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_products_of_llamas_size(kind):
    """Long enough to fill the loop's pipeline, which the interpreter does not have."""
    make = Maker("cuda", torch.bfloat16, 1e-2)
    words, scales, meant = matrices(make, kind, None, 4096, 14336)
    for tokens in (1, 32, 100, 767, 2000):
        x = make.randn(tokens, 14336)
        make.check(KERNELS.four_bit_product(x, words, scales, None), x.float() @ meant.T)
