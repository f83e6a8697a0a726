"""How a checkpoint takes images, by config.json's `model_type`. It needs no transformers."""

from typing import Any

import msgspec

from model_specs.checkpoint.files import (
    ADAPTER_CONFIG,
    CONFIG,
    IMAGE_FILES,
    ModelFiles,
    find_model,
    read_json,
)
from model_specs.vision.base import Vision
from model_specs.vision.gemma import Gemma3Vision, Gemma4Vision
from model_specs.vision.idefics import IdeficsVision
from model_specs.vision.qwen import QwenVision
from protocol.config import Config
from protocol.errors import RowError, UsageError

VISIONS: dict[str, type[Vision]] = {
    "gemma3": Gemma3Vision,
    "gemma4": Gemma4Vision,
    "idefics3": IdeficsVision,
    "qwen3_5": QwenVision,
    "qwen3_5_moe": QwenVision,
    "qwen3_vl": QwenVision,
    "qwen3_vl_moe": QwenVision,
    "smolvlm": IdeficsVision,
}


def no_images(cause: str) -> RowError:
    return RowError("unsupported_parameter", f"the row has an image, but {cause}", "messages")


def load_vision(config: Config) -> Vision:
    """Raises RowError, since a model that cannot take images still answers all other rows."""
    vision = read_vision(find_model(config))
    if not config.images:
        raise no_images("--no-images has left out the vision tower")
    if config.model_code == "transformers":
        raise no_images("--model-code transformers runs only text")
    return vision


def read_vision(files: ModelFiles) -> Vision:
    """The same, whatever the settings are."""
    source = read_json(files.base.folder / CONFIG)
    kind = str(source.get("model_type"))
    if not source.get("vision_config"):
        raise no_images("the model takes only text")
    if kind not in VISIONS:
        raise no_images(f"only the model types {', '.join(VISIONS)} take images here, not {kind}")
    try:
        if not (processor := processor_settings(files)):
            raise no_images("the model has no preprocessor_config.json to say how to resize it")
        return msgspec.convert(source | {"processor": processor}, VISIONS[kind], strict=False)
    except (UsageError, ValueError, msgspec.ValidationError) as error:
        raise no_images(f"the model's settings for images cannot be used: {error}") from error


def processor_settings(files: ModelFiles) -> dict[str, Any]:
    """Those of the image processor: an adapter's if it has any. Empty if there are none."""
    for repository in files.repositories:
        repository.fetch([CONFIG, ADAPTER_CONFIG, *IMAGE_FILES])  # the hub warns if none matches
        whole, own, _ = (read_json(repository.folder / name) for name in IMAGE_FILES)
        if settings := whole.get("image_processor") or own:  # as transformers 5 and 4 save them
            return msgspec.convert(settings, dict[str, Any])
    return {}
