"""Finding files, reading text, and writing files so that none is ever left half-written."""

import csv
import json
import os
import re
import unicodedata
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes
from platformdirs import user_cache_dir

from socrel_kit.util.errors import UserError

# Nearly any bytes decode as Windows-1252. This finds what western European text does not hold.
NOT_WESTERN = re.compile(
    r"[^\x00-\x7fà-ïñ-öø-üßœ\xa0‘’“”–—…«»¡¿€£°]"  # another letter or sign
    r"|[a-z][¡¿£‘“][a-z]|(?<![\w ])[’”–—…][a-z]"  # a sign in the wrong place
    r"|(?!ç[ãõ]|éé|ää|öö|[öü]ß)[ß-ü]{2}"  # accented letters in a row
)
# Hidden folders, and those in which a NAS or a system keeps thumbnails or deleted files.
SYSTEM_FOLDER = re.compile(
    r"\..*|__MACOSX|@(eaDir|__thumb|Recycle|Recently-Snapshot|Transcode|sharebin|tmp)"
    r"|#(recycle|snapshot)|\$RECYCLE\.BIN|RECYCLER|System Volume Information|.*\.lrdata",
    re.IGNORECASE,
)
TRAINED = Path(__file__).parents[1] / "trained"  # the models that come with the project
DEFAULT_MODEL = TRAINED / "socrel-pisc"  # a path, so never a folder of that name in the current one
CREATOR_TAG = "Drawn by socrel"  # in the metadata of every picture that the project saves


def normalise_text(text: str) -> str:
    """What two spellings share if they differ only in case, spacing or how accents are stored."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def cache_folder() -> Path:
    return Path(os.environ.get("SOCREL_CACHE") or user_cache_dir("socrel")).expanduser()


def files_below(root: Path, depth: float = 4) -> tuple[list[str], list[str]]:
    """The files down to this many folders below root, and the paths that were skipped: hidden
    ones, a system's own, and folders that are too deep, unreadable or visited before."""
    found: list[str] = []
    skipped: list[str] = []
    visited = set()
    walk = os.walk(root, followlinks=True, onerror=lambda error: skipped.append(error.filename))
    for folder, folders, names in walk:
        inside = Path(folder).relative_to(root)
        hidden = SYSTEM_FOLDER.fullmatch(inside.name)
        if hidden or len(inside.parts) > depth or os.path.realpath(folder) in visited:
            skipped.append(folder)
            folders.clear()
            continue
        visited.add(os.path.realpath(folder))
        folders.sort()
        for name in sorted(names):
            (skipped if name.startswith(".") else found).append(os.path.join(folder, name))
    return found, skipped


def read_text(path: Path) -> str:
    best = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    if best is None or (best.encoding == "cp1252" and NOT_WESTERN.search(str(best).lower())):
        raise UserError(
            f"{path}: its encoding is not clear, or it is not text. Save it as UTF-8; in a "
            'spreadsheet, choose "CSV UTF-8".'
        )
    return str(best)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Write to the path given here; it replaces the real one only once it is whole."""
    temporary = path.with_name(f".{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n")


def escape_formula(cell: Any) -> Any:
    """A spreadsheet would run text that begins like a formula; an apostrophe stops that."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


def write_csv(path: Path, rows: Iterable[Iterable[Any]], encoding: str = "utf-8") -> None:
    with (
        atomic_write(path) as temporary,
        temporary.open("w", newline="", encoding=encoding) as file,
    ):
        csv.writer(file).writerows(map(escape_formula, row) for row in rows)


def is_occupied(folder: Path) -> bool:
    return folder.is_file() or any(not file.name.startswith(".") for file in folder.glob("*"))


def is_our_drawing(path: Path) -> bool:
    """The tag is near the start of a PNG, a JPEG or an SVG, and near the end of a PDF."""
    with path.open("rb") as file:
        start = file.read(4096)
        file.seek(max(0, path.stat().st_size - 65536))
        return CREATOR_TAG.encode() in start + (file.read() if start.startswith(b"%PDF") else b"")


def check_may_draw(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf", ".svg"):
        raise UserError(f"cannot draw to {path}: name a .png, .jpg, .pdf or .svg file.")
    if path.exists() and not (path.is_file() and is_our_drawing(path)):
        raise UserError(f"{path} exists, and socrel did not draw it. Draw to another file.")


def check_may_replace(picture: Path, others: Iterable[str]) -> None:
    """Files that we write beside a picture are ours only if that picture is there, and is ours."""
    check_may_draw(picture)
    for path in map(picture.with_name, others):
        if path.exists() and not picture.exists():
            raise UserError(f"{path} exists, and socrel did not write it. Choose another --out.")
