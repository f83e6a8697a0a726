"""Block FP8, and experts in FP8, against transformers with the same operands rounded."""

import re
import shutil
from functools import partial
from statistics import mean

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from model_specs.formats.precision import Device, widen_without_fp8
from model_specs.load import load_spec
from model_specs.sizes.memory import weight_bytes
from protocol.config import Config
from protocol.errors import UsageError
from tests import oracle
from tests.model_runtime.test_experts import matrix_bytes, ranks
from tests.model_runtime.weights.test_fp8 import (
    FP8,
    ROWS,
    compressed,
    declare,
    errors,
    rounded,
    typical,
)
from tests.stages.rig import Rig
from tests.stages.test_tensor_parallel import worst_error_of_each_pair
from tests.tiny_models import FAMILIES, QWEN3_MOE, save_model

# No size but the experts' is a whole number of blocks. The second layer is dense.
SHAPE = QWEN3_MOE | {
    "hidden_size": 160,
    "intermediate_size": 300,
    "moe_intermediate_size": 256,
    "num_attention_heads": 6,
    "head_dim": 32,
    "attention_bias": True,
    "mlp_only_layers": [1],
}
QWEN = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "modules_to_not_convert": [
        "lm_head",
        "model.layers.0.mlp.gate",
        "model.layers.0.input_layernorm",
    ],
}
COMPRESSED = compressed("block", ignore=["lm_head", "re:.*mlp.gate$"])
COMPRESSED["config_groups"]["0"]["weights"]["block_structure"] = [128, 128]
MATRIX = re.compile(r"proj(_qkv|_z|_qkvz)?(\.weight)?$")


