"""Recognising a photo by its content.

A duplicate is the same picture saved again: in another format or size, grey, rotated or flipped. A
perceptual hash, its signature, finds candidates, and thumbnails confirm them. A near-duplicate
is another frame of a burst, a crop or an edit, and is found by its ResNet-18 embedding.
"""

import base64
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from socrel_kit.data.photos import read_photo
from socrel_kit.data.scenes import Identity, Scene
from socrel_kit.util.errors import UserError, downloading
from socrel_kit.util.files import cache_folder, write_json
from socrel_kit.util.hashing import code_hash, digest

BACKBONE = "resnet18.a1_in1k"
MIN_COSINE = 0.9  # between the embeddings of near-duplicates


def to_text(values: np.ndarray) -> str:
    return base64.b64encode(values.astype("<f2").tobytes()).decode()


def from_text(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<f2")


def perceptual_hash(photo: Image.Image) -> str:
    """The magnitudes of the 12 x 12 lowest frequencies of the discrete cosine transform (DCT). With
    no signs, a run can store them without storing a thumbnail. The distance between two hashes is
    about the photos' mean difference in grey levels."""
    grey = np.asarray(photo.convert("F").resize((16, 16), Image.Resampling.BILINEAR))
    basis = np.cos(np.pi * np.arange(12)[:, None] * (np.arange(16) + 0.5) / 16)
    basis /= np.linalg.norm(basis, axis=1, keepdims=True)
    dct = np.abs(basis @ grey @ basis.T) / 16
    # A rotation by 90 degrees transposes the DCT, so keep the larger and the smaller of each pair.
    return to_text(np.triu(np.maximum(dct, dct.T)) + np.tril(np.minimum(dct, dct.T), -1))


def compute_identities(scenes: Sequence[Scene]) -> list[Identity | str]:
    """For a photo that cannot be read, the error message."""

    def compute(scene: Scene) -> Identity | str:
        try:
            if isinstance(scene.source, Path):
                photo, size = read_photo(scene.source, min_edge=128)
                content = scene.source.read_bytes()
            else:
                photo = scene.source()
                size, content = photo.size, photo.tobytes()
        except UserError as error:
            return f"{scene.origins[0]}: {error}" if scene.origins else str(error)
        return Identity(hashlib.sha256(content).hexdigest()[:16], perceptual_hash(photo), size)

    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        return list(pool.map(compute, scenes))


def compute_embeddings(scenes: Sequence[Scene]) -> list[list[str]]:
    import timm  # slow to import, and not needed once the embeddings are cached
    import torch

    with downloading(f"the backbone {BACKBONE}"), torch.random.fork_rng([]):
        net: Any = timm.create_model(BACKBONE, pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(net.pretrained_cfg[key]) for key in ("mean", "std"))
    embeddings = []
    for start in range(0, len(scenes), 16):
        photos = [scene.open(160)[0].resize((160, 160)) for scene in scenes[start : start + 16]]
        pixels = (torch.from_numpy(np.array(photos)) / 255 - mean) / std  # (B, 160, 160, 3)
        with torch.no_grad():
            embeddings += list(torch.nn.functional.normalize(net(pixels.permute(0, 3, 1, 2))))
    return [[to_text(x.numpy())] for x in embeddings]


def cached_by_file(
    compute: Callable[[Sequence[Scene]], list], scenes: list[Scene], store: bool
) -> list:
    """compute(scenes), but only for the files that have changed. Error messages are not stored."""

    def key_of(scene: Scene) -> str | int:
        if not isinstance(scene.source, Path):
            return id(scene)
        s = scene.source.stat()  # its ctime changes even if its date is set back
        stamp = scene.source.absolute(), s.st_ino, s.st_size, s.st_mtime, s.st_ctime_ns
        return digest(stamp)[:16]

    path = cache_folder() / f"photos-{code_hash([compute, read_photo])}.json"
    known: dict[str | int, Any] = {}
    with suppress(OSError, ValueError):  # absent or damaged, so it will be computed again
        known = json.loads(path.read_bytes()) if scenes else {}
    keys = list(map(key_of, scenes))
    if misses := {key: scene for key, scene in zip(keys, scenes) if key not in known}:
        known |= zip(misses, compute(list(misses.values())))
    if store and any(isinstance(key, str) for key in misses):
        with suppress(OSError):  # a full disk costs only time
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(
                path, {k: x for k, x in known.items() if type(k) is str and type(x) is not str}
            )
    return [known[key] for key in keys]


def identify(scenes: Iterable[Scene], use_cache: bool = True) -> list[str]:
    """Give each scene whose photo is there its identity. Returns what could not be read."""
    new = [scene for scene in scenes if scene.identity is None and not scene.missing]
    results = cached_by_file(compute_identities, new, use_cache)
    for scene, result in zip(new, results):
        if not isinstance(result, str):
            scene.identity = Identity(result[0], result[1], tuple(result[2]))
    return [result for result in results if isinstance(result, str)]


def add_embeddings(scenes: Iterable[Scene], use_cache: bool = True) -> None:
    new = [scene for scene in scenes if scene.identity and scene.embedding is None]
    for scene, [text] in zip(new, cached_by_file(compute_embeddings, new, use_cache)):
        scene.embedding = from_text(text)


def close_signatures(
    ours: Sequence[str], theirs: Sequence[str], grey_levels: float = 6
) -> Iterator[tuple[int, int]]:
    """The indices of the signatures that differ by at most so much, or by less if ours is dim."""
    a, b = (np.array([*map(from_text, x)], float).reshape(-1, 144) for x in (ours, theirs))
    limit = (0.3 * np.linalg.norm(a[:, 1:], axis=1)).clip(0.01, grey_levels)
    order = a[:, 0].argsort()  # by brightness, so that a chunk meets only photos as bright as it
    for start in range(0, len(a), 256):
        chunk = order[start : start + 256]
        near = np.flatnonzero((b[:, 0] > a[chunk[0], 0] - 6) & (b[:, 0] < a[chunk[-1], 0] + 6))
        x, y = a[chunk], b[near]
        squared_distance = (x * x).sum(1)[:, None] - 2 * x @ y.T + (y * y).sum(1)
        rows, columns = np.nonzero(squared_distance <= limit[chunk, None] ** 2)
        yield from zip(chunk[rows].tolist(), near[columns].tolist())


def thumbnail(scene: Scene) -> np.ndarray:
    """(24, 24, 3) in YCbCr: brightness, then two channels of colour that are 128 for grey."""
    small = scene.open(min_edge=128)[0].resize((24, 24), Image.Resampling.BILINEAR)
    return np.asarray(small.convert("YCbCr"), dtype=np.int16)


def same_picture(a: np.ndarray, b: np.ndarray) -> bool:
    """No pixel of two thumbnails differs much. In two frames of a camera, those with people do."""
    if any(np.abs(x[..., 1:] - 128).max() <= 3 for x in (a, b)):  # a grey copy of a colour photo
        a, b = a[..., :1], b[..., :1]
    orientations = [np.rot90(x, quarters) for x in (b, b[::-1]) for quarters in range(4)]
    error = min((np.abs(a - x) for x in orientations), key=np.sum)
    allowed = min(28, 1.4 * a[..., 0].std())  # in a dim picture, all differences are small
    # Formats subsample colour, so it may be further off than brightness.
    return error[..., 0].max() <= allowed and error.max() <= 50 and error.mean() <= 7


def near_duplicates(a: Sequence[Scene], b: Sequence[Scene], min_cosine: float) -> Iterator:
    """For each scene of a, which scenes of b are its near-duplicates: (len(b),) booleans."""

    def stack(scenes: Sequence[Scene]) -> np.ndarray:
        rows = [np.zeros(512) if x.embedding is None else x.embedding for x in scenes]
        return np.array(rows, np.float32).reshape(-1, 512)

    others = stack(b)
    for start in range(0, len(a), 256):  # all the cosines at once could fill the memory
        yield from stack(a[start : start + 256]) @ others.T > min_cosine


def group_ids(scenes: Sequence[Scene], min_cosine: float | None = None) -> np.ndarray:
    """For each scene, the index of the first one that a chain of duplicates connects it to. Given
    min_cosine, near-duplicates connect too."""
    group = np.arange(len(scenes))

    def connect(indices: Any) -> None:
        if len(groups := np.unique(group[indices])) > 1:
            group[np.isin(group, groups)] = groups[0]

    for matches in near_duplicates(scenes, scenes, min_cosine) if min_cosine else []:
        connect(matches)
    known = [(n, scene.identity) for n, scene in enumerate(scenes) if scene.identity]
    signatures = [identity.signature for _, identity in known]
    small = cache(lambda n: thumbnail(scenes[n]))
    for first, second in close_signatures(signatures, signatures):
        (a, one), (b, other) = known[first], known[second]
        if group[a] != group[b] and (
            one.digest == other.digest or same_picture(small(a), small(b))
        ):
            connect([a, b])
    return group


def group_duplicates(scenes: Sequence[Scene], min_cosine: float | None = None) -> list[list[Scene]]:
    groups: dict[int, list[Scene]] = {}
    for group, scene in zip(group_ids(scenes, min_cosine).tolist(), scenes):
        groups.setdefault(group, []).append(scene)
    return list(groups.values())
