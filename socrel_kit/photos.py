"""A photo's file, as cameras and editors save it -> upright RGB pixels."""

import io
import math
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image

from socrel_kit.errors import UserError

pillow_heif.register_heif_opener()

PHOTO_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff",
    ".heic", ".heif", ".hif", ".avif", ".jp2", ".ppm", ".pgm",
}  # fmt: skip
MAX_PIXELS = 250_000_000
LARGE_PIXELS = 80_000_000  # a photo of more is read at a reduced size...
REDUCED_EDGE = 4096  # ...which is about that of a 12-megapixel one
DECODING_LARGE = threading.Lock()  # only a JPEG can be decoded small, so do one at a time
if Image.MAX_IMAGE_PIXELS:  # Pillow refuses twice this many, which is less than a phone takes
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # the limit is ours
# What turns a photo upright, for each value of its EXIF orientation tag.
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM, 5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270, 7: Image.Transpose.TRANSVERSE, 8: Image.Transpose.ROTATE_90,
}  # fmt: skip

Size = tuple[int, int]  # width, height


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """The photo with only its header read, so that an oversized one is refused at once."""
    too_large = f"{path}: over the limit of {MAX_PIXELS // 10**6} megapixels. Shrink the photo."
    try:
        with Image.open(path) as photo:
            if photo.width * photo.height > MAX_PIXELS:
                raise UserError(too_large)
            yield photo
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise UserError(too_large) from None
    except FileNotFoundError:
        raise UserError(f"{path}: no such photo.") from None
    except (OSError, SyntaxError, EOFError, ValueError, RuntimeError) as error:  # one a decoder
        raise UserError(f"{path}: truncated or not a photo ({error}). Replace it.") from None


def orientation(photo: Image.Image) -> int:
    """As in a viewer, a tag that cannot be read leaves the photo as it is stored."""
    if photo.format == "TIFF":  # Pillow turns a TIFF by itself
        return 1
    try:
        tag = photo.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, struct.error):
        return 1
    return int(tag) if tag in TURNS else 1


def is_sideways(photo: Image.Image) -> bool:
    return orientation(photo) >= 5


def upright_size(photo: Image.Image) -> Size:
    return (photo.height, photo.width) if is_sideways(photo) else photo.size


def shown_size(path: Path) -> Size:
    with opened(path) as photo:
        return upright_size(photo)


def in_eight_bits(photo: Image.Image, path: Path) -> Image.Image:
    """A deep grey photo does not say which value is white, and convert() would assume 255."""
    values = np.asarray(photo, dtype=np.float32)
    if not values.any():
        return photo.convert("L")
    for white in (1, 255, 4095, 65535):
        if -0.1 * white <= values.min() and white / 17 < values.max() <= 1.2 * white:
            return Image.fromarray((255 * values / white).clip(0, 255).round().astype(np.uint8))
    raise UserError(
        f"{path}: its values run from {values.min():g} to {values.max():g}, so it is not clear "
        "which is white. Save it with 8 bits a channel."
    )


def decode(photo: Image.Image, at_least: int) -> Image.Image:
    """A JPEG is decoded at a smaller size if its sides stay at_least so long."""
    is_large = photo.width * photo.height > LARGE_PIXELS
    if is_large:
        at_least = min(at_least, REDUCED_EDGE // 2)
    if at_least < min(photo.size):
        photo.draft(None, (at_least, at_least))
    with DECODING_LARGE if is_large else nullcontext():
        photo.load()
        shrink = math.sqrt(photo.width * photo.height) / REDUCED_EDGE
        if is_large and shrink > 1:
            size = math.ceil(photo.width / shrink), math.ceil(photo.height / shrink)
            photo.thumbnail(size, Image.Resampling.BOX, reducing_gap=None)
    return photo


def decode_unterminated_jpeg(path: Path, at_least: int) -> Image.Image:
    """Some cameras leave out a JPEG's end marker. Bytes put before that marker change the picture
    only if some of its pixels are missing too."""
    content = path.read_bytes()
    plain, padded = (
        decode(Image.open(io.BytesIO(content + padding + b"\xff\xd9")), at_least)
        for padding in (b"", b"\x5a" * 4096)
    )
    if plain.tobytes() != padded.tobytes():
        raise OSError("part of the picture is missing")
    return plain


def read_photo(
    path: Path, frame: Size | None = None, at_least: int = MAX_PIXELS
) -> tuple[Image.Image, Size]:
    """The photo in RGB, upright and perhaps reduced, and its full size as a viewer shows it."""
    with opened(path) as photo:
        width, height = upright_size(photo)
        turn = TURNS.get(orientation(photo))
        # An annotated frame outranks the EXIF tag: turn the photo only if that makes it fit.
        if frame and not (is_sideways(photo) and (width - height) * (frame[0] - frame[1]) > 0):
            turn = None
        try:
            photo = decode(photo, at_least)
        except OSError:
            if photo.format not in ("JPEG", "MPO"):
                raise
            photo = decode_unterminated_jpeg(path, at_least)
        if turn is not None:
            photo = photo.transpose(turn)
        if photo.mode.startswith(("I", "F")):
            photo = in_eight_bits(photo, path)
        if photo.has_transparency_data:  # viewers show white behind it
            white = Image.new("RGBA", photo.size, "white")
            photo = Image.alpha_composite(white, photo.convert("RGBA"))
        return photo.convert("RGB"), (width, height)
