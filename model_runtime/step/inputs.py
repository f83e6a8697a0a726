"""A batch as the tensors that the model reads, sent to the device in one copy."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model_runtime.cache.pool import KvPool, StatePool
from model_runtime.kernels.operands import FLAT_PIECE, Flat, Pages, Splits, Tiles
from model_runtime.step.batch import Batch
from model_runtime.step.chunks import Chunks
from model_runtime.step.context_splits import count_parts, graph_parts, list_parts
from model_runtime.step.shared_prefixes import Ints, find_tiles
from model_runtime.step.state import PackedState, StateInputs

WORTH_FLAT = 256  # queries that read each key, on average
# Overlapping the two attentions takes more launches, which only graphs or a step of so many tokens
# hide, and gains nothing unless its decode rows read so many tokens of KV.
_OVERLAP_TOKENS, _OVERLAP_READS = 4096, 1 << 16
# From so many rows on there is a second decode graph, which reads shared prefixes once. It launches
# one more kernel in each layer, so it must spare attention some tokens.
LEAST_TILED, _WORTH_TILES = 16, 8192


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copies without waiting: from pageable memory, the CPU would wait for the step before."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def lay_flat(sizes: Ints, lengths: Ints, room: int) -> tuple[Ints, Ints]:
    """The fields of the chunks' `Flat`; empty if the copy would not pay, or not fit in `room`."""
    pieces = -(-lengths // FLAT_PIECE)
    reads = (sizes * (lengths - sizes / 2)).sum()
    if reads < WORTH_FLAT * lengths.sum() or pieces.sum() * FLAT_PIECE > room:
        pieces = pieces[:0]
    return (pieces.cumsum() - pieces) * FLAT_PIECE, np.repeat(np.arange(len(pieces)), pieces)


class KvInputs(NamedTuple):
    """What the layers of one group need to write and read their KV."""

    slots: Tensor  # [T]
    pages: Pages  # of all S sequences
    splits: Splits
    tiles: Tiles | None
    flat: Flat | None
    chunks: Chunks
    copies: Tensor  # [4, N]: target block, target token, source block, source token


class ImageInputs(NamedTuple):
    """Of a step that has images' tokens in it."""

    rows: Tensor  # [N]: those tokens
    features: Tensor  # [N, 1 + DeepStack's layers, hidden]
    # The last position that each token of the chunks sees, in a layer that sees whole images.
    reach: Tensor
    mrope: Tensor | None  # [T, R]: the position by which each column of RoPE's table goes


@dataclass(frozen=True)
class Inputs:
    tokens: Tensor  # [T], like positions
    positions: Tensor  # for RoPE
    kv: list[KvInputs]  # for each group of layers
    decodes: int
    query_starts: Tensor  # [chunks + 1], counted from the first chunk's first token
    overlaps: bool  # there are decode rows and chunks, and their attention should run together
    last_tokens: Tensor  # [S]
    every_token: bool  # hidden states are wanted for all tokens, not only each sequence's last
    state: StateInputs | None = None
    layer_embeddings: Tensor | None = None  # [T, layers, size]: set by a model that has them
    images: ImageInputs | None = None
    cos_sin: Tensor | None = None  # set by a model whose `positions` are rows of this table
    # Set while a piecewise graph is captured: it is given a layer's attention, in place of a call.
    graph_break: Callable[[Callable[..., None], Sequence[Tensor], Tensor, Tensor], None] | None = (
        None
    )

    def advance(self, limits: Tensor, block_size: int) -> None:
        """Moves the first len(limits) rows on to the tokens that they drew, on the device.

        A row that is at its limit has ended. It stays there, and overwrites its own last token.
        """
        rows = slice(len(limits))
        lengths = self.kv[0].pages.lengths[rows]  # which all groups share
        torch.minimum(lengths + 1, limits, out=lengths)
        positions = torch.sub(lengths, 1, out=self.positions[rows])
        for group in self.kv:
            block = group.pages.blocks[group.pages.starts[rows] + positions // block_size]
            group.slots[rows] = block * block_size + positions % block_size
        torch.arange(-1, -1 - len(limits), -1, out=self.tokens[rows])

    def of_last_tokens(self) -> "Inputs":
        """Each sequence's last token as a decode row, for layers that store no KV."""
        last = self.last_tokens
        return replace(
            self,
            tokens=self.tokens[last],
            positions=self.positions[last],
            decodes=len(last),
            overlaps=False,
            layer_embeddings=None if self.layer_embeddings is None else self.layer_embeddings[last],
        )


class Launch(NamedTuple):
    inputs: Inputs
    run: Callable[[], Tensor]  # queues the model on what `inputs` then holds; gives hidden states


class _Sequences(NamedTuple):
    """A batch's arrays that are the same for all groups of layers."""

    lengths: Ints  # [S], like sizes
    sizes: Ints  # of one group's table
    blocks: Ints  # all tables
    owners: Ints  # [T]: the sequence of each token
    positions: Ints


class PackedGroup:
    """The arrays of one group of layers."""

    def __init__(
        self,
        batch: Batch,
        sequences: _Sequences,
        starts: Ints,
        pool: KvPool,
        copies: dict[int, int],
        for_graph: bool,
    ) -> None:
        (lengths, sizes, blocks, owners, positions), size = sequences, pool.block_size
        rows, chunks = slice(batch.decodes), slice(batch.decodes, len(batch.lengths))
        slots, real = np.full(len(positions), -1), slice(len(batch.tokens))
        block, token = np.divmod(positions[real], size)
        slots[real] = blocks[starts[owners[real]] + block] * size + token

        whole_blocks, seen = (lengths[rows] - 1) // size, lengths
        if pool.window:  # a row joins a tile only if it cannot outgrow the window in this round
            whole_blocks *= sizes[rows] * size <= pool.window
            seen = lengths.clip(max=pool.window)
        tiles, shared = find_tiles(blocks, starts[rows], whole_blocks)
        common = np.pad(shared * size, (0, len(lengths) - len(shared)))
        own = seen - common
        self.own_reads = int(own[rows].sum())
        spared = int(common.sum() - common[tiles[:, 0]].sum())
        self.is_worth_tiles = len(lengths) >= LEAST_TILED and spared >= _WORTH_TILES
        self.tile_count = len(tiles)
        tile_room = np.zeros((len(lengths) - len(batch.chunk_sizes)) // 2 * 2, np.int32)
        tile_room[: tiles.size] = tiles.ravel()
        if for_graph:
            splits = graph_parts(own if self.is_worth_tiles else seen, pool)
        else:
            # Most layers leave the chunks out, so those must not count towards the rows' shares.
            counts = count_parts(own, pool)
            counts[rows] = count_parts(own[rows], pool)
            splits = list_parts(own, counts)

        places = batch.chunk_sizes, batch.lengths[chunks], starts[chunks].tolist()
        self.chunks = Chunks(*places, batch.sparse_chunks)
        self.reads_flat = pool.window is None or pool.window > WORTH_FLAT
        self.arrays = [slots, starts, tile_room, common, *(x.ravel() for x in splits)]
        moved = np.array([list(copies), list(copies.values())], np.int32)
        self.copies = np.stack(np.divmod(moved, size), axis=1).ravel()


def table_sizes(batch: Batch, pools: Sequence[KvPool]) -> Ints:
    """How many blocks each sequence has in one group of layers."""
    slots = pools[-1].layers if isinstance(pools[-1], StatePool) else 0
    ints = np.fromiter(map(len, batch.tables), np.int64, len(batch.tables)) // 4
    return (ints - slots) // (len(pools) - bool(slots))


def position_shifts(batch: Batch, sequences: int) -> Ints:
    shifts = np.zeros(sequences, np.int32)
    shifts[list(batch.shifts)] = list(batch.shifts.values())
    return shifts


def _padded(numbers: list[int], padding: int) -> Ints:
    """`struct` reads a list in less than half the time that NumPy takes."""
    return np.frombuffer(struct.pack(f"{len(numbers)}i{4 * padding}x", *numbers), np.int32)


class PackedBatch:
    """The arrays of a batch, end to end. Padding adds decode rows that read and write nothing."""

    def __init__(
        self,
        batch: Batch,
        pools: Sequence[KvPool],
        padding: int = 0,
        flat_room: int = 0,
        graph_tokens: int = 0,
        for_graph: bool = False,
    ) -> None:
        """`flat_room` is the tokens of KV that prefill attention may copy.

        Steps of up to `graph_tokens` launch only their attention, and replay the rest.
        `for_graph` is for a decode graph, whose arrays are as long for any batch of as many rows.
        """
        self.decodes = batch.decodes + padding
        self.every_token = bool(batch.scorings)
        lengths = _padded(batch.lengths, padding)
        blocks = np.frombuffer(b"".join(batch.tables), np.int32)
        sizes = np.concatenate([table_sizes(batch, pools), np.zeros(padding, np.int64)])
        state, pools = pools[-1], [pool for pool in pools if not isinstance(pool, StatePool)]
        starts = (sizes.cumsum() - sizes) * len(pools)
        self._state = None
        if isinstance(state, StatePool):
            real = len(batch.tables)
            starts[:real] += np.arange(real) * state.layers
            firsts = (starts + sizes * len(pools))[: batch.decodes, None]
            slots = blocks[firsts + np.arange(state.layers)]
            self._state = PackedState(batch, state.layers, slots, padding)

        counts = np.ones(len(lengths), np.int64)
        counts[self.decodes :] = batch.chunk_sizes
        ends = counts.cumsum()
        owners = np.repeat(np.arange(len(counts)), counts)
        positions = (np.arange(ends[-1]) + (lengths - ends)[owners]).clip(min=0)
        query_starts = np.array([0, *accumulate(batch.chunk_sizes)])
        tokens = _padded(batch.tokens, padding)

        sequences = _Sequences(lengths, sizes, blocks, owners, positions)
        self.groups = [
            PackedGroup(
                batch, sequences, starts + n * sizes, pool, batch.copies.get(n, {}), for_graph
            )
            for n, pool in enumerate(pools)
        ]
        chunks = slice(batch.decodes, len(batch.lengths))
        room = flat_room if any(group.reads_flat for group in self.groups) else 0
        flat = lay_flat(counts[chunks], lengths[chunks], room)
        hides_launches = not graph_tokens < len(tokens) < _OVERLAP_TOKENS
        worth_it = hides_launches and self.groups[0].own_reads >= _OVERLAP_READS
        self._overlaps = bool(worth_it and len(flat[0]) and not batch.sparse_chunks)

        if batch.shifts:
            positions = positions + position_shifts(batch, len(counts))[owners]

        # What a graph reads comes first, and lies where it does for any batch of as many rows.
        # Arrays start at multiples of 16 bytes, or Triton would compile variants.
        arrays = [tokens, positions, lengths, *(x for group in self.groups for x in group.arrays)]
        arrays += [self._state.slots] if self._state else []
        self._blocks_at = len(arrays)
        arrays += [blocks, query_starts, ends - 1, *flat]
        arrays += self._state.wave_parts if self._state else []
        arrays += [group.copies for group in self.groups]
        offsets = [0, *accumulate(-(-len(each) // 4) * 4 for each in arrays)]
        self._places = [
            slice(at, at + len(each)) for at, each in zip(offsets, arrays, strict=False)
        ]
        self.array = np.zeros(offsets[-1], np.int32)
        for place, each in zip(self._places, arrays, strict=True):
            self.array[place] = each

    def inputs(self, buffer: Tensor) -> Inputs:
        """Views of `buffer`, which holds or will hold `array`."""
        arrays = (buffer[at] for at in self._places)
        tokens, positions, lengths = islice(arrays, 3)
        of_groups = [list(islice(arrays, len(group.arrays))) for group in self.groups]
        *of_state, _, query_starts, last_tokens, flat_starts, owners = islice(
            arrays, 5 + bool(self._state)
        )
        state = self._state.inputs(of_state[0], arrays) if self._state else None
        # A graph's later batches bring any number of blocks.
        blocks = buffer[self._places[self._blocks_at].start :]
        kv = [
            KvInputs(
                slots=slots,
                pages=Pages(lengths, starts, blocks),
                splits=Splits(parts.view(-1, 3), merges.view(-1, 3) if len(merges) else None),
                tiles=Tiles(tiles.view(-1, 2)[: x.tile_count], common) if x.tile_count else None,
                flat=Flat(flat_starts, owners) if len(owners) and x.reads_flat else None,
                chunks=x.chunks,
                copies=copies.view(4, len(copies) // 4).long(),
            )
            for x, (slots, starts, tiles, common, parts, merges), copies in zip(
                self.groups, of_groups, arrays, strict=True
            )
        ]
        return Inputs(
            tokens=tokens,
            positions=positions,
            kv=kv,
            decodes=self.decodes,
            query_starts=query_starts,
            overlaps=self._overlaps,
            last_tokens=last_tokens,
            every_token=self.every_token,
            state=state,
        )
