"""What kernels and their references take and give. T is tokens, and S sequences."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from model_specs.spec import DeltaNetSpec

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
TILE_ROWS = 16
FLAT_PIECE = 64
FEWEST_FP8_ROWS = 64  # Hopper takes a lower tile with an instruction that rounds in another way
FEW_TOKENS = 64  # up to which a step has kernels of its own, on Hopper in FP8
L2_EPS = 1e-6  # of the norm of DeltaNet's queries and keys


class Rounding(NamedTuple):
    """How to quantise activations for the product that takes them."""

    per_block: bool = False  # a scale for each BLOCK values of a token, instead of one for all
    keeps_exact: bool = False  # a norm also gives its output as it was, which a router reads


PER_TOKEN, PER_BLOCK = Rounding(), Rounding(per_block=True)


class Quantized(NamedTuple):
    values: Tensor  # [T, size] in FP8
    scales: Tensor  # [T, 1 or blocks] in float32
    dtype: torch.dtype  # of what it stands for
    exact: Tensor | None = None


Activations = Tensor | Quantized
Product = Callable[..., Tensor]  # with the signature of torch's `linear`
Elementwise = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]  # of f and x, it gives f(x)


class NormOutput(NamedTuple):
    """One of several norms of the same values."""

    weight: Tensor
    rounding: Rounding | None


class GroupScales(NamedTuple):
    """What the codes of 4-bit matrices, [..., inputs / 32, outputs, 4] in int32, stand for.

    Of an output's 32 inputs, number 8p + 2t + h is nibble p + 4h of word t. So a word has the
    inputs that one thread gives to a tensor core, and one mask takes out a pair of neighbours.

    An integer stands for (code - zero) * scale. The scales are [..., groups, outputs]: the bits of
    a float32, with the zero in place of the lowest four.

    An E2M1 float stands for itself times its scale and its row's scale. A scale is a byte: the
    exponent and three more bits of a float16 that is 2**14 times too large, which holds MXFP4's and
    NVFP4's exactly. A word has those for 64 inputs, in [..., inputs / 64, outputs * 16 / group]:
    of one output, or with groups of 32 of two, which are numbers n and n + 8 among 16.
    """

    group: int  # neighbouring inputs with one scale: 16, 32, 64 or 128
    scales: Tensor  # in int32, since Triton fetches nothing narrower ahead of its use
    row_scales: Tensor | None = None  # [..., outputs] in float32; None for integers
    order: Tensor | None = None  # [..., inputs]: the activation that each takes, or -1 for none

    def of(self, matrix: int) -> "GroupScales":
        others = (None if each is None else each[matrix] for each in self[2:])
        return GroupScales(self.group, self.scales[matrix], *others)


Scales = Tensor | GroupScales


class Matrices(NamedTuple):
    """Each of E experts' matrix. In FP8, the scales are for each output or for each block."""

    values: Tensor  # [E, outputs, inputs], or the codes of `GroupScales`
    scales: Scales | None = None  # in FP8, [E, outputs, 1] or [E, output blocks, input blocks]
    bias: Tensor | None = None  # [E, outputs]

    @property
    def outputs(self) -> int:
        return self.values.shape[2 if isinstance(self.scales, GroupScales) else 1]

    @property
    def in_fp8(self) -> bool:
        return isinstance(self.scales, Tensor)

    @property
    def per_block(self) -> bool:
        return isinstance(self.scales, Tensor) and self.scales.shape[1] != self.values.shape[1]


class Routing(NamedTuple):
    experts: Tensor  # [T, k] in int32, like ranks
    weights: Tensor  # [T, k] in float32
    ranks: Tensor  # numbers the tokens that go to one expert from 0, in any order
    counts: Tensor  # [E]: the tokens that go to each


class DeltaWeights(NamedTuple):
    """What a gated DeltaNet layer has between its projections, for a rank's H heads."""

    spec: DeltaNetSpec
    conv: Tensor  # [conv size, q, k and v], for the oldest token first
    rates: Tensor  # [H] in float32, like the biases: the state fades by rate * softplus(a + bias)
    biases: Tensor

    @property
    def key_heads(self) -> int:
        keys = self.conv.shape[1] - len(self.rates) * self.spec.value_size
        return keys // (2 * self.spec.key_size)


class Segments(NamedTuple):
    """N runs of tokens, each of one sequence. They need not be adjacent."""

    firsts: Tensor  # [N], like the sizes
    sizes: Tensor  # at least 1
    tiles: Tensor  # [tiles, 2]: a segment, and each multiple of TILE below its size


class Tiles(NamedTuple):
    """Runs of at most TILE_ROWS neighbouring sequences whose first tokens have the same KV."""

    rows: Tensor  # [tiles, 2]: the first sequence, and how many; none marks padding
    common: Tensor  # [S]: the tokens that its tile has in common; 0 outside a tile


class Splits(NamedTuple):
    """The parts of S sequences' contexts, in the order in which decode attention starts them.

    An entry has a sequence, the number of its first part, and their count, which is 0 in padding.
    `parts` repeats it for each part. They have equal shares of whatever the length is by then.
    """

    parts: Tensor  # [N, 3]
    merges: Tensor | None  # [M, 3]: one entry for each sequence with several parts


class Flat(NamedTuple):
    """The layout of a copy of S sequences' KV, end to end, each in whole pieces of FLAT_PIECE."""

    starts: Tensor  # [S], in tokens
    owners: Tensor  # [pieces]: the sequence of each


class Pages(NamedTuple):
    """Where S sequences keep their KV. Sequence s has blocks[starts[s]:], as many as it needs."""

    lengths: Tensor  # [S], this step's tokens included; 0 marks padding
    starts: Tensor  # [S]
    blocks: Tensor

    def part(self, rows: slice) -> "Pages":
        return Pages(self.lengths[rows], self.starts[rows], self.blocks)
