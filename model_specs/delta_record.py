"""The record in which one head of a gated DeltaNet layer keeps all that it knows of a sequence.

A token lets the state fade, and adds the outer product of its key and an update. To write the state
at each token would double decode's traffic, so keys and updates wait beside it, and are folded in
when there are `PENDING`. The record stands for

    exp(fade) * state + sum(exp(fades[n]) * outer(keys[n], updates[n]) for n in range(pending))

With none pending, it stands for the state alone. Heads that share keys and queries each have their
own copy of them, so no record depends on another.
"""

from typing import NamedTuple

PENDING = 8  # with fewer, the state is written more often; with more, the updates cost more to read
TILE = 64  # tokens that prefill adds to the state at one time
_LINE = 32  # float32 values in a line of the GPU's cache


class Record(NamedTuple):
    """Where each part starts, in float32 values. The state, [key size, value size], is at 0."""

    updates: int  # [PENDING, value size]
    fades: int  # [PENDING]
    fade: int
    pending: int  # how many updates wait
    keys: int  # [PENDING, key size], in the model's dtype like the window
    window: int  # [conv size - 1, q, k and v]: the convolution's last inputs, the oldest first
    size: int


def record_layout(key_size: int, value_size: int, conv_size: int, item_size: int) -> Record:
    def lines(values: int, size: int = 4) -> int:
        return -(-values * size // (4 * _LINE)) * _LINE

    updates = lines(key_size * value_size)
    fades = updates + lines(PENDING * value_size)
    keys = fades + lines(PENDING + 2)
    window = keys + lines(PENDING * key_size, item_size)
    size = window + lines((conv_size - 1) * (2 * key_size + value_size), item_size)
    return Record(updates, fades, fades + PENDING, fades + PENDING + 1, keys, window, size)
