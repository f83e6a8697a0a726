"""How large steps may be: as large as the model needs to be efficient, if memory allows."""

from typing import NamedTuple

from model_specs.delta_record import TILE
from model_specs.formats.four_bit import MOST_WIDENED, WIDEN_FROM_TOKENS
from model_specs.formats.precision import ITEM_SIZES, Device, choose_dtype
from model_specs.sharding import rank_heads, share
from model_specs.sizes.cache_layout import state_group
from model_specs.sizes.memory import cuda_margin, kept, weight_bytes
from model_specs.spec import DeltaNetSpec, DenseSpec, LayerSpec, ModelSpec
from protocol.config import Config

_CPU_CHUNK, _CPU_SEQUENCES = 512, 128
# On a GPU: the rows that each expert should get, and the least and the most for a whole step.
_CHUNK, _SEQUENCES = (512, 8192, 16384), (256, 1024, 4096)
# A model that only pools has no decode rows to hold up, and is often so small that only a large
# step takes longer to run than to launch.
_POOLING_CHUNK, _ENCODER_CHUNK, _CPU_ENCODER_CHUNK, _ENCODER_TEXTS = 32768, 65536, 1024, 4096
# A dense model up to this hidden size is small: a GPU would run its usual step in less time than
# the host takes to launch it. Up to half this size, the chunk doubles once more.
_SMALL_HIDDEN, _SMALL_CHUNK, _SMALL_SEQUENCES = 2048, 16384, 2048
_GRAPH_ROWS = 1024  # beyond these, the step of any other model hides its launches
_SMALLEST_CHUNK, _FEWEST_SEQUENCES = 512, 64
_STEP_SHARE = 1 / 6  # of the memory that the weights leave; the rest is for KV
_MOST_PROMPTS = 1024
COPIED_ROWS = 256  # of logits that are held in float32 at one time


class StepSizes(NamedTuple):
    prefill_chunk: int  # prompt tokens
    max_sequences: int  # that decode
    max_prompts: int  # that a step's chunks belong to
    brief: bool  # the device runs a step that only decodes in less time than its launch would take

    @property
    def graph_rows(self) -> int:
        """The most that decode in a CUDA graph."""
        return min(self.max_sequences, _SMALL_SEQUENCES if self.brief else _GRAPH_ROWS)

    @property
    def tokens(self) -> int:
        return self.prefill_chunk + self.max_sequences


