"""A model as a description: its layers, one by one, and what surrounds them."""

from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

import msgspec

from model_specs.delta_record import Record, record_layout
from model_specs.pooling import PoolingSpec
from model_specs.rope import Rope
from model_specs.sharding import rank_heads

# The FP8 formats have a scale for each output channel, or for each block of 128 x 128 weights.
WeightFormat = Literal["plain", "fp8", "block-fp8", "4-bit"]
FourBitLayout = Literal["awq", "gptq", "gptq_v2", "compressed-tensors", "modelopt", "mxfp4"]


class AttentionSpec(msgspec.Struct, frozen=True, kw_only=True, tag="attention"):
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    rotary_size: int | None = None  # RoPE turns only so many of a head's values, the first
    window: int | None = None  # the tokens that a query sees, itself included
    scale: float | None = None  # of the scores, where it is not 1 / sqrt(head_size)
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    v_norm: bool = False  # with no weight
    v_from_k: bool = False  # K's projection serves for V too
    sinks: bool = False  # each head has a score of its own in the softmax, for a value of zero
    kv_layer: int | None = None  # an earlier layer whose KV it attends to, having none of its own
    output_gate: bool = False  # in `q_proj`, each head's queries are followed by a sigmoid gate
    sees_whole_images: bool = False  # an image's tokens attend to its later ones too


class DeltaNetSpec(msgspec.Struct, frozen=True, kw_only=True, tag="deltanet"):
    """Gated DeltaNet. In place of KV, each head keeps a matrix that maps keys to values."""

    heads: int  # of values, each with its own state
    key_heads: int  # of queries and keys, which neighbouring heads share
    key_size: int
    value_size: int
    conv_size: int  # the tokens that the convolution of q, k and v sees, the new one included
    # The checkpoint has `in_proj_qkvz` and `in_proj_ba`, with their rows by key head, in place of
    # `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.
    interleaved: bool = False

    def rank_heads(self, tp: int, rank: int) -> range:
        return rank_heads(self.heads, self.key_heads, tp, rank).query

    def rank_key_heads(self, tp: int, rank: int) -> range:
        return rank_heads(self.heads, self.key_heads, tp, rank).kv

    def record(self, item_size: int) -> Record:
        return record_layout(self.key_size, self.value_size, self.conv_size, item_size)

    def record_size(self, item_size: int) -> int:
        return self.record(item_size).size


# A mixer with state. The cache needs of it only `heads`, `rank_heads` and `record_size`: for each
# sequence, each head has a record of so many float32 values, given the item size of the model's
# dtype. A record is complete in itself, so a copy of its bytes is a copy of the state.
RecurrentSpec = DeltaNetSpec


class Activation(NamedTuple):
    """How an MLP combines gate and up: silu(gate) * up, or the same with GELU's tanh approximation.

    "clamped" is gate * sigmoid(alpha * gate) * (up + 1), with gate <= limit and |up| <= limit.
    """

    kind: Literal["silu", "gelu_tanh", "clamped"]
    alpha: float = 1.702
    limit: float = 7.0


SILU, GELU_TANH = Activation("silu"), Activation("gelu_tanh")


class DenseSpec(msgspec.Struct, frozen=True, kw_only=True, tag="dense"):
    size: int
    bias: bool = False
    activation: Activation = SILU
    name: str = "mlp"  # within the layer


class SeparateExperts(msgspec.Struct, frozen=True, kw_only=True):
    """The stored names of experts that have a matrix each. `{}` is the expert's number."""

    gate: str
    up: str
    down: str


class FusedExperts(msgspec.Struct, frozen=True, kw_only=True):
    """The stored names of all experts' matrices, stacked."""

    gate_up: str
    down: str
    interleaved: bool = False  # the outputs of gate and up alternate, and are not two halves
    transposed: bool = False  # [experts, inputs, outputs]
    maybe_transposed: bool = False  # if only that fits its shape


class ExpertsSpec(msgspec.Struct, frozen=True, kw_only=True, tag="experts"):
    """The router's softmax picks `top_k` experts for each token, and weighs their outputs."""

    experts: int
    top_k: int
    size: int  # of one expert
    renormalize: bool  # the chosen experts' weights add up to 1
    activation: Activation = SILU
    bias: bool = False  # of the experts' products
    router_bias: bool = False
    # What checkpoints call the tensors within a layer. The first name that one has is read. The
    # bias of `x.weight` is `x.bias`, and that of any other `x` is `x_bias`.
    router_names: tuple[str, ...]
    expert_names: tuple[SeparateExperts | FusedExperts, ...]
    output_scale_name: str | None = None  # of a factor for each expert's output
    # Every token also passes through this. Its weight is the sigmoid of the product `<name>_gate`.
    shared: DenseSpec | None = None

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise ValueError(f"each token is to use {self.top_k} of only {self.experts} experts")


class SandwichSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A layer that has a norm after its attention and its MLP, as well as before them."""

    dense_beside: DenseSpec | None = None  # runs beside the experts, and is added to them
    output_scalar: bool = False  # the residual stream is multiplied by a stored factor


class LayerSpec(msgspec.Struct, frozen=True):
    mixer: AttentionSpec | RecurrentSpec
    mlp: DenseSpec | ExpertsSpec
    sandwich: SandwichSpec | None = None

    @property
    def mlps(self) -> list[DenseSpec | ExpertsSpec]:
        beside = self.sandwich and self.sandwich.dense_beside
        if isinstance(self.mlp, ExpertsSpec):
            beside = beside or self.mlp.shared
        return [self.mlp, beside] if beside else [self.mlp]


class Multipliers(msgspec.Struct, frozen=True, kw_only=True):
    embedding: float = 1.0
    embedding_in_dtype: bool = False  # it is rounded to the model's dtype before it multiplies
    residual: float = 1.0  # of what attention and the MLP add to the residual stream
    logits: float = 1.0
    logit_cap: float | None = None  # the logits become cap * tanh(logits / cap)


class LayerEmbeddingsSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Each token has a small embedding for each layer, too."""

    size: int
    vocab_size: int  # of the stored table, which may have more rows than the model has tokens


class FourBitSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What a checkpoint's config says of its 4-bit matrices. In loading, their tensors decide."""

    layout: FourBitLayout
    numbers: Literal["int", "mxfp4", "nvfp4"]
    group: int | None  # inputs with one scale; None for all
    zero_points: bool = False
    reordered: bool = False  # activation order: a group's inputs are not neighbours
    # For each layer, those that are kept in 4 bits, by transformers' names within it.
    matrices: tuple[frozenset[str], ...] = ()
    adapted: bool = False  # others would be too, if an adapter did not change them


class FallbackSpec(msgspec.Struct, frozen=True, kw_only=True):
    """A model that runs on transformers' own modules. Its spec has a layer for each call of
    attention, and says no more of it than the KV cache and the memory estimates need."""

    architecture: str  # the name of its class
    body: str  # the module that gives the last hidden states
    attention_modules: tuple[str, ...]  # the one that makes each call
    parameters: int
    split_parameters: int  # those of them that tensor-parallel ranks share out
    activation_width: int  # the values that a layer may hold for one token


EncoderActivation = Literal["gelu", "gelu_tanh", "relu"]


class EncoderSpec(msgspec.Struct, frozen=True, kw_only=True):
    """BERT's layers: attention in both directions, an MLP with no gate, a LayerNorm after each."""

    positions: int  # rows of the learned table
    token_types: int
    pad_token: int | None  # RoBERTa's, whose id is where its positions begin
    activation: EncoderActivation


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    layer_specs: tuple[LayerSpec, ...]
    hidden_size: int
    vocab_size: int
    norm_eps: float
    norm_offset: float  # a norm multiplies by this plus its weight
    tied_embeddings: bool
    multipliers: Multipliers
    layer_embeddings: LayerEmbeddingsSpec | None
    unused_tensors: tuple[str, ...]  # globs of what a checkpoint may hold without its being read
    context: int  # the longest sequence, after `max_model_len`
    dtype: str
    fits_float16: bool  # its activations stay within that range
    weight_format: WeightFormat  # of the layers' matrices, by request or as the checkpoint has it
    four_bit: FourBitSpec | None  # if the checkpoint has 4-bit matrices, however they are kept
    notes: tuple[str, ...]
    fallback: FallbackSpec | None = None
    encoder: EncoderSpec | None = None
    pooling: PoolingSpec | None = None  # if it embeds or scores

    @property
    def generates(self) -> bool:
        return self.pooling is None or self.pooling.generates

    @property
    def tasks(self) -> tuple[str, ...]:
        return ("generate",) * self.generates + ((self.pooling.task,) if self.pooling else ())

    @property
    def fp8(self) -> bool:
        return self.weight_format in ("fp8", "block-fp8")

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.mlp, ExpertsSpec) for layer in self.layer_specs)

    @property
    def attentions(self) -> list[AttentionSpec]:
        """There is at least one."""
        return [x.mixer for x in self.layer_specs if isinstance(x.mixer, AttentionSpec)]

    @property
    def recurrences(self) -> list[RecurrentSpec]:
        return [x.mixer for x in self.layer_specs if not isinstance(x.mixer, AttentionSpec)]

    @property
    def sparsity(self) -> float:
        """How many times more tokens than a dense MLP the experts need for the same batch each."""
        mixtures = (x.mlp for x in self.layer_specs if isinstance(x.mlp, ExpertsSpec))
        return max((mlp.experts / mlp.top_k for mlp in mixtures), default=1.0)

    def ignores(self, tensor: str) -> bool:
        return any(fnmatchcase(tensor, glob) for glob in self.unused_tensors)

    @property
    def layer_embedding_width(self) -> int:
        """Of a token's embeddings for all the layers."""
        return self.layers * self.layer_embeddings.size if self.layer_embeddings else 0

    @property
    def head_sizes(self) -> set[int]:
        return {attention.head_size for attention in self.attentions}

    # Plugins read the rest. Where layers differ, these are the first one's that has them.

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @property
    def heads(self) -> int:
        return self.attentions[0].heads

    @property
    def kv_heads(self) -> int:
        return self.attentions[0].kv_heads

    @property
    def head_size(self) -> int:
        return self.attentions[0].head_size

    @property
    def mlp_size(self) -> int:
        """Of the first layer's MLP, or of one of its experts."""
        return self.layer_specs[0].mlp.size
