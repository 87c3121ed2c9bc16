"""The test pairs that a model got most confidently wrong, and a picture of each."""

from collections import Counter
from pathlib import Path

import numpy as np

from socrel_kit.data.scenes import Data
from socrel_kit.inference.draw import Card, draw_people
from socrel_kit.util.figures import drawable, save_figure

PER_PHOTO = 2  # or one crowd, misread as a whole, would fill the list


def draw_mistakes(probabilities: np.ndarray, data: Data, count: int, folder: Path) -> str:
    """The most confident come first. Returns a line of text for each picture."""
    pairs = [(scene, pair) for scene in data.splits["test"] for pair in sorted(scene.labels)]
    drawn: Counter[str] = Counter()
    lines: list[str] = []
    for n in np.argsort(-probabilities.max(1), kind="stable"):
        (scene, pair), p = pairs[n], probabilities[n]
        label, answer = scene.labels[pair], p.argmax()
        if answer == label or drawn[scene.name] == PER_PHOTO or len(lines) == count:
            continue
        drawn[scene.name] += 1
        (*names, photo), style = drawable((*data.classes, Path(scene.name).name))
        text, title = (
            f"labelled {x[label]} ({p[label]:.0%}), answered {x[answer]} ({p[answer]:.0%})"
            for x in (data.classes, names)
        )
        path = folder / f"mistake-{len(lines) + 1:03}.png"
        card = Card(list(pair), title, f"in {photo}", "#c0392b")
        save_figure(draw_people(scene, [card], style=style, only=pair), path)
        lines.append(f"{path}: {scene.name}, {' and '.join(map(scene.id_of, pair))}: {text}")
    return "\n".join(lines) or "No test pair was answered wrongly."
