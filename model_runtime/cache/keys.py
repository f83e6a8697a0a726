"""Tokens as bytes. These compare far faster than lists, take a tenth of the memory, and still sort
together if they begin alike."""

import struct

TOKEN_BYTES = 4


def key_of(tokens: list[int]) -> bytes:
    return struct.pack(f"{len(tokens)}i", *tokens)


def common_tokens(a: bytes, b: bytes) -> int:
    size = min(len(a), len(b))
    different_bits = (int.from_bytes(a[:size]) ^ int.from_bytes(b[:size])).bit_length()
    return (8 * size - different_bits) // (8 * TOKEN_BYTES)
