"""A chat template prints a placeholder for each image, which its tokens then replace."""

from collections.abc import Sequence

from model_specs.vision.base import Spell, Vision
from protocol.errors import RowError
from protocol.requests import Image


def expand(vision: Vision, text: str, images: Sequence[Image], spell: Spell) -> str:
    """A rendered prompt, with each image's tokens in place of its placeholder."""
    placeholder = spell(vision.placeholder)
    first, *rest = text.split(placeholder)
    if len(rest) != len(images):
        raise _misplaced(placeholder, len(rest), len(images))
    pieces = [first]
    for number, (image, after) in enumerate(zip(images, rest, strict=True), 1):
        try:
            pieces += vision.text(image, spell), after
        except ValueError as error:
            size = f"image {number} has {image.width} x {image.height} pixels"
            raise RowError("invalid_image", f"{size}, but {error}", "messages") from None
    return "".join(pieces)


def _misplaced(placeholder: str, places: int, images: int) -> RowError:
    cause = "the text itself holds that token"
    if places < images:
        cause = "a chat template prints it only for messages that may have images, such as a user's"
    message = f"the prompt has {placeholder} {places} time(s), for {images} image(s): {cause}"
    return RowError("invalid_value", message, "messages")
