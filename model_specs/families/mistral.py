"""Mistral: Llama without biases, and with a sliding window unless the config turns it off."""

from model_specs.families.base import Count, Family, LayerTypes, Size, is_sliding
from model_specs.spec import DenseSpec, LayerSpec


class Mistral(Family, frozen=True, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096
    layer_types: LayerTypes | None = None  # Ministral-8B has its window only in some layers

    def layer(self, index: int) -> LayerSpec:
        slides = not self.layer_types or is_sliding(self.layer_types, index)
        attention = self.attention(window=self.sliding_window if slides else None)
        return LayerSpec(attention, DenseSpec(size=self.intermediate_size))
