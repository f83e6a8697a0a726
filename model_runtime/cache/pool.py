"""One rank's paged cache: a pool for each group of layers, all in the same memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul

import numpy as np
import torch
from torch import Tensor

from model_specs.sizes.cache_layout import (
    LayerGroup,
    Paging,
    StateGroup,
    StatePaging,
    counts_per_page,
)

_SLOT_ALIGNMENT = 128  # bytes
_COPIED_BYTES = 64 << 20  # at one time, since a copy by index passes through a buffer


@dataclass
class KvPool:
    """Every rank of a group has the same number of blocks, and a block id means the same tokens on
    each. `heads` are this rank's KV heads, as numbered in the whole model."""

    data: Tensor  # [layer, 2 (K, V), block, head, token, head_size]; contiguous from `head` on
    heads: range
    window: int | None = None

    @property
    def blocks(self) -> int:
        return self.data.shape[2]

    @property
    def block_size(self) -> int:
        return self.data.shape[4]

    @property
    def layout(self) -> str:
        """What must be equal in two pools for blocks to be copied between them, head by head."""
        layers, _, _, _, block_size, head_size = self.data.shape
        dtype = str(self.data.dtype).removeprefix("torch.")
        window = f" in a window of {self.window}" if self.window else ""
        return f"{layers} layers of {block_size} tokens x {head_size} {dtype}{window}"

    def copy_tokens(self, targets: Tensor, sources: Tensor) -> None:
        """From slot to slot, in all layers. No source is also a target."""
        size, tokens = self.block_size, self.data.movedim((2, 4), (0, 1))  # [block, token, ...]
        at_once = max(_COPIED_BYTES // tokens[0, 0].nbytes, 1)
        for first in range(0, len(targets), at_once):
            target, source = targets[first : first + at_once], sources[first : first + at_once]
            tokens[target // size, target % size] = tokens[source // size, source % size]


@dataclass
class StatePool(KvPool):
    """The recurrent layers' slots, as bytes: [1, 1, slot, head, 1, record]. In that shape a slot is
    a block like any other, so whatever moves KV between ranks moves state too."""

    layers: int = 1

    @property
    def layout(self) -> str:
        return f"{self.layers} layers of state in {self.data.shape[5]} bytes a head"

    @property
    def records(self) -> Tensor:
        """[layer, slot, head, record] in float32. Every layer sees the same slots."""
        return self.data[0, :, :, :, 0].view(torch.float32).expand(self.layers, -1, -1, -1)

    def copy(self, targets: Tensor, sources: Tensor) -> None:
        slots = self.data[0, 0].view(torch.int64)
        at_once = max(_COPIED_BYTES // slots[0].nbytes, 1)
        for first in range(0, len(targets), at_once):
            part = slice(first, first + at_once)
            slots[targets[part]] = slots[sources[part]]


def layout_of(pools: Sequence[KvPool]) -> str:
    return " and ".join(pool.layout for pool in pools)


def memory_of(pools: Sequence[KvPool]) -> Tensor:
    """The bytes that a rank's pools lie in. Each pool starts at the first."""
    data = pools[0].data
    memory = data.new_empty(0, dtype=torch.uint8).set_(data.untyped_storage())
    return memory[data.storage_offset() * data.itemsize :]


def single_pool(
    *,
    layers: int,
    blocks: int,
    heads: range,
    block_size: int,
    head_size: int,
    dtype: torch.dtype,
    device: torch.device,
) -> KvPool:
    """A contiguous pool, for layers that are all alike."""
    shape = (layers, 2, blocks, len(heads), block_size, head_size)
    return KvPool(_zeros(math.prod(shape), dtype, device).view(shape), heads)


class PoolShapes:
    """The pools of one rank, before their number of pages is known."""

    def __init__(
        self,
        groups: list[LayerGroup],
        block_size: int,
        dtype: torch.dtype,
        tp: int,
        rank: int,
        state: StateGroup | None = None,
    ) -> None:
        self._groups, self._block_size, self._dtype = groups, block_size, dtype
        self._state, self._tp, self._rank = state, tp, rank
        # Ranks must count alike, so all go by rank 0, which has the most KV heads.
        counts = counts_per_page(self._sizes(0))
        self.pagings = [Paging(x.window, count) for x, count in zip(groups, counts, strict=False)]
        self.state_paging = StatePaging(state.layers, counts[-1]) if state else None
        most = max(map(mul, self._sizes(rank), counts))
        # In each pool, blocks lie a whole number of heads' tiles apart.
        tiles = [group.head_size * block_size * dtype.itemsize for group in groups]
        unit = math.lcm(*map(mul, [*tiles, _SLOT_ALIGNMENT], counts))
        self.page_bytes: int = most + -most % unit

    def allocate(self, pages: int, device: torch.device) -> list[KvPool]:
        """A pool for each group, and then the state's if there is any."""
        memory = _zeros(pages * self.page_bytes, torch.uint8, device)
        values = memory.view(self._dtype)
        pools = []
        for group, paging in zip(self._groups, self.pagings, strict=True):
            heads = group.rank_kv_heads(self._tp, self._rank)
            planes, blocks = (len(group.layers), 2), pages * paging.blocks_per_page
            tile = len(heads), self._block_size, group.head_size
            if len(self._groups) == 1 and not self._state:
                # A layer's blocks lie together, as plugins are promised.
                data = values.view(*planes, blocks, *tile)
            else:  # a block's layers lie together, so that it stays within its page
                used = values.view(blocks, -1)[:, : math.prod(planes + tile)]
                data = used.view(blocks, *planes, *tile).movedim(0, 2)
            pools.append(KvPool(data, heads, group.window))
        if (state := self._state) and self.state_paging:
            heads = state.mixer.rank_heads(self._tp, self._rank)
            slots = pages * self.state_paging.slots_per_page
            used = memory.view(slots, -1)[:, : len(heads) * state.head_bytes]
            data = used.view(1, 1, slots, len(heads), 1, state.head_bytes)
            pools.append(StatePool(data, heads, layers=state.layers))
        return pools

    def _sizes(self, rank: int) -> list[int]:
        """The bytes of a block in each group, and of a slot."""
        block = self._block_size * self._dtype.itemsize
        sizes = [group.token_values(self._tp, rank) * block for group in self._groups]
        return [*sizes, self._state.slot_bytes(self._tp, rank)] if self._state else sizes


def _zeros(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kernels must not rely on these: a page that has held state is not cleared for KV."""
    if device.type == "cpu":  # numpy's zeros take no memory until they are written
        return torch.from_numpy(np.zeros(count * dtype.itemsize, np.uint8)).view(dtype)
    return torch.zeros(count, dtype=dtype, device=device)
