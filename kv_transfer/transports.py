"""The ways to move a piece from one source rank into this rank's pool, and the choice of one."""

import logging
import math
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import chain, compress
from typing import Protocol

import numpy as np
import torch

from kv_transfer import cuda_driver, endpoint, wire
from kv_transfer.channel import RefusedError
from kv_transfer.copier import block_bytes, shape_like
from kv_transfer.head_map import head_slice
from kv_transfer.nixl_reader import NixlReader
from kv_transfer.pieces import Part
from kv_transfer.route import Route
from kv_transfer.wire import TransferError
from protocol.config import Config

log = logging.getLogger(__name__)


class Transport(Protocol):
    piece_bytes: int
    window: int  # pieces in flight

    async def copy(self, piece: list[Part]) -> list[bool]:
        """Says of each part whether the source still held it after its blocks were read.

        Calls overlap. Local blocks are written only inside `pieces.writing`.
        """

    def close(self) -> None:
        """Comes after every `copy` has ended."""


def _end_to_end(parts: Iterable[Part]) -> tuple[dict[Part, list[int]], int]:
    """Where each part's blocks lie when they are packed in this order, and how many there are."""
    places, blocks = {}, 0
    for part in parts:
        places[part] = list(range(blocks, blocks + part.span.count))
        blocks += part.span.count
    return places, blocks


class ZmqTransport:
    """The source packs the blocks into one frame, and confirms them in the same reply."""

    window = 4  # one piece each being asked for, packed, sent and written

    def __init__(self, route: Route) -> None:
        route.expect(route.source.device in wire.READ_BYTES)
        self._route = route
        self.piece_bytes = wire.READ_BYTES[route.source.device]

    async def copy(self, piece: list[Part]) -> list[bool]:
        route = self._route
        request = route.read([part.span for part in piece])
        reply, frames = await route.channel.call(request, wire.Holding)
        route.expect(len(reply.held) == len(piece))
        found, blocks = _end_to_end(compress(piece, reply.held))
        route.expect(list(map(len, frames)) == [blocks * block_bytes(route.pool, route.heads)])
        if blocks:
            packed = torch.frombuffer(frames[0].buffer, dtype=route.pool.data.dtype)
            await route.write(packed.view(shape_like(route.pool, blocks, len(route.heads))), found)
        return reply.held

    def close(self) -> None:
        """It has nothing but the channel, which is not its own."""


class IpcTransport:
    """This rank's GPU reads the source's pool itself; the source only says where and whether."""

    # A piece is 1.5 ms of an H100's time. Its two calls may take several times that, and need no
    # buffer, so the window is wide: the GPU must never wait for them.
    piece_bytes = 2 << 30
    window = 12

    def __init__(self, route: Route, handle: wire.IpcHandle) -> None:
        offer, offered = route.offer, range(*route.offer.heads)
        shape = shape_like(route.pool, offer.blocks, len(offered))
        planes = shape[1] * offer.plane_stride, offer.plane_stride
        strides = (*planes, offer.block_stride, math.prod(shape[4:]), shape[5], 1)
        self._route = route
        self._heads = head_slice(route.heads, offered)
        self._mapping = cuda_driver.Mapping(handle, shape, strides, route.pool.data)

    async def copy(self, piece: list[Part]) -> list[bool]:
        found = await self._route.locate(piece)
        await self._route.write(self._mapping.tensor[:, :, :, self._heads], found)
        return await self._route.confirm(piece, found)

    async def reads_right(self, ticket: bytes) -> bool | None:
        """Compares a block with what the source sends. None if the ticket is no longer held.

        Where peer access is broken, a mapping can succeed and then read as zeros or noise.
        """
        route, spans = self._route, [wire.Span(ticket, 0, 1)]
        located, _ = await route.channel.call(wire.Locate(spans, route.number), wire.Located)
        route.expect(len(located.blocks) == 1)
        if not (blocks := located.blocks[0]):
            return None
        route.expect(len(blocks) == 1 and blocks[0] < route.offer.blocks)
        mapped = route.copier.pack(self._mapping.tensor[:, :, :, self._heads], blocks)
        reply, frames = await route.channel.call(route.read(spans), wire.Holding)
        return [frame.bytes for frame in frames] == [bytes(mapped)] if any(reply.held) else None

    def close(self) -> None:
        self._mapping.close()


