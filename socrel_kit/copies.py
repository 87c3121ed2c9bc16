"""Knowing a photo by its content: the same file, or the same picture saved again.

A signature is the strength of each coarse wave in the grey picture. Size, format and quality hardly
move it, and turning or mirroring not at all. It leaves out the waves' signs, so a run can keep it
without keeping a thumbnail.
"""

import base64
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from socrel_kit import photos
from socrel_kit.errors import UserError
from socrel_kit.files import cache_folder, write_json
from socrel_kit.fingerprints import Fingerprint
from socrel_kit.scenes import Identity, Scene

SIDE, WAVES = 16, 12  # of the grey thumbnail, and how many of its waves count each way


def signature(photo: Image.Image) -> str:
    """Scaled so that the distance between two is about their mean difference in grey levels."""
    grey = np.asarray(photo.convert("F").resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    cosines = np.cos(np.pi * np.arange(WAVES)[:, None] * (np.arange(SIDE) + 0.5) / SIDE)
    cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)  # the discrete cosine transform
    waves = np.abs(cosines @ grey @ cosines.T) / SIDE
    # A quarter turn swaps the waves across with those down, so keep the stronger and the weaker.
    waves = np.triu(np.maximum(waves, waves.T)) + np.tril(np.minimum(waves, waves.T), -1)
    return base64.b64encode(waves.astype("<f2").tobytes()).decode()


def identity_of(scene: Scene) -> Identity:
    if isinstance(scene.source, Path):
        photo, size = photos.read_photo(scene.source, at_least=128)
        content = scene.source.read_bytes()
    else:
        photo = scene.source()
        size, content = photo.size, photo.tobytes()
    return Identity(hashlib.sha256(content).hexdigest()[:16], signature(photo), size)


def index_file() -> Path:
    """Where identities are remembered. Its name changes with the code that works them out."""
    return cache_folder() / f"photos-{Fingerprint([identity_of]).hash()}.json"


def stamp(path: Path) -> str:
    """Changes whenever the file does, even if its date is set back."""
    s = path.stat()
    facts = os.path.abspath(path), s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def identify(scenes: Sequence[Scene], remember: bool = True) -> list[str]:
    """Give each scene whose photo is there its identity. Returns what could not be read."""
    scenes = [scene for scene in scenes if scene.identity is None and not scene.missing]
    known: dict[str | None, list] = {}
    new = {}
    with suppress(OSError, ValueError):  # absent or damaged: work it out again
        known = json.loads(index_file().read_bytes()) if scenes else {}

    def look_at(scene: Scene) -> str | None:
        key = stamp(scene.source) if isinstance(scene.source, Path) else None
        if key in known:
            digest, signed, size = known[key]
            scene.identity = Identity(digest, signed, tuple(size))
            return None
        try:
            scene.identity = identity_of(scene)
        except UserError as error:
            return f"{scene.origins[0]}: {error}" if scene.origins else str(error)
        if key:
            new[key] = astuple(scene.identity)
        return None

    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        problems = [problem for problem in pool.map(look_at, scenes) if problem]
    if new and remember:
        with suppress(OSError):  # a full disk costs only time
            cache_folder().mkdir(parents=True, exist_ok=True)
            write_json(index_file(), known | new)
    return problems


def alike(
    ours: Sequence[str], theirs: Sequence[str], levels: float = 6
) -> Iterator[tuple[int, int]]:
    """The signatures (a, b) that differ by under so many grey levels, or fewer if a is dim."""

    def numbers(signatures: Sequence[str]) -> np.ndarray:
        values = np.frombuffer(b"".join(map(base64.b64decode, signatures)), "<f2")
        return values.reshape(-1, WAVES**2).astype(float)

    a, b = numbers(ours), numbers(theirs)
    limit = (0.3 * np.linalg.norm(a[:, 1:], axis=1)).clip(0.01, levels)
    order = a[:, 0].argsort()  # by brightness, so that a few at a time meet only their equals
    for start in range(0, len(a), 256):
        some = order[start : start + 256]
        near = np.flatnonzero((b[:, 0] > a[some[0], 0] - 6) & (b[:, 0] < a[some[-1], 0] + 6))
        x, y = a[some], b[near]
        squared = (x * x).sum(1)[:, None] - 2 * x @ y.T + (y * y).sum(1)
        rows, columns = np.nonzero(squared <= limit[some, None] ** 2)
        yield from zip(some[rows].tolist(), near[columns].tolist())


def thumbnail(scene: Scene) -> np.ndarray:
    """(24, 24, 3): brightness, then two channels of colour that are 128 for grey."""
    small = scene.open(at_least=128)[0].resize((24, 24), Image.Resampling.BILINEAR)
    return np.asarray(small.convert("YCbCr"), dtype=np.int16)


def same_picture(a: np.ndarray, b: np.ndarray) -> bool:
    """No spot of the two thumbnails differs much. Two frames of one scene do, where people move."""
    if any(np.abs(x[..., 1:] - 128).max() <= 3 for x in (a, b)):  # a grey copy of a colour photo
        a, b = a[..., :1], b[..., :1]
    turns = [np.rot90(x, quarters) for x in (b, b[::-1]) for quarters in range(4)]
    error = min((np.abs(a - x) for x in turns), key=np.sum)
    # Formats keep colour more coarsely than brightness, so one spot of it may be further off.
    allowed = min(28, 1.4 * a[..., 0].std())  # in a dim picture, all differences are small
    return error[..., 0].max() <= allowed and error.max() <= 50 and error.mean() <= 7


def groups_of_copies(scenes: Sequence[Scene]) -> list[list[Scene]]:
    """The scenes, those of one photo together. One that has no identity stands alone."""
    known = [(n, scene.identity) for n, scene in enumerate(scenes) if scene.identity]
    signatures = [identity.signature for _, identity in known]
    small = cache(lambda n: thumbnail(scenes[n]))
    group_of = [[n] for n in range(len(scenes))]
    for first, second in alike(signatures, signatures):
        (a, one), (b, other) = known[first], known[second]
        if group_of[a] is group_of[b]:
            continue
        if one.digest == other.digest or same_picture(small(a), small(b)):
            joined = sorted(group_of[a] + group_of[b])
            for n in joined:
                group_of[n] = joined
    return [[scenes[n] for n in group] for first, group in enumerate(group_of) if group[0] == first]
