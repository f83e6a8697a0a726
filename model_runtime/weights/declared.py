"""How a layer states its weights: their stored names, this rank's part, and the number format."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from model_runtime.kernels import Kernels
from model_runtime.kernels.operands import Activations, Rounding, Scales
from model_runtime.weights.allocation import allocate
from model_runtime.weights.tensor_files import cut

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Shard(NamedTuple):
    """One rank's part of a stored tensor. Dimensions are counted from the last."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor
    dim: int = -1
    part: range | None = None  # along `dim`; None for all
    padding: tuple[int, int] = (0, 0)  # zeros before and after the part
    transposed: bool = False  # the checkpoint has the last two dimensions the other way round

    @property
    def as_stored(self) -> "Shard":
        if not self.transposed:
            return self
        shape = *self.shape[:-2], self.shape[-1], self.shape[-2]
        return Shard(self.name, shape, -3 - self.dim, self.part, self.padding)

    @property
    def bias(self) -> "Shard":
        """Of this matrix: the part for its rows."""
        name = self.name.removesuffix(".weight")
        name += "_bias" if name == self.name else ".bias"
        if self.dim == -1:
            return Shard(name, self.shape[:-1])
        return Shard(name, self.shape[:-1], -1, self.part, self.padding)

    def upright(self, stored: Tensor) -> Tensor:
        return stored.mT if self.transposed else stored

    def cut(self, whole: Tensor) -> Tensor:
        return cut(whole, self.dim, self.part)

    def pad(self, values: Tensor) -> Tensor:
        if not any(self.padding):
            return values
        shape, size = list(values.shape), values.shape[self.dim]
        shape[self.dim] += sum(self.padding)
        padded = values.new_zeros(shape)
        padded.narrow(self.dim, self.padding[0], size).copy_(values)
        return padded


def padding_to(alignment: int, part: range) -> tuple[int, int]:
    """What widens `part` to the whole multiples of `alignment` that it touches."""
    return part.start % alignment, -part.stop % alignment


class Grouping(NamedTuple):
    """What else it takes to read 4-bit codes: zeros for integers, and row scales for floats."""

    groups: Tensor  # [columns], on the CPU: the group of each
    zeros: Tensor | None  # [..., rows, groups] in uint8
    row_scales: Tensor | None  # [..., rows, 1] in float32


class Stored(NamedTuple):
    """A shard as the checkpoint has it, with its padding."""

    values: Tensor  # 4-bit codes have a byte each
    scales: Tensor | None = None  # in float32: [..., rows, 1], by blocks, or [..., rows, groups]
    per_block: bool = False
    grouping: Grouping | None = None


class NumberFormat(Protocol):
    """How matrices are kept on the device, and multiplied."""

    @property
    def rounding(self) -> Rounding | None:
        """What its products want of their activations."""

    def alignment(self, device: torch.device) -> int:
        """A rank's part of a matrix is padded to multiples of this."""

    def assemble(
        self, weight: "Weight", parts: Iterable[Stored], dtype: torch.dtype
    ) -> tuple[Tensor, Scales | None]:
        """The values and scales to keep, from a part for each of the weight's shards."""

    def multiply(
        self,
        kernels: Kernels,
        x: Activations,
        weight: Tensor,
        scales: Scales | None,
        bias: Tensor | None,
    ) -> Tensor: ...


class Weight(NamedTuple):
    """The shards, one below the other, make a parameter. Its scales are `<name>_scale`."""

    shards: Sequence[Shard]
    format: NumberFormat | None = None  # None keeps it in the model's dtype
    matrices: int | None = None  # the rows are those of so many matrices, which are stacked
    vectors: bool = False  # the shards are biases of such matrices, and stand side by side
    in_float32: bool = False  # instead of the model's dtype

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """This copies even a lone part, which may be a view of a larger tensor."""
        shape, dim = list(parts[0].shape), -1 if self.vectors else max(parts[0].ndim - 2, 0)
        shape[dim] = sum(part.shape[dim] for part in parts)
        return self.stack(torch.cat(list(parts), dim, out=allocate(shape, parts[0])))

    def stack(self, joined: Tensor) -> Tensor:
        if not self.matrices:
            return joined
        return joined.view(self.matrices, -1, *() if self.vectors else joined.shape[-1:])


class Weighted(nn.Module):
    """A module whose parameters `load_model` reads and sets."""

    def __init__(self, **declared: Weight | None) -> None:
        """A parameter that is declared as None is set to None."""
        super().__init__()
        self.declared = declared

    def loaded(self) -> None:
        """Called once its parameters, and its submodules', are set."""