def step_sizes(config: Config, spec: ModelSpec, tp: int, device: Device) -> StepSizes:
    """Settings that are given stand. Defaults are halved until a step leaves room for KV."""
    on_gpu = device.capability is not None
    chunk = efficient_chunk(spec, on_gpu)
    if config.prefill_policy == "let-prefill-wait":
        # Only a round's first step has a chunk, so a usual one would starve decode of rows.
        chunk *= min(config.decode_steps, 4)
    may_grow = on_gpu and not config.sparse_patterns  # which were searched with the usual chunk
    if may_grow and _has_brief_experts(spec):
        chunk = max(chunk, _CHUNK[-1])
    sequences = efficient_sequences(spec) if on_gpu else _CPU_SEQUENCES
    if small := _is_small(spec, device):
        sequences = _SMALL_SEQUENCES
        if may_grow:
            chunk = max(chunk, _SMALL_CHUNK * (2 if 2 * spec.hidden_size <= _SMALL_HIDDEN else 1))
    size = ITEM_SIZES[choose_dtype(config, spec, device)]
    room = device.memory - cuda_margin(tp) - weight_bytes(spec, tp, size)
    if on_gpu and (state := state_group(spec, size)):  # seats without a state only cost logits
        states = max(room // (state.layers * state.slot_bytes(tp)), 1)
        sequences = min(sequences, states + -states % _FEWEST_SEQUENCES)
    chunk, sequences = config.prefill_chunk or chunk, config.max_sequences or sequences

    def sizes() -> StepSizes:
        prompts = _ENCODER_TEXTS if spec.encoder else min(sequences, _MOST_PROMPTS)
        return StepSizes(chunk, sequences, config.max_sequences or prompts, brief=small)

    budget = room * _STEP_SHARE
    while on_gpu and not config.max_sequences and sequences > _FEWEST_SEQUENCES:
        if logit_bytes(spec, sizes(), tp, size) <= budget:
            break
        sequences //= 2
    while on_gpu and not config.prefill_chunk and chunk > _SMALLEST_CHUNK:
        if activation_bytes(spec, sizes().tokens, tp, size) <= budget:
            break
        chunk //= 2
    return sizes()


def _has_brief_experts(spec: ModelSpec) -> bool:
    """Whether a layer with experts takes as long to launch as to run on the usual chunk.

    Gemma's has about 20 kernels, and a narrow one in FP8 runs for only 2 ms.
    """
    if any(x.sandwich and len(x.mlps) > 1 for x in spec.layer_specs):
        return True
    return spec.has_experts and spec.fp8 and spec.hidden_size <= _SMALL_HIDDEN


def _is_small(spec: ModelSpec, device: Device) -> bool:
    """A GPU from before Ampere is slow enough for the usual steps."""
    is_dense = spec.generates and not (spec.has_experts or spec.fallback)
    return is_dense and spec.hidden_size <= _SMALL_HIDDEN and (device.capability or ()) >= (8, 0)


def efficient_chunk(spec: ModelSpec, on_gpu: bool) -> int:
    if spec.encoder:
        return _ENCODER_CHUNK if on_gpu else _CPU_ENCODER_CHUNK
    if on_gpu and not spec.generates:
        return _POOLING_CHUNK
    return _efficient(spec, *_CHUNK) if on_gpu else _CPU_CHUNK


def efficient_sequences(spec: ModelSpec) -> int:
    return _efficient(spec, *_SEQUENCES)


def _efficient(spec: ModelSpec, per_expert: int, least: int, most: int) -> int:
    """A power of two, so that it can be halved and still fill the products' tiles."""
    wanted = min(max(int(per_expert * spec.sparsity), least), most)
    return 1 << (wanted - 1).bit_length()


def activation_bytes(spec: ModelSpec, tokens: int, tp: int, item_size: int) -> int:
    """An upper bound on what the layers allocate, with half again for fragmentation."""
    scratch = scratch_bytes(spec, tokens, tp, item_size)
    widest = max(
        max(mlp_width(spec, layer, tp), _mixer_width(layer, tp)) for layer in set(spec.layer_specs)
    )
    lasting = 6 * spec.hidden_size + 3 * spec.layer_embedding_width
    return tokens * (widest + lasting) * item_size * 3 // 2 + scratch


def scratch_bytes(spec: ModelSpec, tokens: int, tp: int, item_size: int) -> int:
    """Of the largest 4-bit matrix that a step of this size may widen."""
    if spec.weight_format != "4-bit" or tokens < WIDEN_FROM_TOKENS:
        return 0
    largest = 0
    for layer in set(spec.layer_specs):
        largest = max(largest, min(_mixer_width(layer, tp) * spec.hidden_size, MOST_WIDENED))
        for mlp in layer.mlps:
            if isinstance(mlp, DenseSpec):
                gate_up = 2 * kept(spec, share(mlp.size, tp, 0)) * spec.hidden_size
                largest = max(largest, min(gate_up, MOST_WIDENED))
    return largest * item_size


def logit_bytes(spec: ModelSpec, sizes: StepSizes, tp: int, item_size: int) -> int:
    """Likewise for the logits and the sampler, which come when the layers' memory is free again."""
    if spec.pooling and not spec.generates:  # in their place: every token's state, in float32
        tokens = sizes.tokens + spec.context if spec.pooling.reads_every_token else 0
        return tokens * spec.hidden_size * (2 * item_size + 8)
    rows = sizes.max_sequences + sizes.max_prompts
    gathered = 1 if tp == 1 else 2.5  # a rank's own part, all the parts, and the whole
    if spec.fallback:  # transformers scales or caps the logits in copies
        gathered = 3
    copies = min(rows, COPIED_ROWS) * (item_size + 8)
    return int((rows * item_size * gathered + copies) * spec.vocab_size * 1.25)


def mlp_width(spec: ModelSpec, layer: LayerSpec, tp: int) -> int:
    """The values that an MLP holds for one token."""
    if spec.fallback:
        return spec.fallback.activation_width
    size = max(kept(spec, share(layer.mlp.size, tp, rank)) for rank in range(tp))
    if isinstance(layer.mlp, DenseSpec):
        return 3 * size
    copies = 2 if spec.four_bit and spec.four_bit.reordered else 1  # in each expert's order
    return layer.mlp.top_k * (size + spec.hidden_size) * copies


def _mixer_width(layer: LayerSpec, tp: int) -> int:
    x = layer.mixer
    if isinstance(x, DeltaNetSpec):
        # q, k and v before and after the convolution, z, the output, and what a tile solves for.
        heads, key_heads = len(x.rank_heads(tp, 0)), len(x.rank_key_heads(tp, 0))
        return 4 * key_heads * x.key_size + heads * (4 * x.value_size + 2 * TILE)
    query, kv = rank_heads(x.heads, x.kv_heads, tp, 0)
    return ((3 + x.output_gate) * len(query) + 2 * len(kv)) * x.head_size
