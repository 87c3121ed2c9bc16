"""What the notebooks share. This file sets them up; the others draw, fetch and check.

SOCREL_LESSON is empty for a student. It is "test" under pytest, and "save" while the notebooks are
run to be committed. Then nothing is fetched but weights, and files go to a temporary folder.
"""

import inspect
import logging
import os
import random
import sys
import tempfile
import textwrap
from itertools import count
from pathlib import Path
from typing import Any

from lesson.clock import waiting

ROOT = Path(__file__).resolve().parents[2]
MODE = os.environ.get("SOCREL_LESSON", "")
sys.path.insert(0, str(ROOT))  # a clone works without being installed

with waiting("loading PyTorch"):
    import torch
    from IPython import get_ipython
    from IPython.display import Markdown, display

    import data_prep
    import socrel
    from socrel_kit import models
    from socrel_kit.config import configure
    from socrel_kit.data.scenes import Data, Pair, Scene
    from socrel_kit.pretrained.cache import DiskCache
    from socrel_kit.runs.folder import load_model
    from socrel_kit.settings import Config
    from socrel_kit.util.errors import UserError

SCRATCH = tempfile.TemporaryDirectory()
STRICT = bool(MODE)  # whether a claim of the text that does not hold is an error
if get_ipython():  # a script that only imports a helper keeps its own settings
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    torch.set_printoptions(precision=2, sci_mode=False, linewidth=100)
    if MODE:
        os.chdir(SCRATCH.name)


def within(name: str, value: Any, low: Any, high: Any, reason: str) -> Any:
    """A setting as it is, or the nearest value that works, with a sentence that says why."""
    usable = min(max(value, low), high)
    if usable != value:
        print(f"{name} must be from {low} to {high} here ({reason}), so {usable} is used.")
    return usable


def dim_and_heads(dim: int, heads: int) -> tuple[int, int]:
    dim = within("DIM", dim, 2, 2048, "that is the widest in either paper")
    usable = max(x for x in range(1, max(1, heads) + 1) if dim % x == 0)
    if usable != heads:
        print(f"{dim} channels do not split into {heads} equal heads, so HEADS = {usable} is used.")
    return dim, usable


def same_length(**lists: list) -> int:
    shortest = min(map(len, lists.values()))
    if any(len(x) != shortest for x in lists.values()):
        lengths = ", ".join(f"{name} has {len(x)}" for name, x in lists.items())
        print(f"These need equally many entries, but {lengths}. The first {shortest} are used.")
    return shortest


def setup(
    name: str, photos: tuple[int, int, int], model: str = "trgat", **settings: Any
) -> tuple[Config, Data]:
    """The laptop preset's settings, and so many training, validation and test photos."""
    if name == "toy":
        more: dict = {"toy_photos": max(photos[0], Config.toy_photos)}
    else:
        more = {"root": str(ROOT / "data" / name), "skip_missing": True}
    config = configure(model, name, device="cpu", **settings, **more)
    try:
        data = data_prep.load(config)
    except UserError as error:
        if name == "toy":
            raise
        print(f"{error}\nSo the toy world is used.")
        return setup("toy", photos, model, **settings)
    for (split, scenes), wanted in zip(data.splits.items(), photos):
        if wanted > len(scenes):
            print(f"There are only {len(scenes)} {split} photos, and not {wanted}.")
        data.splits[split] = random.Random(0).sample(scenes, min(wanted, len(scenes)))
    return config, data


def example(data: Data, people: int) -> Scene:
    """A test scene with this many people, and as many kinds of relation as possible."""

    def interest(scene: Scene) -> tuple[int, int, int]:
        return -abs(len(scene.boxes) - people), len(set(scene.labels.values())), len(scene.cues)

    scene = max(data.splits["test"], key=interest)
    if len(scene.boxes) != people:
        print(f"No test scene has {people} people, so this one has {len(scene.boxes)}.")
    return scene


def label_matrix(labels: dict[Pair, int]) -> torch.Tensor:
    """A photo's labels as a symmetric (n, n) tensor, with -1 where there is none."""
    n = 1 + max(b for _, b in labels)
    both = labels | {(b, a): c for (a, b), c in labels.items()}
    return torch.tensor([[both.get((a, b), -1) for b in range(n)] for a in range(n)])


def trained(name: str) -> tuple[Any, Config, list[str]]:
    """One of the models that come with the project, with its settings and its classes."""
    with waiting(f"loading {name}"):
        model, config, classes = load_model(Path(name), "cpu")
        if isinstance(model, socrel.ConSoR):
            _ = model.prompts.embeddings  # slow the first time, so do it under the clock
    return model.requires_grad_(False), config, classes


def small_clip() -> Any:
    """CLIP ViT-B/32, frozen, and with a cache for the drawings that it encodes."""
    config = configure("clip-zeroshot", device="cpu")
    with waiting("loading CLIP"):
        return models.build(
            config, ["friends"], torch.device("cpu"), DiskCache(config.cache_gb)
        ).clip


def show(*pieces: Any) -> None:
    """Display the library's real source."""
    code = "\n\n".join(textwrap.dedent(inspect.getsource(piece)) for piece in pieces)
    display(Markdown(f"```python\n{code}```"))


def expect(holds: Any, claim: str) -> None:
    """What the text says of a trained model. A test insists on it; a student who has changed a
    setting is only told."""
    if holds:
        return
    if STRICT:
        raise AssertionError(claim)
    print(f"This run differs from the text, which expects that {claim}.")


def unused(path: Path) -> Path:
    """The first of path-1, path-2, ... that does not exist, so that nothing is overwritten."""
    return next(x for n in count(1) if not (x := Path(f"{path}-{n}")).exists())


def measured(heading: str) -> list[dict[str, str]]:
    """The rows of the first table under a heading of docs/results.md."""
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    below = page.split(f"# {heading}\n")[1]
    table = below[below.index("\n|") :].strip().split("\n\n")[0]
    header, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    return [dict(zip(header, row)) for row in rows]
