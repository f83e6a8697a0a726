"""Towers on the meta device, whose tensors have no values to read and mix with no others."""

import PIL.Image
import pytest
import torch

from model_runtime.vision.load import load_tower
from model_specs.load import load_spec
from protocol.config import Config


@pytest.mark.parametrize(
    "family", ["qwen3_5", "qwen3_vl", pytest.param("gemma3", marks=pytest.mark.slow)]
)
def test_a_tower_is_queued_without_waiting_for_the_device(vision_model, monkeypatch, family):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    config, device = Config(model=str(vision_model(family)), weights="random"), torch.device("meta")
    tower = load_tower(config, load_spec(config), device, torch.bfloat16)
    images = [tower.prepare(PIL.Image.new("RGB", size)) for size in [(90, 41), (30, 58)]]
    features = tower(images)
    assert (features.device, features.dtype) == (device, torch.bfloat16)
    assert len(features) == sum(image.tokens for image in images)
