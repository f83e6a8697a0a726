"""What the recurrent layers need of a step to find their state."""

from typing import NamedTuple

from torch import Tensor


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
