"""Image files as people have them, and as they should not be."""

import io
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import PIL.Image
import pytest
from PIL import ImageOps
from PIL.PngImagePlugin import PngInfo

from protocol.errors import RowError
from tests.vision_models import picture
from tokenization.images.files import FORMATS, decode, describe

UPRIGHT = PIL.Image.open(io.BytesIO(picture(48, 32)))


def saved(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def distance(data, expected):
    """The mean difference of the decoded pixels, whose size the header must have told."""
    got, told = decode(data, "it"), describe(data, "it")
    assert (got.mode, got.size, (told.width, told.height)) == ("RGB", *[expected.size] * 2)
    return np.abs(np.asarray(got, float) - np.asarray(expected.convert("RGB"), float)).mean()


def claimed_png(width, height):
    """A small file that says it is so large."""
    data = bytearray(picture(4, 4))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_read(format):
    assert distance(saved(UPRIGHT, format), UPRIGHT) < 10


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_photos_are_turned_upright(format):
    for orientation in range(1, 9):
        stored = UPRIGHT.copy()
        stored.getexif()[0x0112] = orientation
        data = saved(stored, format, exif=stored.getexif().tobytes())
        assert distance(data, ImageOps.exif_transpose(stored)) < 10


def test_a_png_may_carry_megabytes_of_an_editors_history():
    (history := PngInfo()).add_itxt("XML:com.adobe.xmp", "a" * 3_000_000, zip=True)
    assert distance(saved(UPRIGHT, "PNG", pnginfo=history), UPRIGHT) == 0


def test_a_phones_jpeg_may_carry_a_second_frame():
    data = saved(UPRIGHT, "MPO", save_all=True, append_images=[UPRIGHT.resize((8, 8))])
    assert distance(data, UPRIGHT) < 10


def test_cmyk_and_greyscale_are_read():
    for format in ("JPEG", "TIFF"):
        assert distance(saved(UPRIGHT.convert("CMYK"), format), UPRIGHT) < 10
    for mode in ("L", "1", "P"):
        assert distance(saved(other := UPRIGHT.convert(mode), "PNG"), other) == 0


def test_deep_pixels_are_scaled_and_not_clipped():
    grey = np.tile(np.arange(256, dtype=np.uint8), (4, 1))
    expected, deep = PIL.Image.fromarray(grey), grey.astype(np.uint16) * 257
    cases = [(deep, "PNG"), (deep, "TIFF"), (deep.astype(">u2"), "TIFF")]
    cases += [(deep.astype(np.int32), "TIFF"), (grey.astype(np.float32) / 255, "TIFF")]
    cases += [(grey.astype(np.uint16) << spare, "PNG") for spare in (0, 2, 4)]
    for values, format in cases:
        assert distance(saved(PIL.Image.fromarray(values), format), expected) == 0
    dark = PIL.Image.fromarray((grey // 8).astype(np.uint16) * 257)
    for format in ("PNG", "PPM"):
        assert distance(saved(dark, format), PIL.Image.fromarray(grey // 8)) == 0


@pytest.mark.parametrize(
    ("kind", "mark", "format", "options"),
    [
        (np.uint16, 65535, "PNG", {"transparency": 65535}),
        (np.uint16, 65535, "TIFF", {"tiffinfo": {42113: "65535"}}),
        (np.int32, -9999, "TIFF", {"tiffinfo": {42113: "-9999"}}),
        (np.float32, -3.4028235e38, "TIFF", {"tiffinfo": {42113: "-3.4028234663852886e+38"}}),
    ],
)
def test_deep_pixels_that_are_absent_are_white_and_do_not_set_the_scale(
    kind, mark, format, options
):
    data = saved(PIL.Image.fromarray(np.array([[mark, 0, 100, 255]], kind)), format, **options)
    assert distance(data, PIL.Image.fromarray(np.array([[255, 0, 100, 255]], np.uint8))) == 0


def test_a_tiff_whose_zero_is_white_is_not_read_as_its_negative():
    grey = np.tile(np.arange(256, dtype=np.uint8), (4, 1))
    black_is_zero = struct.pack("<HHIH", 262, 3, 1, 1)  # the tag, its type, its count and its value
    for values in (grey, grey.astype(np.uint16) * 257, grey.astype(np.float32) / 255):
        data = saved(PIL.Image.fromarray(values), "TIFF")
        assert data.count(black_is_zero) == 1
        data = data.replace(black_is_zero, black_is_zero[:-2] + bytes(2))
        assert distance(data, PIL.Image.fromarray(255 - grey)) == 0


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kind", ["u2", "i2", "i4", "f4"])
@pytest.mark.parametrize("order", "<>")
def test_a_deep_tiff_is_read_in_either_byte_order(order, kind, compressed):
    grey = np.arange(256, dtype=np.uint8)[None]
    values = (grey.astype(np.int32) * (257 if kind == "u2" else 100)).astype(order + kind)
    strip = zlib.compress(values.tobytes()) if compressed else values.tobytes()
    tags = {256: 256, 257: 1, 258: 8 * values.itemsize, 259: 8 if compressed else 1, 262: 1}
    tags |= {273: 8, 279: len(strip), 339: 1 + "uif".index(kind[0])}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, x) for tag, x in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    data = header + strip + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)
    assert distance(data, PIL.Image.fromarray(grey)) == 0


def test_what_is_transparent_is_white():
    """Black text on a transparent ground is black everywhere, but for its alpha."""
    ink = UPRIGHT.convert("1")
    clear = PIL.Image.merge("LA", [PIL.Image.new("L", ink.size), ImageOps.invert(ink.convert("L"))])
    indexed = PIL.Image.fromarray(np.asarray(ink).astype(np.uint8)).convert("P")
    indexed.putpalette([0] * 6)
    files = [saved(clear, "PNG"), saved(clear.convert("RGBA"), "WEBP", lossless=True)]
    for data in (*files, saved(indexed, "PNG", transparency=1)):
        assert distance(data, ink) == 0


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"%PDF-1.7", "is a PDF file"),
        (b"\0\0\0\x18ftypheic", "is a HEIC file"),
        (saved(UPRIGHT, "JPEG2000"), "is a JPEG 2000 file"),
        (b'<!DOCTYPE html>\n<html lang="en"><svg>', "is a web page"),
        (b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        (b"P3 1 1 255 0 0 0", "is a PPM file in text"),
        (saved(UPRIGHT, "EPS"), "unknown format"),
        (saved(UPRIGHT, "TIFF", save_all=True, append_images=[UPRIGHT]), "frames or pages"),
        (claimed_png(8193, 8192), "8193 x 8192 pixels; the limit is 67,108,864"),
        (claimed_png(12_000, 12_000), "the limit is"),
        (claimed_png(60_000, 60_000), "the limit is"),
        (claimed_png(1, 70_000), "65,535 on a side"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_header_is_enough_to_refuse(data, cause):
    with pytest.raises(RowError, match=cause):
        describe(data, "it")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_damage_raises_nothing_but_a_row_error(format):
    chance, whole, refused = random.Random(0), saved(UPRIGHT, format), 0
    for _ in range(40):
        data = bytearray(whole[: chance.choice([len(whole), chance.randrange(1, len(whole))])])
        data[chance.randrange(min(len(data), 400))] ^= 1 << chance.randrange(8)
        try:
            assert decode(bytes(data), "it").mode == "RGB"
        except RowError:
            refused += 1
    assert refused


@pytest.mark.slow
def test_a_real_bomb_is_refused_at_once_and_in_little_memory(tmp_path):
    (tmp_path / "bomb").write_bytes(saved(PIL.Image.new("1", (30_000, 30_000)), "PNG"))
    script = """if True:
        import sys, psutil
        from tokenization.images.files import decode
        limit = psutil.Process().memory_info().vms + (100 << 20)
        psutil.Process().rlimit(psutil.RLIMIT_AS, (limit, limit))
        decode(open(sys.argv[1], "rb").read(), "it")
    """
    ended = subprocess.run([sys.executable, "-c", script, tmp_path / "bomb"], capture_output=True)
    assert b"it has too many pixels" in ended.stderr
