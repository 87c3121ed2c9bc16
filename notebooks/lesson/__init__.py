"""What the notebooks share. This file sets them up; the others draw, fetch and mark.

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
import warnings
from itertools import count
from pathlib import Path
from typing import Any

from lesson.clock import waiting

ROOT = Path(__file__).resolve().parents[2]
MODE = os.environ.get("SOCREL_LESSON", "")
sys.path.insert(0, str(ROOT))  # a clone works without being installed
os.environ["TRANSFORMERS_VERBOSITY"] = "error"
logging.disable(logging.WARNING)
warnings.filterwarnings("ignore", message="IProgress not found")

with waiting("loading PyTorch"):
    import torch
    from IPython.display import Markdown, display

    import data_prep
    import socrel
    from socrel_kit import models
    from socrel_kit.config import configure
    from socrel_kit.data.scenes import Data, Scene
    from socrel_kit.pretrained.cache import DiskCache
    from socrel_kit.runs.folder import load_model
    from socrel_kit.settings import Config

torch.manual_seed(0)
torch.set_printoptions(precision=2, sci_mode=False, linewidth=100)
SCRATCH = tempfile.TemporaryDirectory()
if MODE:
    os.chdir(SCRATCH.name)


def setup(
    name: str, photos: tuple[int, int, int], model: str = "trgat", **settings: Any
) -> tuple[Config, Data]:
    """The laptop preset's settings, and so many training, validation and test photos."""
    root = "" if name == "toy" else str(ROOT / "data" / name)
    config = configure(model, name, root=root, device="cpu", skip_missing=True, **settings)
    data = data_prep.load(config)
    for (split, scenes), most in zip(data.splits.items(), photos):
        data.splits[split] = random.Random(0).sample(scenes, min(most, len(scenes)))
    return config, data


def example(data: Data, people: int) -> Scene:
    """A test scene with about this many people, and as many kinds of relation as possible."""

    def interest(scene: Scene) -> tuple[int, int, int]:
        return -abs(len(scene.boxes) - people), len(set(scene.labels.values())), len(scene.cues)

    return max(data.splits["test"], key=interest)


def trained(name: str) -> tuple[Any, Config, list[str]]:
    """One of the models that come with the project, with its settings and its classes."""
    with waiting(f"loading {name}"):
        model, config, classes = load_model(Path(name), "cpu")
        if isinstance(model, socrel.ConSoR):
            _ = model.prompts.embeddings  # slow the first time, so do it under the clock
    return model.requires_grad_(False), config, classes


def small_clip() -> Any:
    """CLIP ViT-B/32, frozen, and with a cache for the drawings that it sees."""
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
    if MODE:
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
