"""The photos that a run has seen, in its seen.json, so that --eval never scores one of them."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from socrel_kit.copies import alike, identify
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


def recovered(ids: set[str], sources: Sequence[Callable[[], Data]], remember: bool) -> list[str]:
    """Format 1 kept only names and boxes. The photos that still answer to those give signatures."""
    found: dict[str, Scene] = {}
    for read in sources:
        with suppress(UserError, OSError):  # the run's data may be gone
            scenes = [scene for scene in read().scenes if photo_id(scene) in ids]
            identify(scenes, remember)
            found = {photo_id(scene): scene for scene in scenes if scene.identity} | found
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
    if isinstance(stored, list):
        ids = set(stored)
        scenes = [scene for scene in scenes if photo_id(scene) not in ids]
        stored = {"seen": recovered(ids, sources, remember), "new": []}
    new = set(stored["new"])
    asked = [
        (x, x.identity.signature) for x in scenes if x.identity and x.identity.digest not in new
    ]
    matches = alike([signature for _, signature in asked], stored["seen"], share=0.18)
    known = {id(asked[n][0]) for n, _ in matches}
    return [scene for scene in scenes if id(scene) not in known]
