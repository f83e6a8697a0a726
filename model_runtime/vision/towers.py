"""Each family's image processor, tower and projector, behind one interface.

A processor only resizes and cuts. Its pixels stay bytes until they are on the device, where they
are scaled: as floats they would take four times the memory, and most of a thread's time.
"""

from abc import abstractmethod
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import vision_utils

from model_runtime.step.inputs import upload


class Pixels(NamedTuple):
    """One image, ready for the tower."""

    values: NDArray[np.uint8]
    tokens: int
    places: NDArray[np.int64] | None = None  # what else the tower needs to know of its patches


def _class(family: str, file: str, name: str) -> Any:
    """By its module, since transformers' front page hides what it thinks needs torchvision."""
    return getattr(import_module(f"transformers.models.{family}.{file}_{family}"), name)


class Tower(nn.Module):
    """Its submodules have the names that checkpoints have."""

    processor: Any

    @abstractmethod
    def prepare(self, image: Image) -> Pixels:
        """Any thread may call it."""

    @abstractmethod
    def forward(self, images: Sequence[Pixels]) -> Tensor:
        """[tokens, 1 + DeepStack's layers, hidden], image after image."""

    def _process(self, image: Image, **options: Any) -> Any:
        return self.processor([image], do_rescale=False, do_normalize=False, **options)

    def _scaled(self, images: Sequence[Pixels], channel_stride: int) -> Tensor:
        """So many values in a row belong to one colour."""
        own, weight = self.processor, next(self.parameters())
        scale, offset = np.full(3, own.rescale_factor if own.do_rescale else 1.0), np.zeros(3)
        if own.do_normalize:
            scale, offset = scale / own.image_std, (offset - own.image_mean) / own.image_std
        factors = upload(np.array([scale, offset], np.float32)[..., None], weight.device)
        values = torch.cat([upload(image.values, weight.device) for image in images])
        scaled = torch.addcmul(factors[1], values.view(-1, 3, channel_stride), factors[0])
        return scaled.view(values.shape).to(weight.dtype)


class QwenTower(Tower):
    def __init__(self, config: Any, settings: dict[str, Any]) -> None:
        super().__init__()
        prefix = type(config).__name__.removesuffix("Config")
        processor = _class("qwen2_vl", "image_processing_pil", "Qwen2VLImageProcessorPil")
        self.processor = processor.from_dict(settings)
        self.visual = _class(config.model_type, "modeling", f"{prefix}VisionModel")(
            config.vision_config
        )
        # The convolution's kernel covers all of its input, and as a product it is far faster.
        conv = self.visual.patch_embed.proj
        conv.forward = lambda x: F.linear(x.flatten(1), conv.weight.flatten(1), conv.bias)

    def prepare(self, image: Image) -> Pixels:
        processed = self._process(image)
        values, grid = processed["pixel_values"], np.asarray(processed["image_grid_thw"])
        return Pixels(values.astype(np.uint8), len(values) // self.processor.merge_size**2, grid)

    def forward(self, images: Sequence[Pixels]) -> Tensor:
        patches = self._scaled(images, images[0].values.shape[1] // 3)
        grids = torch.from_numpy(np.concatenate([image.places for image in images]))
        output = self.visual(patches, grid_thw=grids, **self._places(grids, patches.device))
        return torch.stack([output.pooler_output, *output.get("deepstack_features", ())], dim=1)

    def _places(self, grids: Tensor, device: torch.device) -> dict[str, Tensor]:
        """The grids stay on the host: the tower reads them, and would wait for the device."""
        own, merge = self.visual, self.visual.spatial_merge_size
        indices, weights = vision_utils.get_vision_interpolation_indices_and_weights(
            grids,
            own.num_grid_per_side,
            own.interpolation_mode,
            own.interpolation_align_corners,
            merge,
        )
        positions = vision_utils.get_vision_position_ids(grids, merge)
        places = {"interp_indices": indices, "interp_weights": weights, "position_ids": positions}
        return {name: upload(values.numpy(), device) for name, values in places.items()}


class IdeficsTower(Tower):
    def __init__(self, config: Any, settings: dict[str, Any]) -> None:
        super().__init__()
        family, prefix = config.model_type, type(config).__name__.removesuffix("Config")
        processor = _class(family, "image_processing_pil", f"{prefix}ImageProcessorPil")
        self.processor = processor.from_dict(settings)
        own = config.vision_config
        self.vision_model = _class(family, "modeling", f"{prefix}VisionTransformer")(own)
        self.connector = _class(family, "modeling", f"{prefix}Connector")(config)
        self._tile_tokens = (own.image_size // own.patch_size // config.scale_factor) ** 2

    def prepare(self, image: Image) -> Pixels:
        [tiles] = self._process(image, do_pad=False)["pixel_values"]
        return Pixels(np.array(tiles, np.uint8), len(tiles) * self._tile_tokens)

    def forward(self, images: Sequence[Pixels]) -> Tensor:
        tiles = self._scaled(images, images[0].values[0, 0].size)
        features: Tensor = self.connector(self.vision_model(tiles).last_hidden_state)
        return features.flatten(0, 1)[:, None]


class Gemma3Tower(Tower):
    def __init__(self, config: Any, settings: dict[str, Any]) -> None:
        super().__init__()
        processor = _class("gemma3", "image_processing_pil", "Gemma3ImageProcessorPil")
        self.processor = processor.from_dict(settings)
        self.vision_tower = _class("siglip", "modeling", "SiglipVisionModel")(config.vision_config)
        projector = _class("gemma3", "modeling", "Gemma3MultiModalProjector")
        self.multi_modal_projector = projector(config)
        self._tokens = config.mm_tokens_per_image

    def prepare(self, image: Image) -> Pixels:
        processed = self._process(image, do_pan_and_scan=False)
        return Pixels(np.array(processed["pixel_values"], np.uint8), self._tokens)

    def forward(self, images: Sequence[Pixels]) -> Tensor:
        squares = self._scaled(images, images[0].values[0, 0].size)
        features: Tensor = self.multi_modal_projector(self.vision_tower(squares).last_hidden_state)
        return features.flatten(0, 1)[:, None]


class Gemma4Tower(Tower):
    def __init__(self, config: Any, settings: dict[str, Any]) -> None:
        super().__init__()
        processor = _class("gemma4", "image_processing_pil", "Gemma4ImageProcessorPil")
        self.processor = processor.from_dict(settings)
        self.vision_tower = _class("gemma4", "modeling", "Gemma4VisionModel")(config.vision_config)
        embedder = _class("gemma4", "modeling", "Gemma4MultimodalEmbedder")
        self.embed_vision = embedder(config.vision_config, config.text_config)

    def prepare(self, image: Image) -> Pixels:
        processed = self._process(image)
        [tokens], places = processed["num_soft_tokens_per_image"], processed["image_position_ids"]
        return Pixels(processed["pixel_values"].astype(np.uint8), int(tokens), places)

    def forward(self, images: Sequence[Pixels]) -> Tensor:
        patches = self._scaled(images, 1)
        places = upload(np.concatenate([image.places for image in images]), patches.device)
        features: Tensor = self.embed_vision(self.vision_tower(patches, places).last_hidden_state)
        return features[:, None]


TOWERS: dict[str, type[Tower]] = {
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
    "idefics3": IdeficsTower,
    "qwen3_5": QwenTower,
    "qwen3_5_moe": QwenTower,
    "qwen3_vl": QwenTower,
    "qwen3_vl_moe": QwenTower,
    "smolvlm": IdeficsTower,
}
