"""Seeded weights in place of a checkpoint's, for benchmarks."""

import zlib

import torch
from torch import Tensor

from model_runtime.kernels.operands import FP8
from model_runtime.weights.declared import EMBEDDINGS, Shard, Stored
from model_runtime.weights.formats.four_bit_readers import Matrix
from model_runtime.weights.formats.plain import widen
from model_specs.spec import ExpertsSpec, FourBitSpec, FusedExperts, ModelSpec

# As in trained models, some heads forget within a few tokens and others within thousands.
_DELTA_NET = {
    "A_log": (0.0, 0.5),
    "dt_bias": (-4.5, 1.5),
    "conv1d.weight": (0.0, 0.5),
    "norm.weight": (1.0, 0.02),
}


def _distribution(name: str, spec: ModelSpec) -> tuple[float, float]:
    """The mean and the deviation of a tensor's values.

    A model with experts gets large embeddings. Beside small ones, attention's average of the
    context takes over the hidden state, and all tokens choose the same few experts. The experts'
    outputs are made as large, or a fault in them would hardly show in the logits.
    """
    first = spec.layer_specs[0]
    if spec.has_experts and name == EMBEDDINGS:
        return 0.0, 4.0 / spec.multipliers.embedding * (4 if first.sandwich else 1)
    if spec.has_experts and spec.tied_embeddings and name == "model.norm.weight":
        return 0.0, 0.1  # with positive weights, every token would be sure to be followed by itself
    if "q_norm" in name and spec.attentions[0].scale == 1:  # or each query would see a single key
        return spec.head_size**-0.5, 0.002
    if own := _DELTA_NET.get(name.partition(".linear_attn.")[2]):
        return own
    if "norm" in name or name.endswith(("scale", "layer_scalar", "LayerNorm.weight")):
        return 1.0 - spec.norm_offset, 0.02
    return 0.0, 0.2 if name.endswith("experts.down_proj") else 0.02


def _seeded(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


class RandomWeights:
    """Has no tensor by name, so a layer takes the last of its names: transformers' own."""

    def __init__(self, spec: ModelSpec, device: torch.device) -> None:
        self._spec, self._device = spec, device
        layers = enumerate(spec.four_bit.matrices if spec.four_bit else ())
        self._four_bit = {f"model.layers.{n}.{name}" for n, names in layers for name in names}

    def __contains__(self, name: str) -> bool:
        return False

    def read(self, shard: Shard) -> Stored:
        if self._spec.four_bit and shard.name.removesuffix(".weight") in self._four_bit:
            return self._codes(shard, self._spec.four_bit).stored(shard)
        # Drawn whole, and seeded by its name, so that every TP size has the same model.
        whole = torch.empty(shard.as_stored.shape, device=self._device)
        whole.normal_(
            *_distribution(shard.name, self._spec), generator=_seeded(shard.name, self._device)
        )
        return Stored(shard.pad(shard.cut(shard.upright(whole))))

    def parameter(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The same weights as one of transformers' parameters, in float32."""
        mixtures = (x.mlp for x in self._spec.layer_specs if isinstance(x.mlp, ExpertsSpec))
        fused = (mlp.expert_names[-1] for mlp in mixtures)
        if len(shape) == 3 and any(isinstance(x, FusedExperts) and x.transposed for x in fused):
            upright = Shard(name, (shape[0], shape[2], shape[1]), transposed=True)
            return widen(self.read(upright)).mT.contiguous()
        return widen(self.read(Shard(name, shape)))

    def _codes(self, shard: Shard, spec: FourBitSpec) -> Matrix:
        """Drawn as such, since a 120B model's experts would not fit beside a layer's in float32."""
        generator, (*rows, inputs) = _seeded(shard.name, self._device), shard.shape
        groups = torch.arange(inputs) // (spec.group or inputs)
        if spec.reordered:  # matrices with the same input have the same order
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))]
        shape = *rows, int(groups.max()) + 1

        def draw(low: int, end: int, shape: tuple[int, ...]) -> Tensor:
            empty = torch.empty(shape, dtype=torch.uint8, device=self._device)
            return empty.random_(low, end, generator=generator)

        # The codes average zero. Times the factors, they deviate by 4.4 or, as floats, by 3.0.
        codes = shard.cut(draw(1 if spec.numbers == "int" else 0, 16, shard.shape))
        factors, deviation = draw(6, 11, shape) / 8, _distribution(shard.name, self._spec)[1]
        if spec.numbers == "int":
            zeros = draw(7, 10, shape) if spec.zero_points else draw(8, 9, shape)
            return Matrix(codes, (factors * deviation / 4.4).bfloat16(), groups, zeros)
        if spec.numbers == "mxfp4":
            return Matrix(codes, (factors * deviation / 3).log2().round().exp2(), groups)
        return Matrix(codes, factors.to(FP8), groups, scale=factors.new_tensor(deviation / 3))
