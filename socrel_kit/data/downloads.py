"""Downloading and unpacking: the example photos, the annotations, and PISC from its record."""

import gzip
import io
import os
import shutil
import tarfile
import tomllib
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from platformdirs import user_cache_dir
from tqdm import tqdm

from socrel_kit.util import http
from socrel_kit.util.errors import UserError, note
from socrel_kit.util.files import atomic_write

EXAMPLES = tomllib.loads(Path(__file__).with_name("examples.toml").read_text("utf-8"))
ANNOTATIONS = tomllib.loads(Path(__file__).with_name("annotations.toml").read_text("utf-8"))
RECORD = "https://zenodo.org/api/records/1059155"
PARTS = [f"images-{n:02d}" for n in range(4)]  # of one gzipped tar
UNFINISHED = ".unpacking"  # damage to a part shows only at the end, after every photo is written


def examples_folder() -> Path:
    default = Path(user_cache_dir("socrel"), "examples")
    return Path(os.environ.get("SOCREL_EXAMPLES") or default).expanduser()


def fetch_example(name: str) -> Path:
    example = EXAMPLES[name]
    return http.fetch(example["url"], f"sha256:{example['sha256']}", examples_folder() / name)


def fetch_annotations(dataset: str, root: Path) -> None:
    """A file that is there already is never replaced: it may be the official one, or the user's."""
    for source in ANNOTATIONS[dataset]:
        for name, sha256 in source["files"].items():
            path, checksum = root / name, f"sha256:{sha256}"
            print(name, flush=True)
            if not path.exists():
                http.fetch(f"{source['url']}/{path.name}", checksum, path)
            elif not http.has_checksum(path, checksum):
                note(f"{path} differs from our source, and is kept. Delete it to get that one.")


def path_inside(root: Path, name: str) -> Path:
    typed = PureWindowsPath(name)  # Windows reads both kinds of slash
    if typed.anchor or ".." in typed.parts:
        raise UserError(f"refused to write {name!r}, which would lie outside {root}.")
    return root / name


def check_disk(root: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(root).free):
        raise UserError(
            f"PISC needs {needed / 1e9:.1f} GB more in {root}, which has {free / 1e9:.1f} GB "
            "free. Free some, or name another disk with --root."
        )


def fetch_record(root: Path) -> None:
    """Each file of the record's own list. What an earlier call fetched is kept."""
    try:
        response = http.get(RECORD)
        response.raise_for_status()
        files = [
            (int(x["size"]), path_inside(root, x["key"]), x["links"]["self"], x["checksum"])
            for x in response.json()["files"]
        ]
    except (OSError, KeyError, TypeError) as error:
        raise UserError(f"could not read the list of files at {RECORD} ({error}).") from None
    fetched = [x for _, path, _, _ in files for x in (path, http.partial_path(path))]
    check_disk(root, 2 * sum(size for size, *_ in files) - sum(map(http.size_on_disk, fetched)))
    for _, path, url, checksum in sorted(files):  # the small annotations first
        print(path.name, flush=True)
        http.fetch(url, checksum, path, progress=True)


class Concatenated(io.RawIOBase):
    """Several files read as one, so that joining them needs no room on the disk."""

    def __init__(self, parts: Sequence[Path]) -> None:
        self.files = [part.open("rb") for part in parts]

    def readinto(self, buffer: Any) -> int:
        while self.files and not (count := self.files[0].readinto(buffer)):
            self.files.pop(0).close()
        return count if self.files else 0


def extract(content: Any, root: Path, name: str) -> None:
    path = path_inside(root, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        shutil.copyfileobj(content, file)


def unpack(parts: Sequence[Path], root: Path) -> None:
    """Only plain files are unpacked, because a link could point anywhere."""
    if parts[0].suffix == ".zip":
        with zipfile.ZipFile(parts[0]) as archive:
            for entry in (entry for entry in archive.infolist() if not entry.is_dir()):
                extract(archive.open(entry), root, entry.filename)
        return
    with gzip.open(Concatenated(parts)) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in tqdm(tar, "unpacking", unit="file", leave=False):
            if member.isfile():
                extract(tar.extractfile(member), root, member.name)
        stream.read()  # to its end, where its checksum is


def download_pisc(root: Path) -> None:
    """If all the parts are there already, as after a download by hand, nothing is fetched."""
    root.mkdir(parents=True, exist_ok=True)
    if not all((root / part).is_file() for part in PARTS):
        fetch_record(root)
    (root / UNFINISHED).touch()
    archives = [[x] for x in sorted(root.iterdir()) if x.name.endswith((".zip", ".tar.gz", ".tgz"))]
    archives += filter(None, [sorted(root.glob("images-[0-9][0-9]"))])
    unpacked = sum(x.stat().st_size for x in root.glob("image/*"))
    check_disk(root, sum(x.stat().st_size for parts in archives for x in parts) - unpacked)
    for parts in archives:
        try:
            unpack(parts, root)
        except (EOFError, gzip.BadGzipFile, zlib.error, tarfile.TarError, zipfile.BadZipFile) as e:
            raise UserError(
                f"{', '.join(x.name for x in parts)} in {root} do not unpack ({e}). Delete one "
                "of them and run the command again: it then checks every file against the record."
            ) from None
    (root / UNFINISHED).unlink()
