"""Near-duplicates: the frames of a burst, and crops or other edits of one photo.

They are found by the cosine between the photos' ResNet-18 embeddings.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from zipfile import BadZipFile

import numpy as np

from socrel_kit.errors import downloading
from socrel_kit.files import atomically, cache_folder
from socrel_kit.fingerprints import Fingerprint
from socrel_kit.scenes import Scene

BACKBONE = "resnet18.a1_in1k"
SIZE = 160  # pixels on each side
THRESHOLD = 0.9


def embed(scenes: Sequence[Scene]) -> np.ndarray:
    """(photos, 512), each of length 1."""
    import timm  # slow to import, and not needed once the embeddings are cached
    import torch

    with downloading(f"the backbone {BACKBONE}"), torch.random.fork_rng([]):
        net = timm.create_model(BACKBONE, pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(timm.data.resolve_data_config(model=net)[x]) for x in ("mean", "std"))
    embeddings = []
    for start in range(0, len(scenes), 16):
        photos = [x.open(at_least=SIZE)[0].resize((SIZE, SIZE)) for x in scenes[start : start + 16]]
        pixels = (torch.from_numpy(np.array(photos)) / 255 - mean) / std  # (B, SIZE, SIZE, 3)
        with torch.no_grad():
            embeddings.append(net(pixels.permute(0, 3, 1, 2)))
    return torch.nn.functional.normalize(torch.cat(embeddings)).half().numpy()


def add_embeddings(scenes: Sequence[Scene], use_cache: bool = True) -> None:
    """Give each identified scene its embedding. The cache keeps them by the file's hash."""
    needed = [(x, x.identity.digest) for x in scenes if x.identity and x.embedding is None]
    path = cache_folder() / f"embeddings-{Fingerprint([embed, Scene]).hash()}.npz"
    known: dict[str, np.ndarray] = {}
    with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(path) as stored:
        known = dict(zip(stored["digests"].tolist(), stored["embeddings"]))
    if new := {digest: scene for scene, digest in needed if digest not in known}:
        known |= zip(new, embed(list(new.values())))
    if new and use_cache:
        with suppress(OSError), atomically(path) as draft:  # a full disk costs only time
            np.savez(draft, digests=list(known), embeddings=list(known.values()))
    for scene, digest in needed:
        scene.embedding = known[digest]


def similar(a: Sequence[Scene], b: Sequence[Scene], threshold: float) -> Iterator[np.ndarray]:
    """For each scene of a, which scenes of b are its near-duplicates: (len(b),) booleans."""

    def stack(scenes: Sequence[Scene]) -> np.ndarray:
        rows = [np.zeros(512) if x.embedding is None else x.embedding for x in scenes]
        return np.array(rows, np.float32).reshape(-1, 512)

    others = stack(b)
    for start in range(0, len(a), 256):  # all the cosines at once could fill the memory
        yield from stack(a[start : start + 256]) @ others.T > threshold


def merge_similar(groups: Sequence[list[Scene]], threshold: float) -> list[list[Scene]]:
    """Merge the groups that a chain of near-duplicates connects. Their order is kept."""
    firsts = [group[0] for group in groups]
    component = np.arange(len(groups))
    for matches in similar(firsts, firsts, threshold):
        if matches.sum() > 1:
            connected = np.unique(component[matches])
            component[np.isin(component, connected)] = connected[0]
    merged: dict[int, list[Scene]] = {}
    for number, group in zip(component.tolist(), groups):
        merged.setdefault(number, []).extend(group)
    return list(merged.values())


def count_across_splits(splits: dict[str, list[Scene]]) -> dict[str, int]:
    """For each split, how many of its photos have a near-duplicate in an earlier one."""
    counts = {}
    earlier: list[Scene] = []
    for split, scenes in splits.items():
        counts[split] = sum(bool(matches.any()) for matches in similar(scenes, earlier, THRESHOLD))
        earlier += scenes
    return counts
