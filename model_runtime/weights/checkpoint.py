"""Reads a rank's shards from a checkpoint's files, and knows which tensors nobody has read."""

import re
from collections.abc import Collection, Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from model_runtime.kernels.operands import FP8
from model_runtime.kernels.reference.pointwise import dequantize
from model_runtime.weights.declared import EMBEDDINGS, HEAD, Shard, Stored, padding_to
from model_runtime.weights.formats.four_bit_readers import READERS
from model_runtime.weights.tensor_files import TensorFiles
from model_specs.checkpoint.files import ModelFiles
from model_specs.checkpoint.multimodal import tensor_name
from model_specs.formats.quantization import BLOCK
from model_specs.spec import ExpertsSpec, FusedExperts, ModelSpec
from protocol.errors import UsageError

_COMPARED_ROWS = 4096
_PLAIN = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Quantised checkpoints' scales for activations and KV. We scale those as we go, or not at all.
_UNUSED_SCALES = tuple(
    f"*[._]{name}_{kind}"
    for name in ("input", "output", "act", "activation", "q", "k", "v", "kv", "prob")
    for kind in ("scale", "scale_ub", "global_scale", "zero_point")
)
# What may stand beside a matrix, or in its place: after its name, and instead of its "weight".
_INTENDED = ("_scale", "_global_scale", "_zero_point", "_g_idx")
_COMPANIONS = (*_INTENDED, "_scale_inv", "_scale_2", "_packed", "_shape", "_blocks", "_scales")
_GPTQ_NAMES = ("qweight", "qzeros", "scales", "g_idx")


