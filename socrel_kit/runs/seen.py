"""The photos that a run has seen, in its seen.json, so that --eval never scores one of them."""

import json
from collections.abc import Callable, Iterable
from functools import cache, cached_property

import socrel
from socrel_kit.boxes import PRIOR
from socrel_kit.data.duplicates import close_signatures, identify, same_picture, thumbnail
from socrel_kit.data.scenes import Data, Pair, Scene
from socrel_kit.runs.folder import Run
from socrel_kit.runs.migrations import migrate_seen, with_format1_ids
from socrel_kit.settings import Config
from socrel_kit.util.errors import UserError
from socrel_kit.util.hashing import digest

LoadData = Callable[..., Data]  # data_prep.load, which the kit may not import


def pair_hashes(scene: Scene, pairs: Iterable[Pair]) -> set[str]:
    """A hash of each pair's two boxes, by which an annotation is recognised without its photo."""
    boxes = [tuple(map(round, box)) for box in scene.boxes]
    return {digest(sorted([boxes[a], boxes[b]]))[:10] for a, b in pairs}


def without_pairs(scenes: list[Scene], hashes: set[str]) -> list[Scene]:
    return [x for x in scenes if not hashes or hashes.isdisjoint(pair_hashes(x, x.pairs))]


def seen_record(
    data: Data, model: socrel.Model, config: Config, inherited: dict[str, list[str]]
) -> dict[str, list[str]]:
    """The signatures of the training and validation photos; the hashes of the test files that are
    known to be no duplicate of those; and the pairs that were learned from as boxes alone. To
    these it adds the record that is inherited from a parent."""
    seen = data.splits["train"] + data.splits["val"]
    not_new = set(map(id, seen + data.duplicates.get("test", [])))
    new = [scene for scene in data.splits["test"] if id(scene) not in not_new]
    pairs = set(inherited.get("pairs", [])) | (prior_pairs() if config.box_prior else set())
    for scene in [] if model.reads_pixels(config) else seen:
        pairs |= pair_hashes(scene, scene.labels)
    signatures = [scene.identity.signature for scene in seen if scene.identity]
    return inherited | {
        "seen": list(dict.fromkeys(inherited.get("seen", []) + signatures)),
        "new": [scene.identity.digest for scene in new if scene.identity],
        "pairs": sorted(pairs),
    }


@cache
def prior_pairs() -> set[str]:
    return set(json.loads((PRIOR / "seen.json").read_bytes())["pairs"])


def check_prior_has_no_leak(data: Data) -> None:
    scored = data.splits["val"] + data.splits["test"]
    if known := len(scored) - len(without_pairs(scored, prior_pairs())):
        raise UserError(
            f"box_prior has learned the labels of {known} of the validation and test photos, from "
            "PISC's training split. Move those to train, or leave box_prior out."
        )


class SeenPhotos:
    """What a stored run has seen. config says where its data is now, if that has moved."""

    def __init__(self, run: Run, load_data: LoadData, config: Config | None = None) -> None:
        self.run = run
        self.load_data = load_data
        self.config = config or run.config.replace(cache_gb=0)

    @cached_property
    def photos(self) -> list[Scene]:
        """Those of the run's own photos that are still in place."""
        try:
            scenes = self.load_data(self.config, self.run.rules, check=False).scenes
        except (UserError, OSError):  # the run's data may be gone
            return []
        identify(scenes, self.config.cache_gb > 0)
        return scenes

    @cached_property
    def record(self) -> dict[str, list[str]]:
        path = self.run.folder / "seen.json"
        try:
            stored = json.loads(path.read_bytes())
        except (OSError, ValueError):
            raise UserError(
                f"{path} is missing or damaged, so the run's own photos cannot be left out of the "
                "score. --resume writes it again."
            ) from None
        return migrate_seen(stored, lambda: self.photos)

    def unseen(self, scenes: list[Scene]) -> list[Scene]:
        """The scenes whose photos are new to the run."""
        listed = with_format1_ids(scenes, self.record["ids"])
        theirs = self.record["seen"] + [x.identity.signature for x in listed if x.identity]
        is_listed = set(map(id, listed))
        scenes = [scene for scene in scenes if id(scene) not in is_listed]
        scenes = without_pairs(scenes, set(self.record["pairs"]))
        new = set(self.record["new"])
        doubtful = [x for x in scenes if x.identity and x.identity.digest not in new]
        ours = [x.identity.signature for x in doubtful if x.identity]
        originals = cache(lambda: {x.identity.signature: x for x in self.photos if x.identity})
        our_thumbnail = cache(lambda a: thumbnail(doubtful[a]))
        their_thumbnail = cache(lambda b: thumbnail(originals()[theirs[b]]))
        very_close = set(close_signatures(ours, theirs, grey_levels=1.9))

        def is_duplicate(a: int, b: int) -> bool:
            """The frames of a fixed camera have close signatures, so the pictures decide. If the
            run's is gone, the signatures must be as close as those of one photo saved twice."""
            if ours[a] != theirs[b] and theirs[b] in originals():
                return same_picture(our_thumbnail(a), their_thumbnail(b))
            return (a, b) in very_close

        seen = {id(doubtful[a]) for a, b in close_signatures(ours, theirs) if is_duplicate(a, b)}
        return [scene for scene in scenes if id(scene) not in seen]
