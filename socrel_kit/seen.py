"""The photos that a run has seen, in its seen.json, so that --eval never scores one of them."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from socrel_kit.copies import alike, identify, same_picture, thumbnail
from socrel_kit.errors import UserError, note
from socrel_kit.scenes import Data, Scene
from socrel_kit.upgrade import photo_id


def record(data: Data) -> dict[str, list[str]]:
    """The training and validation photos' signatures. The test files that were found to be no
    copy of those are listed too, so that one which only resembles them is still scored."""
    seen = data.splits["train"] + data.splits["val"]
    copies = {id(scene) for scene in data.copies.get("test", [])}
    new = [scene for scene in data.splits["test"] if id(scene) not in copies]
    return {
        "seen": [scene.identity.signature for scene in seen if scene.identity],
        "new": [scene.identity.digest for scene in new if scene.identity],
    }


def photos_of(sources: Sequence[Callable[[], Data]], remember: bool) -> list[Scene]:
    """Those of the run's photos that can still be read."""
    scenes: list[Scene] = []
    for read in sources:
        with suppress(UserError, OSError):  # the run's data may be gone
            scenes += read().scenes
    identify(scenes, remember)
    return [scene for scene in scenes if scene.identity]


def recovered(ids: set[str], photos: Sequence[Scene]) -> list[str]:
    """Format 1 kept only names and boxes. The photos that still answer to those give signatures."""
    found = {photo_id(scene): scene for scene in reversed(photos) if photo_id(scene) in ids}
    if len(found) < len(ids):
        note(
            f"{len(ids) - len(found)} of this run's photos are no longer where it found them. It "
            "is of format 1, so it knows those only by name and boxes, and would miss a copy."
        )
    return [scene.identity.signature for scene in found.values() if scene.identity]


def unseen(
    run: Path, scenes: list[Scene], sources: Sequence[Callable[[], Data]], remember: bool
) -> list[Scene]:
    """Those scenes whose photos are new to the run. sources read the data that it may have seen."""
    try:
        stored = json.loads((run / "seen.json").read_bytes())
    except (OSError, ValueError):
        raise UserError(
            f"{run / 'seen.json'} is missing or damaged, so the run's own photos cannot be left "
            "out of the score. --resume writes it again."
        ) from None
    identify(scenes, remember)
    photos = cache(lambda: photos_of(sources, remember))
    if isinstance(stored, list):
        ids = set(stored)
        scenes = [scene for scene in scenes if photo_id(scene) not in ids]
        stored = {"seen": recovered(ids, photos()), "new": []}
    new, seen = set(stored["new"]), stored["seen"]
    asked = [x for x in scenes if x.identity and x.identity.digest not in new]
    signatures = [x.identity.signature for x in asked if x.identity]
    originals = cache(lambda: {x.identity.signature: x for x in photos() if x.identity})
    very_close = set(alike(signatures, seen, levels=1.9))
    our_thumbnail = cache(lambda a: thumbnail(asked[a]))
    its_thumbnail = cache(lambda b: thumbnail(originals()[seen[b]]))

    def is_copy(a: int, b: int) -> bool:
        """The frames of a fixed camera have similar signatures, so the pictures decide. If the
        run's is gone, the signatures must be as close as those of one photo saved twice."""
        if signatures[a] == seen[b]:
            return True
        if seen[b] in originals():
            return same_picture(our_thumbnail(a), its_thumbnail(b))
        return (a, b) in very_close

    copies = {id(asked[a]) for a, b in alike(signatures, seen) if is_copy(a, b)}
    return [scene for scene in scenes if id(scene) not in copies]