class Checkpoint:
    def __init__(self, files: ModelFiles, spec: ModelSpec, device: torch.device) -> None:
        self._model, self._files = files.base.name, TensorFiles(files.weights(), device)
        self._per_block = spec.weight_format == "block-fp8"  # by the checkpoint's own scales
        self._four_bit = spec.four_bit
        self._maybe_transposed = tuple(_maybe_transposed(spec))
        self._stored = {tensor_name(name): name for name in self._files.tensors}
        self._unread = set(self._stored)
        # As in transformers, a stored head that differs wins over tie_word_embeddings.
        both = EMBEDDINGS in self and HEAD in self
        self.tied = spec.tied_embeddings and (not both or self._equal(EMBEDDINGS, HEAD))
        if self.tied and (name := self._stored.get(EMBEDDINGS) or self._stored.get(HEAD)):
            self._stored |= {EMBEDDINGS: name, HEAD: name}
            self._unread.discard(HEAD)

    def __contains__(self, name: str) -> bool:
        return name in self._stored or self._is_in_four_bits(name)

    def read(self, shard: Shard) -> Stored:
        if (spec := self._four_bit) and self._is_in_four_bits(shard.name):
            self._unread.discard(f"{shard.name}_shape")
            return READERS[spec.layout].read(self, shard, spec).stored(shard)
        if shard.name.endswith(self._maybe_transposed):
            shard = shard._replace(transposed=self.describe(shard.name)[1] != shard.shape)
        name, shape, dim, part, *_ = shard.as_stored
        values = shard.upright(self.tensor(name, (), shape, dim, part))
        if values.dtype in _PLAIN:
            # compressed-tensors can save a weight as it was, beside the scales that it would get.
            self._unread -= {shard.name + suffix for suffix in _INTENDED}
            return Stored(shard.pad(values))
        if values.dtype != FP8 or len(shard.shape) < 2:
            raise UsageError(
                f"{shard.name} of {self._model} is stored as {values.dtype}; below 16 bits, only "
                f"matrices in {FP8} or in the 4-bit format of config.json are supported"
            )
        return self._with_scales(shard, values)

    def pass_over(self, name: str) -> None:
        """Another tensor takes the place of this one and of its scales."""
        self._unread -= {name, *(name + suffix for suffix in _COMPANIONS)}
        self._unread -= {name.removesuffix("weight") + other for other in _GPTQ_NAMES}

    def describe(self, name: str) -> tuple[torch.dtype | None, tuple[int, ...]]:
        """The dtype is None for a tensor that it does not have."""
        if name not in self._stored:
            return None, ()
        return self._files.dtype(self._stored[name]), self._files.shape(self._stored[name])

    def tensor(
        self,
        name: str,
        dtypes: Sequence[torch.dtype],
        shape: tuple[int, ...],
        dim: int = -1,
        part: range | None = None,
    ) -> Tensor:
        """A part of a tensor that must have this shape, and one of `dtypes` if there are any."""
        stored, (dtype, found) = self._stored_name(name), self.describe(name)
        if found != shape:
            raise self.refuse(name, f"has the shape {found}, but its config.json implies {shape}")
        if dtypes and dtype not in dtypes:
            raise self.refuse(name, f"is stored as {dtype}, but its format has {dtypes[0]}")
        return self._files.read(stored, dim, part)

    def refuse(self, name: str, cause: str) -> UsageError:
        return UsageError(f"{name} of {self._model} {cause}")

    def check_all_read(self, spec: ModelSpec) -> None:
        """A tensor that nothing reads means that the config describes another model."""
        spec = replace(spec, unused_tensors=(*spec.unused_tensors, *_UNUSED_SCALES))
        left = [x for x in self._unread if not spec.ignores(x) and _layer_of(x) < spec.layers]
        left = [x for x in left if not x.endswith(".bias") or self._whole(x).any()]
        if left:
            raise UsageError(
                f"the weights of {self._model} hold {some_of(left)}, for which "
                "the model that its config.json describes has no use"
            )

    def _is_in_four_bits(self, name: str) -> bool:
        return self._four_bit is not None and READERS[self._four_bit.layout].has(self, name)

    def _with_scales(self, shard: Shard, values: Tensor) -> Stored:
        name = f"{shard.name}_scale"
        if f"{name}_inv" in self:  # transformers' name for the same factor
            name += "_inv"
        scales = self._whole(name).float()
        if scales.ndim == len(shard.shape):
            scales = shard.upright(scales)
        if (zero := f"{shard.name}_zero_point") in self and self._whole(zero).float().any():
            raise UsageError(f"{zero} of {self._model} is not zero, which FP8 does not support")
        *matrices, rows, columns = shard.shape
        blocks = (*matrices, -(-rows // BLOCK), -(-columns // BLOCK))
        if scales.shape == blocks and (self._per_block or blocks[-2:] != (1, 1)):
            return self._with_block_scales(shard, values, scales)
        if scales.shape not in ((*matrices, rows), (*matrices, rows, 1)):
            if scales.numel() != 1 and scales.squeeze().shape != tuple(matrices):
                raise UsageError(
                    f"{name} of {self._model} has the shape {tuple(scales.shape)}, but must be one "
                    f"scale, one for each of the {rows} output channels, or {blocks} for its blocks"
                )
            scales = scales.view(-1, 1).expand(*matrices or [1], rows)
        scales = scales.reshape(*matrices, rows, 1)
        return Stored(
            shard.pad(values), shard.pad(shard.cut(scales)) if shard.dim == -2 else scales
        )

    def _with_block_scales(self, shard: Shard, values: Tensor, scales: Tensor) -> Stored:
        part = shard.part or range(shard.shape[shard.dim])
        if part.step > 1:
            raise UsageError(
                f"in {shard.name} of {self._model}, gate and up are interleaved within the "
                "blocks of FP8 scales, which is not supported"
            )
        first, end = part.start // BLOCK, -(-part.stop // BLOCK)
        scales = scales.narrow(shard.dim, first, end - first)
        whole_blocks = shard._replace(padding=padding_to(BLOCK, part))
        if shard == whole_blocks:
            return Stored(shard.pad(values), scales, per_block=True)
        if self._per_block and any(shard.padding):
            raise UsageError(
                f"in {shard.name} of {self._model}, the gate's rows end inside a block of scales, "
                "so it cannot run in FP8; store the experts one by one"
            )
        wide = dequantize(whole_blocks.pad(values), scales)
        return Stored(shard.pad(wide.narrow(shard.dim, part.start % BLOCK, len(part))))

    def _equal(self, name: str, other: str) -> bool:
        if self._is_in_four_bits(name) or self._is_in_four_bits(other):
            return False
        name, other = self._stored[name], self._stored[other]
        shape = self._files.shape(name)
        if shape != self._files.shape(other) or len(shape) != 2:
            return False
        for first in range(0, shape[0], _COMPARED_ROWS):
            rows = range(shape[0])[first : first + _COMPARED_ROWS]
            if not torch.equal(*(self._files.read(x, -2, rows).float() for x in (name, other))):
                return False
        return True

    def _whole(self, name: str) -> Tensor:
        return self._files.read(self._stored_name(name))

    def _stored_name(self, name: str) -> str:
        if name not in self._stored:
            # Without embeddings, all the names are probably in another form.
            module = name.rpartition(".")[0] if EMBEDDINGS in self else ""
            near = [other for other in self._unread if other.startswith(module)]
            others = f"; they hold {some_of(near)}" if near else ""
            if any(reader.has(self, name) for reader in READERS.values()):
                others = "; they hold it packed, in a format that config.json does not name"
            raise UsageError(f"the weights of {self._model} lack {name}{others}")
        self._unread.discard(name)
        return self._stored[name]


def _maybe_transposed(spec: ModelSpec) -> set[str]:
    mixtures = (layer.mlp for layer in spec.layer_specs if isinstance(layer.mlp, ExpertsSpec))
    fused = (x for mlp in mixtures for x in mlp.expert_names if isinstance(x, FusedExperts))
    return {name for x in fused if x.maybe_transposed for name in (x.gate_up, x.down)}


def _layer_of(name: str) -> int:
    """Or -1. transformers too leaves out the layers beyond the number in the config."""
    number = re.match(r"model\.layers\.(\d{1,9})\.", name)
    return int(number[1]) if number else -1


def some_of(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
