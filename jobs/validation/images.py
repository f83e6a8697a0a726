"""The images in a row: the ways in which clients spell them, and the limits on a row's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from typing import Any

from jobs.input.images.sources import ImageSources, is_inline, shown
from jobs.validation.fields import Json, invalid, quoted, unsupported
from protocol.config import Config
from protocol.errors import RowError
from protocol.requests import Image

MAX_IMAGES, MAX_IMAGES_BYTES = 500, 96 << 20  # of one row, which must fit in one message

IMAGE_TYPES = ("image_url", "input_image", "image", "image_pil")

ReadImage = Callable[[str], Image]  # from a source. It raises RowError


def unread(source: str) -> Image:
    """For a look at a row that is not going to run."""
    return Image(b"", 1, 1)


def is_image(part: Any) -> bool:
    return isinstance(part, dict) and (
        part.get("type") in IMAGE_TYPES or ("type" not in part and "image_url" in part)
    )


def image_source(part: Json) -> str | None:
    """In the spellings of OpenAI, vLLM, transformers and Anthropic."""
    for key in ("image_url", "image", "image_pil", "url", "path", "source"):
        match part.get(key):
            case str(source) | {"url": str(source)} if source.strip():
                return source.strip()
            case {"type": "base64", "data": str(data)}:
                return f"data:;base64,{data}"
    return None


def required_source(part: Json, param: str) -> str:
    if source := image_source(part):
        return source
    raise invalid(param, 'must be like {"type": "image_url", "image_url": {"url": "..."}}')


def listed_sources(data: Json) -> list[str]:
    """Of a completion's `multi_modal_data`."""
    if others := data.keys() - {"image"}:
        raise unsupported("multi_modal_data", f"multi_modal_data with {quoted(min(others))}")
    images = data["image"] if isinstance(data["image"], list) else [data["image"]]
    if not all(isinstance(each, str) and each for each in images):
        raise invalid("multi_modal_data", 'must be like {"image": ["a URL or a path", ...]}')
    return list(images)


def sources_in(value: Any) -> Iterator[str]:
    """Wherever they are in a row that has not been validated."""
    if is_image(value):
        yield from filter(None, [image_source(value)])
    elif isinstance(value, dict) and value.keys() == {"image"}:
        with suppress(RowError):
            yield from listed_sources(value)
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from sources_in(inner)


def read_images(sources: Sequence[str], read: ReadImage) -> tuple[Image, ...]:
    if len(sources) > MAX_IMAGES:
        message = f"{len(sources)} images are past the limit of {MAX_IMAGES} in a row"
        raise RowError("limit_exceeded", message, "messages")
    images: list[Image] = []
    for source in sources:
        images.append(read(source))
        if sum(image.size for image in set(images)) > MAX_IMAGES_BYTES:
            message = f"the row's images are past the limit of {MAX_IMAGES_BYTES >> 20} MiB"
            raise RowError("limit_exceeded", message, "messages")
    return tuple(images)


@contextmanager
def checking_images(config: Config) -> Iterator[tuple[ImageSources, ReadImage]]:
    """Reads images without keeping them. It decodes them too, as a worker would."""

    def read(source: str) -> Image:
        from tokenization.images.files import decode, describe  # most jobs need no Pillow

        data = sources.read(source)
        decode(data, shown(source))
        return describe(data, shown(source))

    remembered = lru_cache(4096)(read)
    with closing(ImageSources(config)) as sources:
        yield sources, lambda source: read(source) if is_inline(source) else remembered(source)
