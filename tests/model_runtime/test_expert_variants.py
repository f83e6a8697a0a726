"""Expert layers with biases, other activations and other layouts, against transformers' modules."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file, save_file
from transformers.models.gemma4 import modeling_gemma4
from transformers.models.gpt_oss import modeling_gpt_oss

from model_runtime.kernels import REFERENCE
from model_runtime.models.decoder import Model
from model_runtime.weights.load import load_model
from model_specs.load import load_spec
from model_specs.spec import GELU_TANH, Activation, DenseSpec, ExpertsSpec, FusedExperts
from protocol.config import Config
from tests.tiny_models import save_model

GPT_OSS = ExpertsSpec(
    experts=5,
    top_k=2,
    size=96,
    renormalize=True,
    activation=Activation("clamped", 1.5, 2.0),
    bias=True,
    router_bias=True,
    router_names=("mlp.router.weight",),
    expert_names=(
        FusedExperts(
            gate_up="mlp.experts.gate_up_proj",
            down="mlp.experts.down_proj",
            interleaved=True,
            transposed=True,
        ),
    ),
)
GEMMA = ExpertsSpec(
    experts=5,
    top_k=2,
    size=44,
    renormalize=True,
    activation=GELU_TANH,
    router_names=("router.proj.weight",),
    expert_names=(FusedExperts(gate_up="experts.gate_up_proj", down="experts.down_proj"),),
    output_scale_name="router.per_expert_scale",
)
GEMMA_CONFIG = transformers.Gemma4TextConfig(
    hidden_size=64,
    intermediate_size=50,
    num_experts=5,
    top_k_experts=2,
    moe_intermediate_size=44,
    experts_implementation="eager",
)


def drawn(module):
    torch.manual_seed(0)
    for parameter in module.requires_grad_(False).parameters():
        parameter.normal_(0, 0.25)
    return module


def gpt_oss_mlp():
    config = transformers.GptOssConfig(
        hidden_size=64,
        intermediate_size=96,
        num_local_experts=5,
        num_experts_per_tok=2,
        experts_implementation="eager",
    )
    mlp = drawn(modeling_gpt_oss.GptOssMLP(config))
    mlp.experts.alpha, mlp.experts.limit = GPT_OSS.activation[1:]
    return mlp


def shares(folder, mlp, tensors, size, **changes):
    """Each rank's MLP in a model of one layer, whose MLP has this spec and these tensors."""
    file = save_model(folder, num_hidden_layers=1) / "model.safetensors"
    others = {name: x for name, x in load_file(file).items() if ".mlp." not in name}
    save_file(others | {f"model.layers.0.{name}": x for name, x in tensors.items()}, file)
    spec = load_spec(config := Config(model=str(folder)))
    spec = replace(spec, layer_specs=(replace(spec.layer_specs[0], mlp=mlp),), **changes)
    for rank in range(size):
        tp = SimpleNamespace(rank=rank, size=size, device=torch.device("cpu"), sum=lambda x: x)
        yield (
            load_model(Model, config, spec, tp, REFERENCE, torch.float32, fused=False).layers[0].mlp
        )


def check(got, expected, weight_format):
    error = (got - expected).norm() / expected.norm()
    assert error < 1e-5 if weight_format == "plain" else 0.01 < error < 0.08, error


FORMATS = pytest.mark.parametrize(
    ("weight_format", "tp"), [("plain", 1), ("plain", 3), ("fp8", 2), ("block-fp8", 2)]
)


@FORMATS
def test_the_experts_of_gpt_oss(tmp_path, weight_format, tp):
    theirs, x = gpt_oss_mlp(), torch.randn(40, 64)
    tensors = theirs.state_dict(prefix="mlp.")
    ours = shares(tmp_path, GPT_OSS, tensors, tp, weight_format=weight_format)
    check(sum(mlp(x) for mlp in ours), theirs(x[None])[0][0], weight_format)


def test_transposed_experts_that_are_stored_in_fp8(tmp_path):
    theirs, x = gpt_oss_mlp(), torch.randn(40, 64)
    tensors = theirs.state_dict(prefix="mlp.")
    for name in ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"):
        weight = tensors[name]
        tensors[f"{name}_scale"] = scales = weight.abs().amax(1, keepdim=True) / 448
        tensors[name] = (weight / scales).to(torch.float8_e4m3fn)
        weight.copy_(tensors[name].float() * scales)
    ours = shares(tmp_path, GPT_OSS, tensors, 3)
    check(sum(mlp(x) for mlp in ours), theirs(x[None])[0][0], "plain")


@FORMATS
def test_the_experts_of_gemma_4(tmp_path, weight_format, tp):
    router = drawn(modeling_gemma4.Gemma4TextRouter(GEMMA_CONFIG))
    experts = drawn(modeling_gemma4.Gemma4TextExperts(GEMMA_CONFIG))
    tensors = router.state_dict(prefix="router.") | experts.state_dict(prefix="experts.")
    x, other = torch.randn(2, 40, 64)
    router_input = router.norm(other) * tensors.pop("router.scale") * router.scalar_root_size
    _, weights, chosen = router(other)
    ours = shares(tmp_path, GEMMA, tensors, tp, weight_format=weight_format)
    check(sum(mlp(x, router_input) for mlp in ours), experts(x, chosen, weights), weight_format)


def test_a_dense_mlp_with_gelu(tmp_path):
    theirs, x = drawn(modeling_gemma4.Gemma4TextMLP(GEMMA_CONFIG, 0)), torch.randn(40, 64)
    spec = DenseSpec(size=50, activation=GELU_TANH)
    ours = shares(tmp_path, spec, theirs.state_dict(prefix="mlp."), 2)
    check(sum(mlp(x) for mlp in ours), theirs(x), "plain")
