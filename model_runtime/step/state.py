"""What the recurrent layers need of a step to find their state."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from model_runtime.step.batch import Batch, Segment
from model_runtime.step.shared_prefixes import Ints
from model_specs.delta_record import TILE


class Wave(NamedTuple):
    """N segments of prompts that do not depend on each other. The first three are `Segments`."""

    firsts: Tensor  # counted from the first chunk's first token
    sizes: Tensor
    tiles: Tensor
    sources: Tensor  # [layers, N], like the targets; -1 at the start of a sequence
    targets: Tensor


class StateInputs(NamedTuple):
    slots: Tensor  # [layers, decode rows]; -1 marks padding
    waves: list[Wave]


class PackedState:
    """The arrays of the recurrent layers."""

    def __init__(self, batch: Batch, layers: int, slots: Ints, padding: int) -> None:
        """`slots` is [decode rows, layers]."""
        self._layers, self._rows = layers, len(slots) + padding
        self.slots = _by_layer(slots, self._rows)
        waves = defaultdict(list)
        for segment in batch.segments:
            waves[segment.wave].append(segment)
        self._waves = len(waves)
        self.wave_parts = [part for wave in sorted(waves) for part in self._pack(waves[wave])]

    def inputs(self, slots: Tensor, parts: Iterator[Tensor]) -> StateInputs:
        """Takes what `wave_parts` has become from the front of `parts`."""

        def wave() -> Wave:
            firsts, sizes, tiles, sources, targets = (next(parts) for _ in Wave._fields)
            ends = (self._columns(each, len(sizes)) for each in (sources, targets))
            return Wave(firsts, sizes, tiles.view(-1, 2), *ends)

        return StateInputs(self._columns(slots, self._rows), [wave() for _ in range(self._waves)])

    def _pack(self, segments: list[Segment]) -> list[Ints]:
        firsts, sizes = np.array([(each.first_token, each.size) for each in segments]).T
        counts = -(-sizes // TILE)
        owners = np.repeat(np.arange(len(segments)), counts)
        offsets = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * TILE
        none = np.full(self._layers, -1, np.int32).tobytes()
        sources = b"".join([each.source or none for each in segments])
        targets = b"".join([each.target for each in segments])
        ends = (np.frombuffer(x, np.int32).reshape(-1, self._layers) for x in (sources, targets))
        tiles = np.stack([owners, offsets], axis=1).ravel()
        return [firsts, sizes, tiles, *(_by_layer(slots, len(segments)) for slots in ends)]

    def _columns(self, table: Tensor, count: int) -> Tensor:
        return table.view(self._layers, len(table) // self._layers)[:, :count]


def _by_layer(slots: Ints, columns: int) -> Ints:
    """Each layer's row starts at a multiple of 16 bytes, or Triton would compile variants."""
    table = np.full((slots.shape[1], columns + -columns % 4), -1, np.int32)
    table[:, : len(slots)] = slots.T
    return table.ravel()
