"""Image files, through Pillow. Its settings are the program's own, so none is changed here."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mlx_runner.errors import RequestError
from mlx_runner.images.picture import Size

MOST_PIXELS = 128_000_000
MOST_ELONGATION = 200  # As in the reference processors.
SIDEWAYS = (5, 6, 7, 8)  # Of EXIF's orientations.


class Format(NamedTuple):
    signature: bytes  # A pattern for the start of the file.
    module: str
    reader: str


# Pillow knows many more, and hands some of them to other programs.
FORMATS = {
    "png": Format(rb"\x89PNG", "PIL.PngImagePlugin", "PngImageFile"),
    "jpeg": Format(rb"\xff\xd8\xff", "PIL.JpegImagePlugin", "JpegImageFile"),
    "webp": Format(rb"RIFF....WEBP", "PIL.WebPImagePlugin", "WebPImageFile"),
    "heic": Format(rb"....ftyp(he[iv]|m[is]f1)", "pillow_heif", "HeifImageFile"),
    "tiff": Format(rb"II[*+]\0|MM\0[*+]", "PIL.TiffImagePlugin", "TiffImageFile"),
    "gif": Format(rb"GIF8[79]a", "PIL.GifImagePlugin", "GifImageFile"),
    "bmp": Format(rb"BM", "PIL.BmpImagePlugin", "BmpImageFile"),
}


def format_of(content: bytes, name: str) -> str:
    for kind, format in FORMATS.items():
        if re.match(format.signature, content, re.DOTALL):
            return kind
    advice = " Turn each page of a PDF into an image first." if content[:4] == b"%PDF" else ""
    raise RequestError(
        f"Cannot read {name}: it is not a PNG, JPEG, WebP, HEIC, TIFF, GIF or BMP image.{advice}"
    )


def opened(content: Any, name: str) -> Image.Image:
    """Only its header is read, so an image that is too large is refused before it is decoded."""
    image: Image.Image = content
    if isinstance(content, bytes):
        _, module, reader = FORMATS[format_of(content, name)]
        read = getattr(import_module(module), reader)
        with _damage_explained(name):
            image = read(io.BytesIO(content))
    elif not isinstance(content, Image.Image):
        raise RequestError(
            f"Give {name} as a path, bytes or a PIL image, not as a {type(content).__name__}."
        )
    size = Size(*image.size)
    if not 0 < size.width * size.height <= MOST_PIXELS:
        problem = f"an image should have from 1 to {MOST_PIXELS:,}"
    elif max(size) > MOST_ELONGATION * min(size):
        problem = f"one side may be at most {MOST_ELONGATION} times the other"
    else:
        return image
    raise RequestError(f"Cannot read {name}: it has {size} pixels, and {problem}.")


def size_as_seen(image: Image.Image) -> Size:
    """By the header alone. `getexif` would decode a whole PNG, in case its notes come last."""
    notes, (width, height) = Image.Exif(), image.size
    with suppress(Exception):
        notes.load(image.info["exif"])
        if notes[ExifTags.Base.Orientation] in SIDEWAYS:
            return Size(height, width)
    return Size(width, height)


def as_seen(image: Image.Image, name: str) -> Image.Image:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    with _damage_explained(name):
        image.load()
        image = _upright(image)
        if image.mode.startswith("I;16"):
            image = _in_eight_bits(image)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def resized(image: Image.Image, size: Size) -> bytes:
    return image.resize(size, Image.Resampling.BICUBIC).tobytes()


def _upright(image: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(image)
    except Exception:  # Viewers too show a picture whose notes are damaged.
        return image


def _in_eight_bits(grey: Image.Image) -> Image.Image:
    """Pillow itself would clip 16 bits, and turn all but the darkest greys white."""
    levels = np.asarray(grey)
    narrow = (levels >> 8).astype(np.uint8)
    if "transparency" in grey.info:
        narrow[levels == grey.info["transparency"]] = 0xFF
    return Image.fromarray(narrow)


@contextmanager
def _damage_explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each decoder has errors of its own.
        reason = " ".join(str(error).split()).rstrip(".")[:200] or type(error).__name__
        raise RequestError(f"Cannot read {name}: the image is damaged ({reason}).") from None
