"""The photos in a user's folder."""

import math
import os
from pathlib import Path

from socrel_kit.errors import UserError, note
from socrel_kit.files import files_below, is_our_drawing
from socrel_kit.photos import PHOTO_SUFFIXES


def photos_below(folder: Path) -> list[Path]:
    """The photos in a folder and its subfolders. Whatever else is there is named in a note."""
    if not folder.is_dir():
        raise UserError(f"{folder}: no such folder.")
    files, hidden = files_below(folder, depth=math.inf)
    photos = []
    skipped = {"hidden or unreadable": hidden, "not a photo by its name": [], "drawn by socrel": []}
    for file in map(Path, files):
        if file.suffix.lower() not in PHOTO_SUFFIXES:
            skipped["not a photo by its name"].append(str(file))
        elif os.access(file, os.R_OK) and is_our_drawing(file):
            skipped["drawn by socrel"].append(str(file))
        else:
            photos.append(file)
    for reason, paths in skipped.items():
        if paths:
            names = [os.path.relpath(path, folder) for path in paths[:20]]
            more = ", ..." if len(paths) > 20 else ""
            note(f"skipped {len(paths)}, {reason}: {', '.join(names)}{more}")
    if not photos:
        raise UserError(f"{folder} holds no photo ({' '.join(sorted(PHOTO_SUFFIXES))}).")
    return photos
