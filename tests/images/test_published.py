"""The published configs and processor settings, with random weights in their towers."""

import json
from functools import partial

import PIL.Image
import pytest
import torch
import transformers

from benchmarks.tasks import pages
from model_runtime.vision.load import load_tower
from model_runtime.vision.towers import TOWERS
from model_specs.checkpoint.files import find_model
from model_specs.load import load_spec
from model_specs.vision import load_vision, processor_settings
from model_specs.vision.memory import image_budget
from protocol.config import Config
from protocol.errors import RowError
from protocol.requests import Image
from tests.model_runtime.weights.test_published import GEMMA

pytestmark = pytest.mark.slow

HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
QWEN3_VL = {  # Qwen3-VL-235B-A22B, whose tower has the whole model's type
    "model_type": "qwen3_vl_moe",
    "image_token_id": 151655,
    "text_config": {
        "model_type": "qwen3_vl_moe_text",
        "head_dim": 128,
        "hidden_size": 4096,
        "moe_intermediate_size": 1536,
        "num_attention_heads": 64,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 94,
        "num_key_value_heads": 4,
        "vocab_size": 151936,
    },
    "vision_config": pages.TOWER
    | {"model_type": "qwen3_vl_moe", "out_hidden_size": 4096, "deepstack_visual_indexes": [0]},
}
GEMMA3 = {  # gemma-3-4b-it
    "model_type": "gemma3",
    "text_config": {"model_type": "gemma3_text", "hidden_size": 2560, "sliding_window": 1024},
    "vision_config": {
        "model_type": "siglip_vision_model",
        "hidden_size": 1152,
        "image_size": 896,
        "intermediate_size": 4304,
        "num_attention_heads": 16,
        "num_hidden_layers": 27,
        "patch_size": 14,
        "vision_use_head": False,
    },
}
PUBLISHED = {
    "qwen3_vl": (
        QWEN3_VL,
        pages.PROCESSOR | {"image_processor_type": "Qwen2VLImageProcessorFast", "merge_size": 2},
        (2, 2145),
    ),
    "gemma3": (
        GEMMA3,
        HALVES
        | dict.fromkeys(["do_convert_rgb", "do_pan_and_scan", "pan_and_scan_max_num_crops"])
        | {"image_seq_length": 256, "resample": 2, "size": {"height": 896, "width": 896}},
        (1, 256),
    ),
    "gemma4": (
        GEMMA,
        {"do_normalize": False, "image_seq_length": 280, "max_soft_tokens": 280, "resample": 3},
        (1, 266),
    ),
}


def publish(folder, config, processor):
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return Config(model=str(folder), weights="random")


@pytest.mark.parametrize(("source", "processor", "shape"), PUBLISHED.values(), ids=PUBLISHED)
def test_a_page_has_its_tokens_and_one_layer_of_the_tower_runs(tmp_path, source, processor, shape):
    depth = "depth" if "depth" in source["vision_config"] else "num_hidden_layers"
    shallow = source | {"vision_config": source["vision_config"] | {depth: 1}}
    config = publish(tmp_path, shallow, processor)
    spec, (vectors, tokens) = load_spec(config), shape
    tower = load_tower(config, spec, torch.device("cpu"), torch.float32)
    assert tower.prepare(PIL.Image.new("RGB", pages.PAGE)).tokens == tokens
    features = tower([small := tower.prepare(PIL.Image.new("RGB", (300, 200), "white"))])
    assert features.shape == (small.tokens, vectors, spec.hidden_size) and features.isfinite().all()
    assert load_vision(config).grid(Image(b"", *pages.PAGE)).tokens == tokens


@pytest.mark.parametrize(("source", "processor", "_"), PUBLISHED.values(), ids=PUBLISHED)
def test_the_towers_size_is_known_without_transformers(tmp_path, source, processor, _):
    config = publish(tmp_path, source, processor)
    whole = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        tower = TOWERS[whole.model_type](whole, processor_settings(find_model(config)))
    parameters = sum(each.numel() for each in tower.parameters())
    assert load_vision(config).tower.parameters == pytest.approx(parameters, rel=0.03)


def test_a_small_gpu_takes_smaller_images_or_none_and_keeps_its_pool(tmp_path):
    config = publish(tmp_path, *PUBLISHED["qwen3_vl"][:2])
    budget = partial(image_budget, load_vision(config), load_spec(config), 8192, 2, 1 << 30)
    large, small = budget(55 << 30), budget(4 << 30)
    assert (large.most_tokens, small.most_tokens) == (None, 4096)
    assert small.reserve < 2 << 30 < large.reserve < 5 << 30
    with pytest.raises(RowError, match="over half of what the weights leave"):
        budget(2 << 30)