def in_blocks(matrix):
    """Block by block, with scales that we would not choose ourselves, and what it stands for."""
    values, meant = torch.empty_like(matrix, dtype=FP8), torch.empty_like(matrix)
    scales = torch.empty(-(-len(matrix) // 128), -(-matrix.shape[1] // 128))
    for row, column in torch.ones_like(scales).nonzero().tolist():
        at = slice(128 * row, 128 * row + 128), slice(128 * column, 128 * column + 128)
        scales[row, column] = matrix[at].abs().max() / 448 * (1.3 + row + 2 * column)
        values[at] = (matrix[at] / scales[row, column]).to(FP8)
        meant[at] = values[at].float() * scales[row, column]
    return values, scales, meant


def save_in_blocks(folder, scheme=QWEN, suffix="scale_inv", **settings):
    """The checkpoint, and one in float32 with the weights that it stands for."""
    model = save_model(folder / "model", **SHAPE | settings)
    meant = shutil.copytree(model, folder / "meant")
    stored, wide = (load_file(model / "model.safetensors") for _ in range(2))
    for name in filter(MATRIX.search, list(stored)):
        parts = (
            in_blocks(stored[name])
            if stored[name].ndim == 2
            else map(torch.stack, zip(*map(in_blocks, stored[name]), strict=True))
        )
        stored[name], stored[f"{name}_{suffix}"], wide[name] = parts
    save_file(stored, model / "model.safetensors")
    save_file(wide, meant / "model.safetensors")
    declare(model, scheme)
    return model, meant


def rounded_by_blocks(x):
    return torch.cat([rounded(block) for block in x.split(128, -1)], -1)


def experts_with_rounding(experts, first, x, chosen, weights):
    out = torch.zeros_like(x)
    for token, choice in torch.ones_like(chosen).nonzero().tolist():
        expert = chosen[token, choice]
        gate, up = (experts.gate_up_proj[expert] @ first(x[token])).chunk(2)
        product = experts.down_proj[expert] @ rounded_by_blocks(F.silu(gate) * up)
        out[token] += weights[token, choice] * product
    return out


def round_activations(folder, rounding):
    """Changes the oracle of the model in `folder`, and returns its layers."""
    layers = oracle.reference(folder, torch.float32).model.layers
    for name, module in layers.named_modules():
        if isinstance(module, torch.nn.Linear) and MATRIX.search(name):
            module.register_forward_pre_hook(lambda _, inputs: rounding(inputs[0]))
        elif name.endswith("experts"):
            module.forward = partial(experts_with_rounding, module, rounding)
    return layers


def near(generations, exact, unrounded):
    """Wider layers than elsewhere have more values on a rounding edge, so more tokens move."""
    return (
        sorted(errors(generations, exact))[15] < 1e-4
        and typical(errors(generations, unrounded)) > 1e-2
    )


@pytest.mark.parametrize(
    ("scheme", "suffix", "as_published"),
    [(QWEN, "scale_inv", True), (QWEN, "scale_inv", False), (COMPRESSED, "scale", True)],
)
def test_the_cpu_widens_a_checkpoint_and_says_so(tmp_path, scheme, suffix, as_published):
    model, meant = save_in_blocks(tmp_path, scheme, suffix, as_published=as_published)
    assert load_spec(Config(model=str(model))).weight_format == "block-fp8"
    rig = Rig(model)
    assert max(errors(rig.run(ROWS), meant)) < 1e-3
    assert "the CPU cannot multiply in, so it is widened" in rig.prefill.runner.spec.notes[0]


@pytest.mark.parametrize("as_published", [True, False])
def test_it_runs_in_fp8_by_its_own_scales(tmp_path, as_published):
    model, meant = save_in_blocks(tmp_path, as_published=as_published)
    unrounded = shutil.copytree(meant, tmp_path / "unrounded")
    round_activations(meant, rounded_by_blocks)
    assert near(Rig(model, quantization="fp8").run(ROWS), meant, unrounded)


def test_experts_in_fp8_per_channel(tmp_path):
    model = save_model(tmp_path / "model", **SHAPE)
    copy = shutil.copytree(model, tmp_path / "copy")
    for name, weight in round_activations(copy, rounded).named_parameters():
        if MATRIX.search(name):
            weight.data = rounded(weight.data)
    assert near(Rig(model, quantization="fp8").run(ROWS), copy, model)


@pytest.mark.parametrize("as_published", [True, False])
def test_shares_that_cut_blocks_keep_the_stored_values_and_scales(tmp_path, as_published):
    model, meant = save_in_blocks(tmp_path, as_published=as_published)
    expected, x = oracle.reference(meant, torch.float32).model.layers, torch.randn(7, 160)
    shares = [rank.layers for rank in ranks(model, 3, quantization="fp8")]
    for index in range(2):
        whole = expected[index].mlp(x[None])[0]
        in_fp8 = sum(layers[index].mlp(x) for layers in shares)
        assert 0.01 < (in_fp8 - whole).norm() / whole.norm() < 0.06  # the activations' rounding
    for layers in shares:
        for module in filter(lambda x: hasattr(x, "widen"), layers.modules()):
            assert module.weight.dtype == FP8
            module.widen()
    for index in range(2):
        total = sum(layers[index].mlp(x) for layers in shares)
        torch.testing.assert_close(total, expected[index].mlp(x[None])[0])
    ours, theirs = shares[1][0].self_attn, expected[0].self_attn
    q, kv = (slice(32 * heads.start, 32 * heads.stop) for heads in ours.heads)
    parts = theirs.q_proj(x)[:, q], theirs.k_proj(x)[:, kv], theirs.v_proj(x)[:, kv]
    torch.testing.assert_close(ours.qkv_proj(x), torch.cat(parts, 1))
    torch.testing.assert_close(ours.o_proj.weight, theirs.o_proj.weight[:, q])


@pytest.mark.slow
def test_prefill_tp_3_and_decode_tp_2(sandbox, tmp_path):
    model, meant = save_in_blocks(tmp_path)
    assert worst_error_of_each_pair(sandbox, model, [3], [2], reference=meant)[3, 2] < 1e-3
    options = ("--quantization", "fp8")
    errors = worst_error_of_each_pair(sandbox, model, [1, 3], [1, 2], *options, reference=meant)
    assert 1e-2 < errors[3, 2] < 3 * errors[1, 1], errors


def test_fused_halves_that_meet_inside_a_block_are_widened_but_not_rounded_again(tmp_path):
    model, meant = save_in_blocks(tmp_path, as_published=False, moe_intermediate_size=96)
    assert max(errors(Rig(model).run(ROWS), meant)) < 1e-3
    with pytest.raises(UsageError, match=r"gate_up_proj .* inside a block"):
        Rig(model, quantization="fp8")


@pytest.mark.parametrize(("capability", "expected"), [((8, 0), "plain"), ((8, 9), "block-fp8")])
def test_only_a_gpu_without_fp8_widens(tmp_path, capability, expected):
    config = declare(save_model(tmp_path), QWEN)
    spec = widen_without_fp8(config, load_spec(config), Device("cuda:0", 0, capability))
    assert (spec.weight_format, bool(spec.notes)) == (expected, expected == "plain")


@pytest.mark.gpu
@pytest.mark.parametrize("per_block", [True, False])
def test_the_gpu_loses_little_more_than_the_emulation(tmp_path, per_block):
    model, meant = save_in_blocks(tmp_path)
    model, settings = model if per_block else meant, {"kv_cache_tokens": 1024, "max_sequences": 4}
    emulated = Rig(model, quantization="fp8", **settings).run(ROWS)
    quantization = None if per_block else "fp8"
    rig = Rig(model, device="cuda:0", dtype="bfloat16", quantization=quantization, **settings)
    assert rig.prefill.runner.model.layers[0].mlp.down_proj.weight.dtype == FP8
    assert mean(errors(rig.run(ROWS), meant)) < 1.5 * mean(errors(emulated, meant))


@pytest.mark.parametrize("tp", [1, 3, 5])
def test_the_size_of_a_model_counts_each_ranks_padding(tmp_path, tp):
    models = list(ranks(save_in_blocks(tmp_path)[0], tp, quantization="fp8"))
    assert weight_bytes(models[0].spec, tp, 4) == max(map(matrix_bytes, models))


def test_fused_experts_are_no_linear_layers_to_a_scheme(tmp_path):
    spec = load_spec(declare(save_model(tmp_path, **FAMILIES["granitemoe"]), compressed()))
    assert not spec.fp8 and "in some layers, so it is widened" in spec.notes[0]
    assert load_spec(declare(save_model(tmp_path, **FAMILIES["mixtral"]), compressed())).fp8
