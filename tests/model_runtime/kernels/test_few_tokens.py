"""The FP8 product for few tokens, and the kernels that start early around it."""

from types import SimpleNamespace

import pytest
import torch

from tests.model_runtime.operands import KERNELS, Maker

# isort: split
from model_runtime.kernels import REFERENCE
from model_runtime.kernels.operands import FEW_TOKENS, PER_TOKEN
from model_runtime.kernels.products.channel_product import Tiling, channel_product, choose_tiling
from model_runtime.step.capture import capture, side_stream
from model_runtime.weights.formats import channel_fp8
from model_runtime.weights.formats.channel_fp8 import ChannelFp8

LLAMA_8B = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]


@pytest.fixture(autouse=True)
def only_hopper():
    if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


def quantized(make, rows, size):
    """Each row has a scale of its own."""
    return REFERENCE.quantize(make.randn(rows, size) * (1 + make.randn(rows, 1).abs()))


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "height", "fold", "biased"),
    [
        (1, 64, 256, 64, 1, False),
        (17, 144, 400, 128, 1, True),  # in no whole tiles, like the next
        (3, 80, 416, 64, 2, True),
        (64, 48, 512, 64, 2, False),
    ],
)
def test_channel_product(make, tokens, outputs, inputs, height, fold, biased):
    x, weight = quantized(make, tokens, inputs), quantized(make, outputs, inputs)
    given = x, weight.values, weight.scales, 50 * make.randn(outputs) if biased else None
    got = channel_product(*given, Tiling(height, fold, 128, 4, 1 << 20))
    make.check(got, REFERENCE.channel_product(*given))


def test_a_token_with_nan_spoils_no_other(make):
    x, weight = quantized(make, 3, 256), quantized(make, 32, 256)
    expected = REFERENCE.channel_product(x, *weight[:2])
    x.values.view(torch.uint8)[1], x.scales[1] = 0x7F, torch.nan
    got = channel_product(x, *weight[:2], None, Tiling(64, 2, 128, 4, 0))
    make.check(got[::2], expected[::2])


@pytest.mark.parametrize("rows", [16, 32, 64])
@pytest.mark.parametrize(("outputs", "inputs"), [*LLAMA_8B, (34816, 5120), (4096, 4112)])
def test_a_tiling_runs_all_its_programs_at_once(outputs, inputs, rows):
    height, fold, step, stages, _ = choose_tiling(outputs, inputs, rows, torch.device("cpu"))
    programs, shared = outputs * fold // height, stages * step * (height + rows * fold)
    assert inputs // fold % 16 == 0  # or the copy engine could not fetch a row
    assert programs <= 132 * ((228 << 10) // (shared + 2048))
    assert programs >= 96 or inputs % 32


@pytest.mark.parametrize(
    ("fixed_order", "tokens", "hopper", "ours"),
    [
        (False, FEW_TOKENS, True, True),
        (False, FEW_TOKENS + 1, True, False),
        (False, 1, False, False),
        (True, 1, True, False),
    ],
)
def test_only_few_tokens_on_hopper_leave_cublas(monkeypatch, fixed_order, tokens, hopper, ours):
    x = REFERENCE.quantize(torch.ones(tokens, 16))
    weight = SimpleNamespace(is_cuda=True, device=None, T=None)
    monkeypatch.setattr(channel_fp8, "_is_hopper", lambda _: hopper)
    monkeypatch.setattr(channel_fp8, "_has_row_scales", lambda _: True)
    monkeypatch.setattr(torch, "_scaled_mm", lambda *_, **__: False)
    kernels = KERNELS._replace(channel_product=lambda *_: True, fixed_order=fixed_order)
    assert ChannelFp8().multiply(kernels, x, weight, x.scales, None) is ours
    assert ChannelFp8().multiply(REFERENCE, x, weight, x.scales, None) is False


@pytest.mark.gpu
@pytest.mark.parametrize(("outputs", "inputs"), LLAMA_8B)
def test_published_shapes(outputs, inputs):
    make = Maker("cuda", torch.bfloat16, 1e-2)
    weight = quantized(make, outputs, inputs)
    for tokens in (1, 16, 17, 48, 64):
        given = quantized(make, tokens, inputs), *weight[:2]
        make.check(KERNELS.channel_product(*given), REFERENCE.channel_product(*given))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 64])
def test_kernels_that_start_early_wait_for_what_they_read(tokens):
    """A graph's replay gives what the same kernels give when each has the GPU to itself."""
    make = Maker("cuda", torch.bfloat16, 0)
    _, o, gate_up, down = (quantized(make, *shape)[:2] for shape in LLAMA_8B)
    start, norm = make.randn(tokens, 4096), make.randn(4096)

    def layers(then=lambda result: result):
        x, residual = start, start.clone()
        for _ in range(8):
            x = then(KERNELS.channel_product(then(KERNELS.quantize(x)), *o))
            x, residual = then(KERNELS.add_rms_norm(x, residual, norm, 1e-5, PER_TOKEN))
            x = then(KERNELS.channel_product(x, *gate_up))
            x = then(KERNELS.channel_product(then(KERNELS.gated_activation(x, PER_TOKEN)), *down))
        return x

    def alone(result):
        torch.cuda.synchronize()
        return result

    with side_stream():
        layers()
        graph, got = capture(layers, torch.cuda.graph_pool_handle())
    for _ in range(20):
        start.copy_(make.randn(tokens, 4096))
        graph.replay()
        assert torch.equal(got, layers(alone))
