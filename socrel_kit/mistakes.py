"""The test pairs that a model got most confidently wrong, and a picture of each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from socrel_kit import drawing, portraits
from socrel_kit.files import check_may_draw
from socrel_kit.scenes import Pair, Scene

PER_PHOTO = 2  # or one crowd, misread as a whole, would fill the list


@dataclass
class Mistake:
    scene: Scene
    pair: Pair
    probabilities: np.ndarray  # (C,)

    def text(self, classes: Sequence[str]) -> str:
        label, answer = self.scene.labels[self.pair], int(self.probabilities.argmax())
        return (
            f"labelled {classes[label]} ({self.probabilities[label]:.0%}), "
            f"answered {classes[answer]} ({self.probabilities[answer]:.0%})"
        )

    def figure(self, classes: Sequence[str]) -> Figure:
        (*names, name), options = drawing.lettering((*classes, Path(self.scene.name).name))
        card = portraits.Card(list(self.pair), self.text(names), f"in {name}", "#c0392b")
        return portraits.numbered(self.scene, [card], lettering=options, only=self.pair)


def worst(probabilities: np.ndarray, scenes: Sequence[Scene], count: int) -> list[Mistake]:
    """probabilities has a row for each labelled pair. The surest wrong answer comes first."""
    pairs = [(scene, pair) for scene in scenes for pair in sorted(scene.labels)]
    taken: Counter[int] = Counter()
    found = []
    for n in np.argsort(-probabilities.max(1), kind="stable"):
        scene, pair = pairs[n]
        if probabilities[n].argmax() != scene.labels[pair] and taken[id(scene)] < PER_PHOTO:
            taken[id(scene)] += 1
            found.append(Mistake(scene, pair, probabilities[n]))
    return found[:count]


def earlier_pictures(folder: Path) -> list[Path]:
    """Those that an earlier call drew. A file of the user's by such a name is refused."""
    paths = [path for path in folder.glob("mistake-*.png") if path.stem[8:].isdigit()]
    for path in paths:
        check_may_draw(path)
    return paths


def draw(mistakes: Sequence[Mistake], classes: Sequence[str], folder: Path) -> str:
    """Gives a line of text for each picture."""
    lines = []
    for rank, mistake in enumerate(mistakes, start=1):
        path = folder / f"mistake-{rank:03}.png"
        drawing.save(mistake.figure(classes), path)
        a, b = map(mistake.scene.id_of, mistake.pair)
        lines.append(f"{path}: {mistake.scene.name}, {a} and {b}: {mistake.text(classes)}")
    return "\n".join(lines) or "No test pair was answered wrongly."
