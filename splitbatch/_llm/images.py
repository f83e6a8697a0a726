"""Pillow's images, as the `data:` URLs that a request can hold."""

import sys
from base64 import b64encode
from io import BytesIO
from typing import Any

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_MOST_LOSSLESS_BYTES = 16 << 20  # a row holds 32 MiB, and base64 adds a third


def is_pillow_image(value: Any) -> bool:
    """Whoever has one has imported Pillow."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def data_url(image: Any) -> str:
    from PIL.ImageOps import exif_transpose

    image, file = exif_transpose(image), BytesIO()
    if image.mode in _PNG_MODES:
        image.save(file, "PNG", compress_level=1)
    else:
        image.save(file, "TIFF", compression="tiff_lzw")
    if file.tell() > _MOST_LOSSLESS_BYTES and image.mode in ("L", "RGB", "CMYK"):
        image.save(file := BytesIO(), "JPEG", quality=95, subsampling=0)
    return f"data:;base64,{b64encode(file.getvalue()).decode()}"
