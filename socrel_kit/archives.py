"""PISC from its Zenodo record: fetching the record's files, and unpacking them."""

import gzip
import io
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import IO, Any

import requests
from tqdm import tqdm

from socrel_kit.errors import UserError
from socrel_kit.fetching import fetch
from socrel_kit.files import atomically

RECORD = "https://zenodo.org/api/records/1059155"
PARTS = [f"images-{n:02d}" for n in range(4)]  # of one gzipped tar
UNFINISHED = ".unpacking"


def inside(root: Path, name: str) -> Path:
    """Where a file of this name belongs. A name that would lead out of the folder is refused."""
    typed, path = PureWindowsPath(name), root / name  # Windows reads both kinds of slash
    if typed.anchor or ".." in typed.parts:
        raise UserError(f"refused to write {name!r}, which would lie outside {root}.")
    return path


def check_room(root: Path, need: int) -> None:
    free = shutil.disk_usage(root).free
    if need > free:
        raise UserError(
            f"PISC needs {need / 1e9:.1f} GB more in {root}, and the disk has {free / 1e9:.1f} GB "
            "free. Free some, or name another disk with --root."
        )


def fetch_record(root: Path) -> None:
    """Each file of the record's own list. Those that an earlier call finished are kept."""
    try:
        response = requests.get(RECORD, timeout=60)
        response.raise_for_status()
        files = [
            (int(x["size"]), inside(root, x["key"]), x["links"]["self"], x["checksum"])
            for x in response.json()["files"]
        ]
    except (OSError, KeyError, TypeError) as error:
        raise UserError(f"could not read the list of files at {RECORD} ({error}).") from None
    to_fetch = sum(size for size, path, _, _ in files if not path.exists())
    check_room(root, to_fetch + sum(size for size, _, _, _ in files))  # and as much again, unpacked
    for _, path, address, checksum in sorted(files):  # small ones first: they are soonest of use
        print(path.name, flush=True)
        fetch(address, checksum, path)


class Joined(io.RawIOBase):
    """Several files read as one, so that joining them needs no room on the disk."""

    def __init__(self, parts: Sequence[Path], bar: tqdm) -> None:
        self.parts = list(parts)
        self.offset = 0
        self.bar = bar

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while self.parts:
            with self.parts[0].open("rb") as file:
                file.seek(self.offset)
                count = file.readinto(buffer)
            self.offset += count
            self.bar.update(count)
            if count:
                return count
            self.parts.pop(0)
            self.offset = 0
        return 0


def extract(content: IO[bytes] | None, path: Path) -> None:
    assert content is not None
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomically(path) as draft, draft.open("wb") as file:
        shutil.copyfileobj(content, file)


def unpack_tar(parts: Sequence[Path], root: Path) -> None:
    """Only plain files are unpacked: a link could point anywhere."""
    total = sum(part.stat().st_size for part in parts)
    with tqdm(desc="unpacking", total=total, unit="B", unit_scale=True, leave=False) as bar:
        stream = gzip.GzipFile(fileobj=io.BufferedReader(Joined(parts, bar), 2**20))
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            for member in archive:
                if member.isfile():
                    extract(archive.extractfile(member), inside(root, member.name))
        stream.read()  # to its end, where its checksum is


def unpack_zip(path: Path, root: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                extract(archive.open(member), inside(root, member.filename))


def unpack(root: Path) -> None:
    """The photos' parts, and any other archive beside them."""
    parts = sorted(root.glob("images-[0-9][0-9]"))
    archives = [[x] for x in sorted(root.iterdir()) if x.name.endswith((".zip", ".tar.gz", ".tgz"))]
    if parts:
        archives.append(parts)
    unpacked = sum(x.stat().st_size for x in root.glob("image/*"))
    check_room(root, sum(x.stat().st_size for files in archives for x in files) - unpacked)
    for files in archives:
        try:
            if files[0].suffix == ".zip":
                unpack_zip(files[0], root)
            else:
                unpack_tar(files, root)
        except (
            EOFError,
            gzip.BadGzipFile,
            zlib.error,
            tarfile.TarError,
            zipfile.BadZipFile,
        ) as error:
            names = ", ".join(x.name for x in files)
            raise UserError(
                f"{names} in {root} cannot be unpacked ({error}). Delete one of them and run the "
                "command again: it then checks every file against the record."
            ) from None


def get_pisc(root: Path) -> None:
    """If all the parts are there already, as after a download by hand, nothing is fetched."""
    root.mkdir(parents=True, exist_ok=True)
    if not all((root / part).is_file() for part in PARTS):
        fetch_record(root)
    (root / UNFINISHED).touch()
    unpack(root)
    (root / UNFINISHED).unlink()


def is_half_unpacked(root: Path) -> bool:
    """Damage to a part shows only at the archive's end, after every photo has been written."""
    return (root / UNFINISHED).exists()
