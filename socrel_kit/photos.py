"""A photo's file, as cameras and editors save it -> upright RGB pixels."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps

from socrel_kit.errors import UserError

pillow_heif.register_heif_opener()

PHOTO_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff",
    ".heic", ".heif", ".hif", ".avif", ".jp2", ".ppm", ".pgm",
}  # fmt: skip
MAX_PIXELS = 80_000_000

Size = tuple[int, int]  # width, height


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """The photo with only its header read, so that an oversized one is refused at once."""
    too_large = f"{path}: over the limit of {MAX_PIXELS // 10**6} megapixels. Shrink the photo."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            photo = Image.open(path)
        with photo:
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


def is_sideways(photo: Image.Image) -> bool:
    tag = photo.getexif().get(ExifTags.Base.Orientation)
    return tag in (5, 6, 7, 8) and photo.format != "TIFF"  # Pillow turns a TIFF by itself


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


def read_photo(
    path: Path, frame: Size | None = None, at_least: int = MAX_PIXELS
) -> tuple[Image.Image, Size]:
    """The photo in RGB, upright, and its full size as a viewer shows it.

    A large JPEG is decoded at a smaller size if its sides stay at_least so long.
    """
    with opened(path) as photo:
        width, height = upright_size(photo)
        if at_least < min(width, height):
            photo.draft(None, (at_least, at_least))
        # An annotated frame outranks the EXIF tag: turn the photo only if that makes it fit.
        if frame is None or (is_sideways(photo) and (width - height) * (frame[0] - frame[1]) > 0):
            ImageOps.exif_transpose(photo, in_place=True)
        if photo.mode.startswith(("I", "F")):
            photo = in_eight_bits(photo, path)
        if photo.has_transparency_data:  # viewers show white behind it
            white = Image.new("RGBA", photo.size, "white")
            photo = Image.alpha_composite(white, photo.convert("RGBA"))
        return photo.convert("RGB"), (width, height)
