"""An encoder's Triton kernels against their references."""

from itertools import accumulate

import pytest
import torch

from model_runtime.kernels import REFERENCE
from tests.model_runtime.operands import KERNELS


@pytest.mark.parametrize(("heads", "size"), [(2, 32), pytest.param(3, 64, marks=pytest.mark.slow)])
def test_attention_sees_all_of_its_own_text_and_nothing_else(make, heads, size):
    lengths = [1, 70, 64, 5]
    starts, qkv = make.ints([0, *accumulate(lengths)]), make.randn(sum(lengths), 3, heads, size)
    expected = REFERENCE.encoder_attention(qkv.float(), starts, max(lengths))
    qkv[0, 2] = qkv[-5:, 1:] = torch.nan  # a neighbour's would spread even at a weight of 0
    make.check(KERNELS.encoder_attention(qkv, starts, max(lengths))[1:-5], expected[1:-5])


@pytest.mark.gpu
@pytest.mark.parametrize("size", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_attention_of_many_texts(dtype, size):
    lengths = [*range(1, 520, 7), 8192]
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cuda")
    qkv = torch.randn(sum(lengths), 3, 4, size, device="cuda", dtype=dtype)
    found = KERNELS.encoder_attention(qkv, starts, max(lengths)).float()
    expected = REFERENCE.encoder_attention(qkv.float(), starts, max(lengths))
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("size", [64, 384])
def test_layer_norm_of_a_sum(make, size):
    operands = make.randn(3, size) + 2, make.randn(3, size), make.randn(size), make.randn(size)
    expected = REFERENCE.add_layer_norm(*operands, 1e-12)
    make.check(KERNELS.add_layer_norm(*operands, 1e-12), expected)
