"""Gemma 3 squeezes every image into one square. Gemma 4 keeps its shape, within a token budget."""

import math

import msgspec

from model_specs.families.base import Count, Size
from model_specs.vision.base import Grid, Spell, TokenId, TowerShape, Vision, encoder_parameters
from protocol.requests import Image


class _SiglipTower(msgspec.Struct, frozen=True):
    num_hidden_layers: Count = 12
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    image_size: Size = 224
    patch_size: Count = 16


class Gemma3Vision(Vision, frozen=True, kw_only=True):
    vision_config: _SiglipTower
    mm_tokens_per_image: Count = 256
    boi_token_index: TokenId = 255_999
    eoi_token_index: TokenId = 256_000
    image_token_index: TokenId = 262_144

    @property
    def token(self) -> int:
        return self.image_token_index

    @property
    def placeholder(self) -> int:
        return self.boi_token_index

    @property
    def tower(self) -> TowerShape:
        own, tokens = self.vision_config, self.mm_tokens_per_image
        hidden, mlp = own.hidden_size, own.intermediate_size
        patches = (own.image_size // own.patch_size) ** 2
        parameters = encoder_parameters(own.num_hidden_layers, hidden, mlp)
        parameters += hidden * (patches + self.text_config.hidden_size)
        return TowerShape(parameters, hidden, mlp, patches // tokens, tokens)

    def grid(self, image: Image) -> Grid:
        return Grid(1, self.mm_tokens_per_image)

    def text(self, image: Image, spell: Spell) -> str:
        tokens = spell(self.token) * self.mm_tokens_per_image
        return f"\n\n{spell(self.boi_token_index)}{tokens}{spell(self.eoi_token_index)}\n\n"


class _Gemma4Tower(msgspec.Struct, frozen=True):
    num_hidden_layers: Count = 16
    hidden_size: Size = 768
    intermediate_size: Size = 3072
    position_embedding_size: Size = 10_240


class _Gemma4Processor(msgspec.Struct, frozen=True):
    patch_size: Count = 16
    pooling_kernel_size: Count = 3
    max_soft_tokens: Count = 280


class Gemma4Vision(Vision, frozen=True, kw_only=True):
    vision_config: _Gemma4Tower
    processor: _Gemma4Processor
    boi_token_id: TokenId = 255_999
    eoi_token_id: TokenId = 258_882
    image_token_id: TokenId = 258_880

    @property
    def token(self) -> int:
        return self.image_token_id

    @property
    def filler(self) -> int:
        """Its per-layer embeddings are those of padding."""
        return self.text_config.pad_token_id or 0

    @property
    def tower(self) -> TowerShape:
        own, pooled = self.vision_config, self.processor.pooling_kernel_size**2
        hidden, mlp = own.hidden_size, own.intermediate_size
        parameters = encoder_parameters(own.num_hidden_layers, hidden, mlp, mlp_matrices=3)
        parameters += hidden * (2 * own.position_embedding_size + self.text_config.hidden_size)
        return TowerShape(parameters, hidden, mlp, pooled, self.processor.max_soft_tokens)

    def grid(self, image: Image) -> Grid:
        own, height, width = self.processor, image.height, image.width
        side, budget = own.patch_size * own.pooling_kernel_size, own.max_soft_tokens
        scale = math.sqrt(budget * side**2 / (height * width))
        rows, columns = (math.floor(scale * each / side) for each in (height, width))
        if not rows:
            return Grid(1, min(width // height, budget))
        return Grid(rows, columns) if columns else Grid(min(height // width, budget), 1)

    def text(self, image: Image, spell: Spell) -> str:
        tokens = spell(self.token) * self.grid(image).tokens
        return spell(self.boi_token_id) + tokens + spell(self.eoi_token_id)