class NixlTransport:
    """NIXL reads the blocks out of the source's pool, into a staging buffer on our device."""

    window = 6  # fewer than the reader has buffers, so that one stalled rank leaves some

    def __init__(self, route: Route, reader: NixlReader, region: wire.NixlRegion) -> None:
        offered, item_size = range(*route.offer.heads), route.pool.data.itemsize
        layers, halves, _, _, *tile = route.pool.data.shape
        head_bytes = math.prod(tile) * item_size
        # A block is one stretch of bytes in the K and in the V of each layer.
        self._stretch = len(route.heads) * head_bytes
        self._stride = route.offer.block_stride * item_size
        self._starts = np.arange(layers * halves)[:, None] * route.offer.plane_stride * item_size
        self._starts += head_slice(route.heads, offered).start * head_bytes
        self._route, self._reader, self._region = route, reader, region
        self._peer = reader.connect(region)
        self.piece_bytes = reader.buffer_bytes

    async def copy(self, piece: list[Part]) -> list[bool]:
        route = self._route
        found = await route.locate(piece)
        places, blocks = _end_to_end(found)
        if blocks:
            offsets = self._starts + self._stride * np.fromiter(chain(*found.values()), np.int64)
            shape = shape_like(route.pool, blocks, len(route.heads))
            read = self._reader.read(self._peer, self._region, offsets.ravel(), self._stretch)
            async with read as staged:
                await route.write(staged.view(route.pool.data.dtype).view(shape), places)
        return await route.confirm(piece, found)

    def close(self) -> None:
        self._reader.disconnect(self._peer)


async def open_transport(config: Config, route: Route, ticket: bytes) -> Transport | None:
    """The best transport for the route, or None if the choice needs a ticket that is held."""
    if route.nixl:
        return await _open_nixl(route, route.nixl, ticket)
    if config.kv_transport == "zmq" or (
        config.kv_transport == "auto" and endpoint.device_type(route.pool) != "cuda"
    ):
        return ZmqTransport(route)
    if route.source.device != "cuda":
        return _fall_back(config, route, "its KV cache is not on a GPU")
    if route.source.machine != endpoint.machine():
        return _fall_back(config, route, "it is on another host")
    try:
        shared, _ = await route.channel.call(wire.Share(ticket), wire.Shared)
    except RefusedError as error:
        return _fall_back(config, route, f"it cannot share its pool ({error})")
    if shared.handle is None:
        return None
    try:
        transport = IpcTransport(route, shared.handle)
    except TransferError as error:
        needs = "the GPUs need peer access, and containers both GPUs and one PID and IPC namespace"
        return _fall_back(config, route, f"its pool cannot be mapped ({error}); {needs}")
    with ExitStack() as stack:
        stack.callback(transport.close)
        if right := await transport.reads_right(ticket):
            log.info("KV from %s comes over CUDA IPC", route.channel.address)
            stack.pop_all()
            return transport
    if right is None:
        return None
    return _fall_back(config, route, "its mapped pool reads wrong, so peer access is broken")


async def _open_nixl(route: Route, reader: NixlReader, ticket: bytes) -> Transport | None:
    address = route.channel.address
    try:
        exposed, _ = await route.channel.call(wire.Expose(ticket), wire.Exposed)
    except RefusedError as error:
        message = f"--kv-transport nixl cannot be used with {address}: {error}"
        raise TransferError(message) from error
    if exposed.region is None:
        return None
    log.info("KV from %s comes over NIXL", address)
    return NixlTransport(route, reader, exposed.region)


def _fall_back(config: Config, route: Route, reason: str) -> Transport:
    address = route.channel.address
    if config.kv_transport == "cuda-ipc":
        raise TransferError(f"--kv-transport cuda-ipc cannot be used with {address}: {reason}")
    log.warning("KV from %s comes over ZeroMQ, not the faster CUDA IPC: %s", address, reason)
    return ZmqTransport(route)
