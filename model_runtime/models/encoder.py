"""BERT's layers, as one tensor-parallel rank sees them. A step's texts lie end to end, unpadded."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from model_runtime.layers.build import Build
from model_runtime.layers.embedding import VocabularyShare
from model_runtime.layers.linear import column_parallel, row_parallel
from model_runtime.layers.pooler import Pooler, Spans
from model_runtime.weights.declared import Shard, Weight, Weighted
from model_specs.sharding import share
from model_specs.spec import EncoderActivation

_WORDS = "embeddings.word_embeddings.weight"
_ACTIVATIONS: dict[EncoderActivation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class EncoderInputs(NamedTuple):
    tokens: Tensor  # [T], like the next two
    positions: Tensor
    types: Tensor
    spans: Spans


class Encoder(Weighted):
    embed_tokens: Tensor
    embed_positions: Tensor
    embed_types: Tensor

    def __init__(self, build: Build) -> None:
        spec, hidden = build.spec, build.spec.hidden_size
        assert spec.encoder
        # A model that was saved with a head has its family's name before those of its body.
        prefix = next((x for x in ("bert.", "roberta.") if build.is_stored(x + _WORDS)), "")

        def table(kind: str, rows: int) -> Weight:
            return Weight([Shard(f"{prefix}embeddings.{kind}_embeddings.weight", (rows, hidden))])

        words = VocabularyShare(build)
        super().__init__(
            embed_tokens=words.weight(prefix + _WORDS, (spec.vocab_size, hidden)),
            embed_positions=table("position", spec.encoder.positions),
            embed_types=table("token_type", spec.encoder.token_types),
        )
        self.spec, self.tp, self._words = spec, build.tp, words
        self.norm = LayerNorm(build, f"{prefix}embeddings.LayerNorm")
        names = (f"{prefix}encoder.layer.{index}" for index in range(spec.layers))
        self.layers = nn.ModuleList(EncoderLayer(build, name) for name in names)
        self.pooler = Pooler(build, prefix)
        self._first_only = build.fused and self.pooler.modes == ("cls",)

    def forward(self, inputs: EncoderInputs) -> Tensor:
        """A vector or a score for each sequence."""
        x = self._words.look_up(self.embed_tokens, inputs.tokens)
        x += F.embedding(inputs.types, self.embed_types)
        x = self.norm(x, F.embedding(inputs.positions, self.embed_positions))
        for index, layer in enumerate(self.layers, 1):
            x = layer(x, inputs.spans, self._first_only and index == len(self.layers))
        pooled: Tensor = self.pooler(x, None if self._first_only else inputs.spans)
        return pooled


class EncoderLayer(nn.Module):
    def __init__(self, build: Build, name: str) -> None:
        super().__init__()
        spec, tp, hidden = build.spec, build.tp, build.spec.hidden_size
        assert spec.encoder
        self.tp, self.kernels = tp, build.kernels
        self._activation = _ACTIVATIONS[spec.encoder.activation]
        heads, units = share(spec.heads, tp.size, tp.rank), share(spec.mlp_size, tp.size, tp.rank)
        self._heads = len(heads), spec.head_size
        own = range(heads.start * spec.head_size, heads.stop * spec.head_size)
        parts = [(f"{name}.attention.self.{x}", hidden, own) for x in ("query", "key", "value")]
        self.qkv_proj = column_parallel(build, parts, bias=True)
        self.o_proj = row_parallel(build, f"{name}.attention.output.dense", hidden, own, bias=True)
        self.attention_norm = LayerNorm(build, f"{name}.attention.output.LayerNorm")
        up = f"{name}.intermediate.dense", spec.mlp_size, units
        self.up_proj = column_parallel(build, [up], bias=True)
        self.down_proj = row_parallel(build, f"{name}.output.dense", spec.mlp_size, units, True)
        self.output_norm = LayerNorm(build, f"{name}.output.LayerNorm")

    def forward(self, x: Tensor, spans: Spans, first_only: bool) -> Tensor:
        """With `first_only`, all but each sequence's first token leave after attention."""
        qkv = self.qkv_proj(x).view(len(x), 3, *self._heads)
        attended = self.kernels.encoder_attention(qkv, spans.starts, spans.longest).flatten(1)
        if first_only:
            x, attended = x[spans.starts[:-1]], attended[spans.starts[:-1]]
        x = self.attention_norm(self.tp.sum(self.o_proj(attended)), x)
        term = self.down_proj(self._activation(self.up_proj(x)))
        normed: Tensor = self.output_norm(self.tp.sum(term), x)
        return normed


class LayerNorm(Weighted):
    """Of a sublayer's output plus its input."""

    weight: Tensor
    bias: Tensor

    def __init__(self, build: Build, name: str) -> None:
        # The first checkpoints have TensorFlow's names.
        stored = ("gamma", "beta") if build.is_stored(f"{name}.gamma") else ("weight", "bias")
        weight, bias = (Weight([Shard(f"{name}.{x}", (build.spec.hidden_size,))]) for x in stored)
        super().__init__(weight=weight, bias=bias)
        self.kernels, self.eps = build.kernels, build.spec.norm_eps

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.kernels.add_layer_norm(x, residual, self.weight, self.bias, self.eps)
