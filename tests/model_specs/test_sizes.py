"""Step sizes, and the refusal of a model that cannot fit, for published shapes on real cards."""

import json

import pytest

from benchmarks.support.shapes import SHAPES
from model_specs.formats.precision import Device
from model_specs.load import load_spec
from model_specs.sizes.memory import CUDA_CONTEXT, check_fits, cuda_margin, weight_bytes
from model_specs.sizes.step_sizes import activation_bytes, logit_bytes, step_sizes
from protocol.config import Config, Placement
from protocol.errors import UsageError
from splitbatch._launch import preflight
from tests.model_runtime.test_experts import matrix_bytes, ranks
from tests.tiny_models import FAMILIES, save_model, save_tokenizer

ROUNDS = {"prefill_policy": "let-prefill-wait", "decode_steps": 8}


def card(gigabytes, capability=(9, 0)):
    return Device("cuda:0", int(gigabytes * 1e9) - CUDA_CONTEXT, capability)


@pytest.fixture
def shape(tmp_path):
    def shape(name, **settings):
        (tmp_path / "config.json").write_text(json.dumps(SHAPES[name]))
        config = Config(model=str(tmp_path), **settings)
        return config, load_spec(config)

    return shape


@pytest.mark.parametrize("family", ["llama", "granitemoe", "qwen3_moe"])
@pytest.mark.parametrize("tp", [1, 3])
def test_the_size_is_that_of_the_loaded_matrices(tmp_path, family, tp):
    models = list(ranks(save_model(tmp_path, **FAMILIES[family]), tp))
    assert weight_bytes(models[0].spec, tp, 4) == max(map(matrix_bytes, models))


@pytest.mark.parametrize(
    ("name", "settings", "gigabytes", "expected"),
    [
        ("llama-3.1-8b", {}, 85, (8192, 1024)),
        ("qwen3-30b-a3b", {}, 85, (8192, 4096)),
        ("qwen3-30b-a3b", {"quantization": "fp8"}, 85, (16384, 4096)),
        ("qwen3-30b-a3b-block-fp8", {"sparse_patterns": "p.json"}, 85, (8192, 4096)),
        ("gpt-oss-20b", {}, 85, (8192, 2048)),
        ("gemma-4-26b-a4b", {"quantization": "fp8"}, 85, (16384, 4096)),
        ("gemma-4-26b-a4b", {"quantization": "fp8"}, 40, (8192, 512)),
        ("gemma-4-26b-a4b", {"quantization": "fp8"} | ROUNDS, 85, (32768, 4096)),
        ("qwen3-0.6b", {}, 85, (32768, 2048)),
        ("qwen3-0.6b", {}, 8, (16384, 256)),
        ("qwen3-0.6b", {"sparse_patterns": "p.json"}, 85, (8192, 2048)),
        ("qwen3-8b", {}, 24, (4096, 512)),
        ("qwen3-8b", {"prefill_chunk": 9000, "max_sequences": 3000}, 24, (9000, 3000)),
    ],
)
def test_steps_follow_the_model_and_the_memory(shape, name, settings, gigabytes, expected):
    assert step_sizes(*shape(name, **settings), 1, card(gigabytes))[:2] == expected


@pytest.mark.parametrize(
    ("name", "capability", "brief", "graph_rows"),
    [
        ("qwen3-0.6b", (9, 0), True, 2048),
        ("qwen3-0.6b", (7, 5), False, 1024),
        ("qwen3-0.6b", None, False, 128),
        ("llama-3.1-8b", (9, 0), False, 1024),
        ("qwen3-30b-a3b", (9, 0), False, 1024),  # its hidden size is a small model's
    ],
)
def test_only_a_small_dense_model_on_a_fast_gpu_has_brief_steps(
    shape, name, capability, brief, graph_rows
):
    sizes = step_sizes(*shape(name), 1, card(85, capability))
    assert (sizes.brief, sizes.graph_rows) == (brief, graph_rows)


@pytest.mark.parametrize(
    ("name", "gigabytes", "least"), [("qwen3-8b", 24, 25_000), ("qwen3-14b", 34, 10_000)]
)
def test_defaults_leave_a_small_card_room_for_kv(shape, name, gigabytes, least):
    """A card of "32 GB" has 32 GiB."""
    (config, spec), device = shape(name), card(gigabytes)
    check_fits(config, spec, 1, device)
    sizes = step_sizes(config, spec, 1, device)
    steps = max(activation_bytes(spec, sizes.tokens, 1, 2), logit_bytes(spec, sizes, 1, 2))
    room = device.memory - weight_bytes(spec, 1, 2) - steps - cuda_margin(1)
    assert room / (spec.layers * 2 * spec.kv_heads * spec.head_size * 2) > least


@pytest.mark.parametrize(
    ("settings", "device", "tp", "words"),
    [
        ({}, card(48), 1, "take 61.0 GB, .* TP size of 2, .*, or with --quantization fp8$"),
        ({}, card(48, (8, 0)), 1, "TP size of 2, with as much memory for each rank$"),
        ({}, card(24), 2, "or 30.5 GB on each of 2 ranks, .* TP size of 3, .* fp8$"),
        ({"dtype": "float32"}, card(85), 1, "take 122.1 GB, .* --dtype bfloat16$"),
        ({"dtype": "float16"}, card(48), 1, "--quantization fp8 --dtype bfloat16$"),
        ({}, card(24), 1, "TP size of 3, .*, or with --quantization fp8 and a TP size of 2$"),
        ({}, card(6), 1, r"fit with --quantization fp8 and a TP size of \d+$"),  # one host
        ({}, card(2), 1, "no other TP size or precision would fit"),
        ({}, Device("this machine", 64 * 10**9, None), 1, "122.1 GB, .* with --dtype bfloat16$"),
    ],
)
def test_a_refusal_gives_the_size_and_what_would_fit(shape, settings, device, tp, words):
    with pytest.raises(UsageError, match=words):
        check_fits(*shape("qwen3-30b-a3b", **settings), tp, device)


def test_a_checkpoint_that_a_gpu_must_widen_is_judged_by_its_wide_size(
    shape, tmp_path, monkeypatch
):
    config, _ = shape("qwen3-30b-a3b-block-fp8")
    save_tokenizer(tmp_path)
    groups = [Placement(group="a", role="both", devices=("cuda:0",))]
    monkeypatch.setattr(preflight, "describe", lambda *_: card(48, (8, 9)))
    preflight.check_model(config, groups)
    monkeypatch.setattr(preflight, "describe", lambda *_: card(48, (8, 6)))
    with pytest.raises(UsageError, match=r"take 61\.0 GB"):
        preflight.check_model(config, groups)


def test_run_refuses_a_model_that_is_too_large_before_it_looks_for_weights(sandbox, tmp_path):
    folder = tmp_path / "model"
    save_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(SHAPES["qwen3-30b-a3b"] | {"num_experts": 4096}))
    rows = sandbox.write_rows("in.jsonl", [{"prompt": "a"}])
    ended = sandbox.run(
        "run", rows, "-o", "out.jsonl", "--model", folder, "--device", "cpu", status=2
    )
    assert "does not fit: its weights take 3,717.0 GB" in ended.stderr
