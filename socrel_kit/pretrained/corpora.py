"""ConSoR's four corpora of words, which corpora.toml lists and credits."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path

LISTS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
ANIMALS = 398  # ImageNet's first 398 classes


def load_corpora(full: bool = False) -> dict[str, list[str]]:
    """With full=True they are the paper's, animals and all."""
    from open_clip import IMAGENET_CLASSNAMES  # slow to import, so only when it is needed

    lists = LISTS | {"object": list(IMAGENET_CLASSNAMES)}
    corpora = {name: lists[name] for name in ("scene", "attribute", "object", "emotion")}
    return corpora if full else without_offensive(corpora)


def without_offensive(corpora: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    excluded = {*load_corpora(full=True)["object"][:ANIMALS], *LISTS["offensive"]}
    return {name: [x for x in words if x not in excluded] for name, words in corpora.items()}


def zero_shot_prompts(classes: Sequence[str]) -> list[str]:
    """The sentences from which a linear probe takes its prior for each class."""
    return [f"a photo of {name} people." for name in classes]
