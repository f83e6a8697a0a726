"""Reads an image file that nobody has vouched for. Any fault raises RowError."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from io import BytesIO

import numpy as np
import PIL.Image
from PIL import ExifTags, ImageFile, PngImagePlugin, UnidentifiedImageError
from PIL.Image import DecompressionBombError, DecompressionBombWarning, Transpose

from protocol.errors import RowError
from protocol.requests import Image

MAX_PIXELS = 8192 * 8192
MAX_SIDE = 65_535
# Pillow knows many more, of which one would run Ghostscript.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "PPM")

# What makes each EXIF orientation upright. From 5 on, width and height change places.
_TURNS = {
    2: Transpose.FLIP_LEFT_RIGHT,
    3: Transpose.ROTATE_180,
    4: Transpose.FLIP_TOP_BOTTOM,
    5: Transpose.TRANSPOSE,
    6: Transpose.ROTATE_270,
    7: Transpose.TRANSVERSE,
    8: Transpose.ROTATE_90,
}
_NATIVE = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}  # for big-endian samples
_GDAL_NO_DATA = 42113  # a TIFF tag
_KNOWN_OTHERS = {
    b"%PDF": "a PDF file",
    b"ftyphei": "a HEIC file",
    b"ftypjp2": "a JPEG 2000 file",
    b"<html": "a web page",
    b"<svg": "an SVG file",
    b"git-lfs": "a Git LFS pointer",
}

warnings.simplefilter("ignore", DecompressionBombWarning)  # our own limit is lower
# Editors leave megabytes of history in a PNG, and Pillow stops at one. It also bounds the total.
PngImagePlugin.MAX_TEXT_CHUNK = 32 << 20


def describe(data: bytes, name: str) -> Image:
    """From the file's header alone. `name` is what an error calls it."""
    with _opened(data, name) as (file, orientation):
        width, height = file.size[::-1] if orientation >= 5 else file.size
    return Image(sha256(data).digest(), width, height, len(data))


def decode(data: bytes, name: str) -> PIL.Image.Image:
    """Upright, and in 8-bit RGB."""
    with _opened(data, name) as (file, orientation):
        _mend_byte_order(file)
        file.load()
        pixels = _as_rgb(file)
        return pixels.transpose(_TURNS[orientation]) if orientation in _TURNS else pixels


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[tuple[ImageFile.ImageFile, int]]:
    try:
        PIL.Image.init()
        file = PIL.Image.open(BytesIO(data), formats=[x for x in FORMATS if x in PIL.Image.OPEN])
        if file.width * file.height > MAX_PIXELS or max(file.size) > MAX_SIDE:
            raise _too_large(name, f"{file.width} x {file.height} pixels")
        # A phone's JPEG may carry a depth map or a preview as further frames.
        if file.format != "MPO" and getattr(file, "is_animated", False):
            raise _unreadable(name, "has several frames or pages; send each as an image")
        if file.format == "PPM" and file.tile[0].codec_name != "raw":  # decoded in Python, slowly
            raise _unreadable(name, "is a PPM file in text or of an odd depth; convert it to PNG")
        yield file, _orientation(file)
    except RowError:
        raise
    except DecompressionBombError:
        raise _too_large(name, "too many pixels") from None
    except UnidentifiedImageError:
        raise _unreadable(name, _not_an_image(data)) from None
    except Exception as error:  # a decoder can raise anything
        raise _unreadable(name, f"is damaged: {error!s:.200}") from None


def _orientation(file: PIL.Image.Image) -> int:
    if file.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        # PNG's own method would decode the pixels, to look for EXIF behind them.
        orientation = PIL.Image.Image.getexif(file).get(ExifTags.Base.Orientation)
    except Exception:  # viewers too show a picture whose metadata is broken
        return 1
    return orientation if isinstance(orientation, int) and orientation in _TURNS else 1


def _mend_byte_order(file: ImageFile.ImageFile) -> None:
    """libtiff gives samples in the host's order, and Pillow would swap some kinds once more."""
    for number, tile in enumerate(file.tile):
        if tile.codec_name == "libtiff" and isinstance(tile.args, tuple):
            layout, *rest = tile.args
            file.tile[number] = tile._replace(args=(_NATIVE.get(layout, layout), *rest))


def _is_negative(file: PIL.Image.Image) -> bool:
    """A TIFF may say that zero is white, and Pillow follows that only up to 8 bits."""
    is_deep = file.format == "TIFF" and file.mode in ("I;16", "F")
    return is_deep and file.getexif().get(ExifTags.Base.PhotometricInterpretation) == 0


def _as_rgb(file: PIL.Image.Image) -> PIL.Image.Image:
    """Pillow's own conversion would clip deep pixels, and show what lies under transparent ones."""
    if file.mode.startswith("I") or file.mode == "F":
        file = _in_8_bits(file)
    elif file.has_transparency_data:
        file, paper = file.convert("RGBA"), PIL.Image.new("RGB", file.size, "white")
        paper.paste(file, mask=file)
        return paper
    return file if file.mode == "RGB" else file.convert("RGB")


def _in_8_bits(file: PIL.Image.Image) -> PIL.Image.Image:
    """The value that marks a pixel as absent has no say in the scale, and becomes white."""
    values = np.asarray(file)
    mark = file.getexif().get(_GDAL_NO_DATA, file.info.get("transparency", "nan"))
    absent = values == float(mark)
    values = np.where(absent, 0, values)
    if file.mode.startswith("I;16") or file.format == "PPM":
        # Cameras and X-ray detectors fill only the lowest 10 or 12 bits, and no tag says so. In
        # 16 bits, such an image would be black. One that fits in 14 may really be dark.
        depth = next(bits for bits in (8, 10, 12, 16) if int(values.max()) < 1 << bits)
        values = values >> (depth - 8)
    else:  # these have no range of their own
        values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
        values -= min(values.min(), 0)
        values = (values * (255 / (values.max() or 1))).round()
    if _is_negative(file):
        values = 255 - values
    return PIL.Image.fromarray(np.where(absent, 255, values).astype(np.uint8))


def _not_an_image(data: bytes) -> str:
    found = [kind for mark, kind in _KNOWN_OTHERS.items() if mark in data[:256]]
    what = found[0] if found else "damaged or of an unknown format" if data else "empty"
    return f"is {what}; the formats that are read are {', '.join(FORMATS)}"


def _unreadable(name: str, problem: str) -> RowError:
    return RowError("invalid_image", f"{name} {problem}", "messages")


def _too_large(name: str, size: str) -> RowError:
    limit = f"{MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side"
    return RowError("limit_exceeded", f"{name} has {size}; the limit is {limit}", "messages")
