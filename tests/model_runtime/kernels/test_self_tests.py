"""What a rank tries at its start, and the paths that it takes on GPUs with known faults."""

import subprocess
import sys

import pytest
import torch
from torch.torch_version import TorchVersion

from tests.model_runtime.operands import KERNELS

# isort: split
from model_runtime.kernels import REFERENCE
from model_runtime.kernels.self_test import kernel_problem
from model_runtime.step import kernel_choice
from model_runtime.tensor_parallel import TensorParallel
from model_runtime.weights.formats import channel_fp8
from model_specs.load import load_spec
from protocol.config import Config, Placement
from protocol.errors import UsageError

CPU = torch.device("cpu")


def alone():
    return TensorParallel(Config(), Placement(group="g", role="both", devices=("cpu",)), 0, "")


def does_not_compile(*_):
    raise RuntimeError("PassManager::run failed")


def test_the_triton_kernels_pass(make):
    assert kernel_problem(KERNELS, torch.device(make.device), make.dtype, 64) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_to_16_bits_is_no_problem(dtype):
    assert kernel_problem(REFERENCE, CPU, dtype, 128) is None


@pytest.mark.parametrize(
    ("broken", "problem"),
    [
        ({"prefill_attention": lambda *_: None}, "prefill attention gives wrong results"),
        (
            {"gated_activation": lambda x: REFERENCE.gated_activation(x) * torch.nan},
            "activation gives wrong",
        ),
        ({"decode_attention": does_not_compile}, "RuntimeError: PassManager::run failed"),
    ],
)
def test_a_kernel_that_fails_is_named(broken, problem):
    assert problem in kernel_problem(REFERENCE._replace(**broken), CPU, torch.float32, 64)


@pytest.mark.parametrize(("capability", "works"), [((7, 5), False), ((8, 0), True)])
def test_kernels_are_tried_only_before_ampere(tiny_model, monkeypatch, caplog, capability, works):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    broken = REFERENCE._replace(decode_attention=does_not_compile)
    monkeypatch.setattr(kernel_choice, "triton_kernels", lambda: broken)
    spec = load_spec(Config(model=str(tiny_model)))
    assert kernel_choice._triton_works(spec, alone(), torch.float16) == works
    assert ("reference kernels" in caplog.text) != works


@pytest.mark.parametrize(
    ("capability", "version", "expected"),
    [((8, 9), "2.11.0+cu130", False), ((8, 9), "2.12.0", True), ((9, 0), "2.11.0", True)],
)
def test_row_scales_are_avoided_only_on_ada_before_2_12(monkeypatch, capability, version, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert channel_fp8._has_row_scales.__wrapped__(CPU) == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("tokens", [1, 37])
def test_scaling_after_the_product_gives_the_same(device, tokens):
    torch.manual_seed(0)
    x = REFERENCE.quantize(
        (torch.randn(tokens, 64) * (1 + torch.arange(tokens)[:, None])).bfloat16().to(device)
    )
    weight = REFERENCE.quantize((torch.randn(48, 64) * torch.rand(48, 1)).to(device))
    bias = torch.randn(48).bfloat16().to(device)
    got = channel_fp8.scale_afterwards(x, weight.values, weight.scales, bias)
    expected = (x.values.float() * x.scales) @ (weight.values.float() * weight.scales).T + bias
    assert got.dtype == torch.bfloat16
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.01


def test_a_wrong_sum_is_refused_with_the_remedy(monkeypatch):
    tp = alone()
    tp.check_collectives()
    monkeypatch.setattr(tp, "sum", lambda x: x.index_fill_(0, torch.tensor([len(x) // 2]), 0))
    with pytest.raises(UsageError, match=r"wrong values.*NCCL_P2P_DISABLE=1"):
        tp.check_collectives()


@pytest.mark.slow
def test_a_collective_that_hangs_ends_the_rank_with_the_remedy():
    script = (
        "import time, types, model_runtime.tensor_parallel as t\n"
        "t._CHECK_SECONDS = 0.1\n"
        "rank = types.SimpleNamespace(rank=0, _collectives_are_right=lambda: time.sleep(100))\n"
        "t.TensorParallel.check_collectives(rank)"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ended.returncode == 2
    assert "has hung" in ended.stderr and "NCCL_P2P_DISABLE=1" in ended.stderr
