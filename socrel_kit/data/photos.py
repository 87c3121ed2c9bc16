"""A photo's file, as cameras and editors save it -> upright RGB pixels."""

import io
import math
import os
import struct
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image

from socrel_kit.util.errors import UserError, note
from socrel_kit.util.files import files_below, is_our_drawing

PHOTO_SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff",
    ".heic", ".heif", ".hif", ".avif", ".jp2", ".ppm", ".pgm",
}  # fmt: skip
# What turns a photo upright, for each value of its EXIF orientation tag.
TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM, 5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270, 7: Image.Transpose.TRANSVERSE, 8: Image.Transpose.ROTATE_90,
}  # fmt: skip
MAX_PIXELS = 250_000_000
LARGE_PIXELS = 80_000_000  # a photo of more is reduced to at most 4096 x 4096 pixels in area
LARGE_LOCK = threading.Lock()  # only a JPEG can be decoded small, so decode one at a time

Size = tuple[int, int]  # width, height

pillow_heif.register_heif_opener()
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
if Image.MAX_IMAGE_PIXELS:  # Pillow refuses twice this many, which is less than a phone takes
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)


@contextmanager
def open_photo(path: Path) -> Iterator[Image.Image]:
    """The photo with only its header read, so that an oversized one is refused at once."""
    try:
        with Image.open(path) as photo:
            if photo.width * photo.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield photo
    except Image.DecompressionBombError:
        limit = MAX_PIXELS // 10**6
        raise UserError(f"{path}: over the limit of {limit} megapixels. Shrink it.") from None
    except FileNotFoundError:
        raise UserError(f"{path}: no such photo.") from None
    except (
        OSError,
        SyntaxError,
        EOFError,
        ValueError,
        RuntimeError,
    ) as error:  # as decoders differ
        raise UserError(f"{path}: truncated or not a photo ({error}). Replace it.") from None


def orientation(photo: Image.Image) -> int:
    """As in a viewer, a tag that cannot be read leaves the photo as it is stored."""
    with suppress(SyntaxError, ValueError, TypeError, struct.error):
        tag = photo.getexif().get(ExifTags.Base.Orientation)
        if tag in TRANSPOSES and photo.format != "TIFF":  # Pillow turns a TIFF by itself
            return int(tag)
    return 1


def upright_size(photo: Image.Image) -> Size:
    return (photo.height, photo.width) if orientation(photo) >= 5 else photo.size


def decode(photo: Image.Image, min_edge: int) -> Image.Image:
    """A JPEG is decoded at a smaller size if both its edges stay at least min_edge long."""
    is_large = photo.width * photo.height > LARGE_PIXELS
    min_edge = min(min_edge, 2048) if is_large else min_edge
    if min_edge < min(photo.size):
        photo.draft(None, (min_edge, min_edge))
    with LARGE_LOCK if is_large else nullcontext():
        photo.load()
        if is_large:
            factor = math.sqrt(photo.width * photo.height) / 4096
            size = photo.width / factor, photo.height / factor
            photo.thumbnail(size, Image.Resampling.BOX, reducing_gap=None)
    return photo


def decode_unterminated_jpeg(path: Path, min_edge: int) -> Image.Image:
    """Some cameras leave out a JPEG's end marker. Bytes put before that marker change the picture
    only if some of its pixels are missing too."""
    contents = [path.read_bytes() + padding + b"\xff\xd9" for padding in (b"", b"\x5a" * 4096)]
    plain, padded = (decode(Image.open(io.BytesIO(x)), min_edge) for x in contents)
    if plain.tobytes() != padded.tobytes():
        raise OSError("part of the picture is missing")
    return plain


def to_8_bits(values: np.ndarray, name: object) -> Image.Image:
    """Other types of number do not say which value is white, so their range decides."""
    low, high = values.min(), values.max() or 1
    whites = [x for x in (1, 255, 4095, 65535) if -0.1 * x <= low and x / 17 < high <= 1.2 * x]
    if not whites:
        raise UserError(
            f"{name}: its values run from {low:g} to {high:g}, so it is not clear which is "
            "white. Save it with 8 bits a channel."
        )
    return Image.fromarray((255 * values / whites[0]).clip(0, 255).round().astype(np.uint8))


