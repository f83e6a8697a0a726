"""What every family says about images.

A family's fields are keys of the whole checkpoint's config.json, with transformers' defaults.
`processor` holds the settings of its image processor, whose arithmetic of sizes is repeated here so
that a prompt can be tokenised before its images are decoded.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, NamedTuple

import msgspec

from protocol.requests import Image

TokenId = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
Spell = Callable[[int], str]  # a token's text


class Grid(NamedTuple):
    """An image's tokens, row by row."""

    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


class TowerShape(NamedTuple):
    """Enough to tell how much memory a tower needs."""

    parameters: int
    hidden_size: int
    mlp_size: int
    patches_per_token: int
    most_tokens: int  # of one image


class TextConfig(msgspec.Struct, frozen=True):
    hidden_size: int = 2304  # only Gemma's configs may leave it out
    pad_token_id: int | None = None
    rope_scaling: dict[str, object] | None = None
    rope_parameters: dict[str, object] | None = None


class Vision(msgspec.Struct, frozen=True, kw_only=True):
    model_type: str
    text_config: TextConfig

    @property
    @abstractmethod
    def token(self) -> int:
        """The prompt has it wherever one of the tower's vectors goes."""

    @property
    def placeholder(self) -> int:
        """The chat template prints it once for each image."""
        return self.token

    @property
    def filler(self) -> int:
        """The decoder gets it in place of each such token."""
        return 0

    @property
    def deepstack(self) -> int:
        """So many of the decoder's first layers each add a vector of their own to an image."""
        return 0

    @property
    def mrope_section(self) -> tuple[int, int, int] | None:
        """With M-RoPE: how many of RoPE's waves turn with time, with the row and the column."""
        return None

    @property
    @abstractmethod
    def tower(self) -> TowerShape: ...

    @abstractmethod
    def grid(self, image: Image) -> Grid:
        """Raises ValueError for a shape that the model cannot take."""

    @abstractmethod
    def text(self, image: Image, spell: Spell) -> str:
        """What takes the place of the placeholder."""


def encoder_parameters(layers: int, hidden: int, mlp: int, mlp_matrices: int = 2) -> int:
    return layers * hidden * (4 * hidden + mlp_matrices * mlp)
