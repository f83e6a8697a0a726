"""What a puller asks one source rank, and the replies.

    Greet -> Greeting                   once per connection
    Read -> Holding, and the KV         ZeroMQ
    Share -> Shared                     CUDA IPC: once, to map the pool
    Expose -> Exposed                   NIXL: once, to connect to the pool
    Locate -> Located, Check -> Holding     both: before and after the copy of each piece

A rank has a pool for each group of layers, and one whose blocks are the slots of recurrent state.
Reads and Locates name theirs by its number.
A Check of no tickets is the heartbeat. The first frame is (call number, message) in MessagePack.
"""

from typing import Annotated

import msgspec

from protocol.messages import Identity

# Bounds on one request, which keep its frame and that of its reply under MAX_HEADER_BYTES.
MAX_SPANS = 512
MAX_BLOCKS = 16384
MAX_HEADER_BYTES = 256 << 10
# The KV in one reply to a Read, by the source's device, unless a single block is larger.
READ_BYTES = {"cpu": 4 << 20, "cuda": 16 << 20}

Index = Annotated[int, msgspec.Meta(ge=0)]


class TransferError(Exception):
    """A source cannot be used. Every pull from it fails with this message."""


class Span(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Some of the blocks that a ticket holds in one pool, by their position in its list."""

    ticket: bytes
    first: Index
    count: Index


Spans = Annotated[list[Span], msgspec.Meta(max_length=MAX_SPANS)]


class IpcHandle(msgspec.Struct, frozen=True):
    """The pools lie `offset` bytes into the CUDA allocation that `allocation` names."""

    allocation: Annotated[bytes, msgspec.Meta(min_length=64, max_length=64)]
    offset: Index


class NixlRegion(msgspec.Struct, frozen=True):
    """The pools lie at `address` in the process of the NIXL agent whose metadata is `agent`."""

    agent: bytes
    address: Index
    gpu: Index | None


class Offer(msgspec.Struct, frozen=True, kw_only=True):
    """One of a source rank's pools. Strides count values; a plane is one layer's K or V."""

    heads: tuple[Index, Index]
    blocks: Index
    plane_stride: Index
    block_stride: Index


class Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Greet(Message, frozen=True):
    identity: Identity


class Read(Message, frozen=True):
    spans: Spans
    heads: tuple[Index, Index]  # start and stop, as numbered in the whole model
    pool: Index = 0


class Share(Message, frozen=True):
    ticket: bytes


class Expose(Message, frozen=True):
    ticket: bytes


class Locate(Message, frozen=True):
    spans: Spans
    pool: Index = 0


class Check(Message, frozen=True):
    spans: Spans


class Greeting(Message, frozen=True, kw_only=True):
    identity: Identity
    layout: str
    pools: list[Offer]
    device: str  # its type
    machine: str


class Holding(Message, frozen=True):
    """Which spans are held. After a Read, a second frame has their blocks in the pool's layout."""

    held: list[bool]


class Shared(Message, frozen=True):
    handle: IpcHandle | None  # None if the ticket is not held


class Exposed(Message, frozen=True):
    region: NixlRegion | None  # None if the ticket is not held


class Located(Message, frozen=True):
    blocks: list[list[Index] | None]  # None for a span that is not held


class Refused(Message, frozen=True):
    reason: str


Request = Greet | Read | Share | Expose | Locate | Check
Reply = Greeting | Holding | Shared | Exposed | Located | Refused

encode = msgspec.msgpack.encode
decode_request = msgspec.msgpack.Decoder(tuple[int, Request]).decode
decode_reply = msgspec.msgpack.Decoder(tuple[int, Reply]).decode
# msgspec reports bad UTF-8 and deep nesting with Python's own errors.
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
