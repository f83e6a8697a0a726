"""SmolVLM and Idefics3: an image is cut into square tiles, and a small copy of it follows them."""

import msgspec

from model_specs.families.base import Count, Size
from model_specs.vision.base import Grid, Spell, TokenId, TowerShape, Vision, encoder_parameters
from protocol.requests import Image

_LONGEST_EDGE = 4096  # whatever the processor's settings say
_FENCE, _WHOLE = "<fake_token_around_image>", "<global-img>"


class _Tower(msgspec.Struct, frozen=True):
    num_hidden_layers: Count = 12
    hidden_size: Size = 1152
    intermediate_size: Size = 3072
    image_size: Size = 224
    patch_size: Count = 32


class _Edge(msgspec.Struct, frozen=True):
    longest_edge: Size


class _Processor(msgspec.Struct, frozen=True):
    size: _Edge = _Edge(4 * 364)  # of the whole image
    max_image_size: _Edge = _Edge(364)  # of a tile
    do_resize: bool = True
    do_image_splitting: bool = True


class IdeficsVision(Vision, frozen=True, kw_only=True):
    vision_config: _Tower
    processor: _Processor
    scale_factor: Count = 2
    image_token_id: TokenId = 128_257

    def __post_init__(self) -> None:
        if self.vision_config.image_size < self.vision_config.patch_size * self.scale_factor:
            raise ValueError("a tile is smaller than one token")

    @property
    def token(self) -> int:
        return self.image_token_id

    @property
    def tower(self) -> TowerShape:
        own, merged = self.vision_config, self.scale_factor**2
        hidden, mlp = own.hidden_size, own.intermediate_size
        parameters = encoder_parameters(own.num_hidden_layers, hidden, mlp)
        parameters += merged * hidden * self.text_config.hidden_size
        largest = self.grid(Image(b"", _LONGEST_EDGE, _LONGEST_EDGE))
        return TowerShape(parameters, hidden, mlp, merged, largest.tokens)

    def grid(self, image: Image) -> Grid:
        """A row for each tile."""
        rows, columns = self._tiles(image)
        own = self.vision_config
        return Grid(
            rows * columns + 1, (own.image_size // own.patch_size // self.scale_factor) ** 2
        )

    def text(self, image: Image, spell: Spell) -> str:
        (rows, columns), tile = self._tiles(image), spell(self.token) * self.grid(image).columns
        text = ""
        for row in range(1, rows + 1):
            text += "".join(f"{_FENCE}<row_{row}_col_{n + 1}>{tile}" for n in range(columns)) + "\n"
        return (text and text + "\n") + _FENCE + _WHOLE + tile + _FENCE

    def _tiles(self, image: Image) -> tuple[int, int]:
        """Rows and columns. An image that fits in one tile has none."""
        own, is_wide = self.processor, image.width >= image.height
        tile = own.max_image_size.longest_edge
        long, short = max(image.width, image.height), min(image.width, image.height)

        def short_side(wanted: int) -> int:
            """At the present shape. It is rounded in just the way that the processor does it."""
            return int(wanted / (long / short) if is_wide else wanted * (short / long))

        if own.do_resize:
            long, short = own.size.longest_edge, short_side(own.size.longest_edge)
            short = max(short + short % 2, 1)
            if short >= long:  # by that rounding
                long, short, is_wide = short, long, short == long or not is_wide
            if long > _LONGEST_EDGE:
                long, short = _LONGEST_EDGE, max(short_side(_LONGEST_EDGE), 1)
        along = -(-long // tile)
        across = -(-short_side(along * tile) // tile)
        if not own.do_image_splitting or along == 1:
            return 0, 0
        return (across, along) if is_wide else (along, across)
