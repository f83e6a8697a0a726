"""Where a prompt's images are among its tokens, and what follows from that."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from model_specs.vision.base import Grid, Vision
from protocol.errors import RowError
from protocol.requests import Image, Prompt, images_of
from tokenization.tokenizer import Tokenizer

_unused_keys = count(-2, -1)  # -1 sorts after every token in the hybrid cache


class ImageSpan(NamedTuple):
    """A run of one image's tokens. An image that is cut into tiles has a run for each."""

    start: int
    end: int
    image: Image
    grid: Grid
    first: int  # the number of the run's first token within the image


def find_images(tokenizer: Tokenizer, prompt: Prompt, ids: list[int]) -> "ImageSpans | None":
    images = images_of(prompt)
    return ImageSpans(tokenizer.vision, ids, images) if images else None


class ImageSpans:
    """Of one prompt."""

    def __init__(self, vision: Vision, ids: list[int], images: Sequence[Image]) -> None:
        self._length, self._mrope = len(ids), vision.mrope_section is not None
        places = np.flatnonzero(np.array(ids) == vision.token)
        grids = [vision.grid(image) for image in images]
        if len(places) != (tokens := sum(grid.tokens for grid in grids)):
            message = (
                f"the prompt has {len(places)} image tokens, but its images need {tokens}: "
                "the text itself may not hold that token"
            )
            raise RowError("invalid_value", message, "messages")
        self.spans: list[ImageSpan] = []
        for image, grid in zip(images, grids, strict=True):
            own, places = places[: grid.tokens], places[grid.tokens :]
            first = 0
            for run in np.split(own, np.flatnonzero(np.diff(own) > 1) + 1):
                self.spans.append(ImageSpan(int(run[0]), int(run[-1]) + 1, image, grid, first))
                first += len(run)
        # How far RoPE's positions are from the tokens' places, after the last image.
        self.shift = sum(max(grid) - grid.tokens for grid in grids) if self._mrope else 0
        # The prompt as the prefix cache knows it: no two images have a token in common.
        self.keyed_ids = ids.copy()
        for start, end, image, *_ in self.spans:
            self.keyed_ids[start:end] = [_key(image.digest)] * (end - start)

    def around(self, position: int) -> ImageSpan | None:
        """The one that a cut before this position would split."""
        return next((span for span in self.spans if span.start < position < span.end), None)

    def mrope_positions(self, start: int, end: int) -> NDArray[np.int32]:
        """[3, end - start]: time, row and column. The text goes on after an image's longer side."""
        positions = np.tile(np.arange(max(end, self._length), dtype=np.int32), (3, 1))
        for span in self.spans:
            rows, columns = np.divmod(np.arange(span.grid.tokens), span.grid.columns)
            inside = np.stack([np.zeros_like(rows), rows, columns])
            positions[:, span.start : span.end] = positions[0, span.start] + inside
            positions[:, span.end :] += max(span.grid) - span.grid.tokens
        return positions[:, start:end]


@lru_cache(1 << 16)
def _key(digest: bytes) -> int:
    """A token id has too few bits for a digest. An image that is forgotten gets a new key."""
    return next(_unused_keys)