def to_rgb(photo: Image.Image, name: object) -> Image.Image:
    if photo.mode.startswith(("I", "F")):
        photo = to_8_bits(np.asarray(photo, dtype=np.float32), name)
    if photo.has_transparency_data:  # viewers show white behind it
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo.convert("RGB")


def read_photo(
    path: Path, annotated_size: Size | None = None, min_edge: int = MAX_PIXELS
) -> tuple[Image.Image, Size]:
    """The photo in RGB, upright and perhaps reduced, and its full size as a viewer shows it."""
    with open_photo(path) as photo:
        (width, height), tag = upright_size(photo), orientation(photo)
        try:
            photo = decode(photo, min_edge)
        except OSError:
            if photo.format not in ("JPEG", "MPO"):
                raise
            photo = decode_unterminated_jpeg(path, min_edge)
    if annotated_size:  # it outranks the EXIF tag, so turn the photo only if that makes it fit
        fits = tag >= 5 and (width - height) * (annotated_size[0] - annotated_size[1]) > 0
        tag = tag if fits else 1
    return to_rgb(photo.transpose(TRANSPOSES[tag]) if tag > 1 else photo, path), (width, height)


def from_memory(image: Image.Image | np.ndarray) -> Image.Image:
    """A PIL image, or an array or a tensor of pixels -> an upright RGB copy."""
    if not isinstance(image, Image.Image):
        values, channels = np.asarray(image), (1, 3, 4)
        if values.ndim == 3 and values.shape[0] in channels and values.shape[2] not in channels:
            values = values.transpose(1, 2, 0)  # PyTorch's order
        is_photo = values.ndim == 2 or (values.ndim == 3 and values.shape[2] in channels)
        if not (is_photo and values.size and values.dtype.kind in "uif"):
            raise UserError(
                f"a photo is a path, a PIL image, or an array of shape (height, width, 3); this is "
                f"of type {type(image).__name__} and shape {values.shape}. Give several as a list."
            )
        values = values[..., 0] if values.shape[2:] == (1,) else values
        is_8_bit = values.dtype == np.uint8
        image = Image.fromarray(values) if is_8_bit else to_8_bits(values.astype("f4"), "the array")
    if image.width * image.height > MAX_PIXELS:
        raise UserError(f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels.")
    tag = orientation(image)
    return to_rgb(image.transpose(TRANSPOSES[tag]) if tag > 1 else image, "the image")


def note_skipped(paths: Sequence[str], reason: str, folder: Path) -> None:
    if paths:
        names = ", ".join(path.removeprefix(f"{folder}{os.sep}") for path in paths[:20])
        note(f"skipped {len(paths)}, {reason}: {names}{', ...' if len(paths) > 20 else ''}")


def only_photos(files: Sequence[str], folder: Path) -> list[Path]:
    """The photos among some files. The others are named in a note, by their paths from folder."""
    photos, others, drawings = [], [], []
    for file in files:
        if Path(file).suffix.lower() not in PHOTO_SUFFIXES:
            others.append(file)
        elif os.access(file, os.R_OK) and is_our_drawing(Path(file)):
            drawings.append(file)
        else:
            photos.append(Path(file))
    note_skipped(others, "not a photo by its name", folder)
    note_skipped(drawings, "drawn by socrel", folder)
    return photos


def photos_below(folder: Path) -> list[Path]:
    """The photos in a folder and its subfolders. Whatever else is there is named in a note."""
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder.")
    files, hidden = files_below(folder, depth=math.inf)
    note_skipped(hidden, "hidden or unreadable", folder)
    if not (photos := only_photos(files, folder)):
        raise UserError(f"{folder} holds no photo ({' '.join(sorted(PHOTO_SUFFIXES))}).")
    return photos
