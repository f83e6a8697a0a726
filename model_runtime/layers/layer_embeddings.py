"""Per-layer embeddings: a small vector for each token and layer, which that layer gates and adds.

T is tokens, L layers and P the vectors' size. But for the table, every rank has all of it.
"""

from functools import partial

from torch import Tensor
from torch.nn import functional as F

from model_runtime.kernels.reference.pointwise import rms_norm
from model_runtime.layers.build import Build
from model_runtime.layers.embedding import VocabularyShare
from model_runtime.layers.norm import Norm
from model_runtime.weights.declared import Shard, Weight, Weighted
from model_specs.spec import LayerEmbeddingsSpec


class LayerEmbeddings(Weighted):
    table: Tensor  # [vocabulary, L * P]
    projection: Tensor  # [L * P, hidden]
    norm: Tensor

    def __init__(self, build: Build, own: LayerEmbeddingsSpec) -> None:
        spec, vocabulary = build.spec, VocabularyShare(build)
        size, width = own.size, spec.layer_embedding_width
        projection = Shard("model.per_layer_model_projection.weight", (width, spec.hidden_size))
        super().__init__(
            table=vocabulary.weight("model.embed_tokens_per_layer.weight", (own.vocab_size, width)),
            projection=Weight([projection]),
            norm=Weight([Shard("model.per_layer_projection_norm.weight", (size,))]),
        )
        self._spec, self._vocabulary, self._linear = spec, vocabulary, build.kernels.linear

    def forward(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """[T, L, P], from the table and from the tokens' usual embeddings."""
        spec, size = self._spec, len(self.norm)
        own = self._vocabulary.look_up(self.table, tokens).view(len(tokens), -1, size)
        projected = (
            self._linear(embedded, self.projection).view_as(own).mul_(spec.hidden_size**-0.5)
        )
        normed = rms_norm(projected, self.norm, spec.norm_eps)
        return normed.add_(own * size**0.5).mul_(2**-0.5)


class LayerEmbeddingGate(Weighted):
    gate: Tensor  # [P, hidden]
    projection: Tensor  # [hidden, P]

    def __init__(self, build: Build, layer: str, size: int) -> None:
        hidden = build.spec.hidden_size
        super().__init__(
            gate=Weight([Shard(f"{layer}.per_layer_input_gate.weight", (size, hidden))]),
            projection=Weight([Shard(f"{layer}.per_layer_projection.weight", (hidden, size))]),
        )
        self.norm = Norm(build, f"{layer}.post_per_layer_input_norm")
        self._kernels = build.kernels

    def forward(self, x: Tensor, vectors: Tensor) -> Tensor:
        """What the layer's `vectors` [T, P] add to the residual stream x, before `norm`."""
        kernels, gelu = self._kernels, partial(F.gelu, approximate="tanh")
        gated = kernels.elementwise(gelu, kernels.linear(x, self.gate)).mul_(vectors)
        return kernels.linear(gated, self.projection)
