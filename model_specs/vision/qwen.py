"""Qwen3-VL and Qwen3.5: an image keeps about its size, with a token for each 32 x 32 pixels."""

import math

import msgspec

from model_specs.families.base import Count, Size
from model_specs.rope import merge_rope
from model_specs.vision.base import Grid, Spell, TokenId, TowerShape, Vision, encoder_parameters
from protocol.requests import Image

_MOST_ASPECT = 200


class _Tower(msgspec.Struct, frozen=True):
    depth: Count = 27
    hidden_size: Size = 1152
    intermediate_size: Size = 4304
    deepstack_visual_indexes: tuple[int, ...] = (8, 16, 24)


class _Areas(msgspec.Struct, frozen=True):
    """In pixels, whatever the names say."""

    shortest_edge: Size = 56 * 56
    longest_edge: Size = 28 * 28 * 1280


class _Processor(msgspec.Struct, frozen=True):
    patch_size: Count = 14
    merge_size: Count = 2
    size: _Areas = _Areas()
    min_pixels: Size | None = None
    max_pixels: Size | None = None

    @property
    def side(self) -> int:
        """Of the square that becomes one token."""
        return self.patch_size * self.merge_size

    @property
    def areas(self) -> tuple[int, int]:
        return self.min_pixels or self.size.shortest_edge, self.max_pixels or self.size.longest_edge


class _Sections(msgspec.Struct):
    mrope_section: tuple[int, int, int] | None = None


class QwenVision(Vision, frozen=True, kw_only=True):
    vision_config: _Tower
    processor: _Processor
    image_token_id: TokenId

    def __post_init__(self) -> None:
        _ = self.mrope_section  # so that a malformed one shows now

    @property
    def token(self) -> int:
        return self.image_token_id

    @property
    def deepstack(self) -> int:
        return len(self.vision_config.deepstack_visual_indexes) if self._is_qwen3_vl else 0

    @property
    def mrope_section(self) -> tuple[int, int, int]:
        rope = merge_rope(self.text_config.rope_parameters, self.text_config.rope_scaling)
        default = (24, 20, 20) if self._is_qwen3_vl else (11, 11, 10)
        return msgspec.convert(rope, _Sections).mrope_section or default

    @property
    def tower(self) -> TowerShape:
        own, merged = self.vision_config, self.processor.merge_size**2
        hidden, mlp = own.hidden_size, own.intermediate_size
        merger = merged * hidden * (merged * hidden + self.text_config.hidden_size)
        parameters = encoder_parameters(own.depth, hidden, mlp) + (1 + self.deepstack) * merger
        most_tokens = self.processor.areas[1] // self.processor.side**2
        return TowerShape(parameters, hidden, mlp, merged, most_tokens)

    def grid(self, image: Image) -> Grid:
        side, (least, most) = self.processor.side, self.processor.areas
        sides, area = (image.height, image.width), image.height * image.width
        if max(sides) > _MOST_ASPECT * min(sides):
            raise ValueError(f"one side may be at most {_MOST_ASPECT} times as long as the other")
        grid = Grid(*(round(each / side) for each in sides))
        if grid.tokens * side**2 > most:
            shrink = math.sqrt(area / most)
            return Grid(*(max(math.floor(each / shrink / side), 1) for each in sides))
        if grid.tokens * side**2 < least:
            stretch = math.sqrt(least / area)
            return Grid(*(math.ceil(each * stretch / side) for each in sides))
        return grid

    def text(self, image: Image, spell: Spell) -> str:
        return spell(self.token) * self.grid(image).tokens

    @property
    def _is_qwen3_vl(self) -> bool:
        return self.model_type.startswith("qwen3_vl")
