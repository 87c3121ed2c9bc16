"""Downloading a file from a server that may throttle, stall or cut the connection."""

import hashlib
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter, Retry
from tqdm import tqdm
from urllib3.exceptions import MaxRetryError

from socrel_kit.util.errors import UserError

# Zenodo throttles clients that do not name themselves. A byte range must not be compressed.
HEADERS = {"User-Agent": "socrel (social relation recognition)", "Accept-Encoding": "identity"}
TIMEOUT = 30  # seconds without a byte
# It waits for as long as a Retry-After header says, and otherwise for 0, 2, 4, 8... seconds.
RETRY = Retry(total=6, connect=2, backoff_factor=1, status_forcelist=(429, 500, 502, 503, 504))


def get(url: str, start: int = 0) -> requests.Response:
    """The response for the bytes from start on. Its body has not been read yet."""
    session = requests.Session()
    for scheme in "http://", "https://":
        session.mount(scheme, HTTPAdapter(max_retries=RETRY))
    headers = HEADERS | ({"Range": f"bytes={start}-"} if start else {})
    return session.get(url, headers=headers, timeout=TIMEOUT, stream=True)


def partial_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.part")


def size_on_disk(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def download(url: str, part: Path, progress: bool) -> None:
    """Append what the file lacks. urllib3 retries a request, but not a body that broke off."""
    retry = RETRY
    while True:
        start = size_on_disk(part)
        with get(url, start) as response:
            if response.status_code == 416:  # there is nothing after start
                return
            response.raise_for_status()
            offset = start if response.status_code == 206 else 0  # a server may ignore the range
            total = offset + int(response.headers.get("Content-Length", 0))
            bar = tqdm(total=total, initial=offset, unit="B", unit_scale=True, disable=not progress)
            try:
                with part.open("ab" if offset else "wb") as file, bar:
                    for chunk in response.iter_content(2**16):
                        bar.update(file.write(chunk))
                return
            except requests.RequestException:
                retry = RETRY if offset and size_on_disk(part) > start else retry.increment()
                retry.sleep()


def has_checksum(path: Path, checksum: str) -> bool:
    algorithm, _, expected = checksum.partition(":")
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest() == expected


def fetch(url: str, checksum: str, path: Path, progress: bool = False) -> Path:
    """A file that is there with this checksum, such as sha256:..., is kept. The path never holds
    half a download: that waits beside it, and the next call resumes it."""
    if path.is_file() and has_checksum(path, checksum):
        return path
    part = partial_path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        download(url, part, progress)
        if not has_checksum(part, checksum):
            part.unlink()
            raise OSError("its checksum is not the expected one")
    except (OSError, MaxRetryError) as error:
        raise UserError(
            f"could not fetch {url}: {str(error)[:200]}\nRun the command again, or download "
            f"the file by hand and save it as {path}."
        ) from None
    return part.replace(path)
