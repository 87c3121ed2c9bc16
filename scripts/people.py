"""How well the people that predict.py keeps agree with those whom PISC's annotators boxed.

    python scripts/people.py PISC

It scores the project's rule beside two plain ones. Photos stored stretched are left out.
"""

import logging
import sys
from collections import Counter, defaultdict
from functools import cache, partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou, nms
from tqdm import tqdm

import data_prep
from socrel_kit.pretrained import person_filter
from socrel_kit.pretrained.detector import Detector


def plain_rule(detect, threshold, keep_touching):
    boxes, confidence = detect(person_filter.WHOLE, False)
    boxes, confidence = boxes[confidence > threshold], confidence[confidence > threshold]
    boxes = boxes[nms(boxes, confidence, 0.7)]
    is_large = person_filter.relative_sizes(boxes) >= person_filter.MIN_SIZE
    touches = (box_iou(boxes, boxes[is_large]) > 0).any(1)
    return boxes[is_large | (touches & keep_touching)]


def our_rule(detect, size, min_size):
    boxes = person_filter.find_people(detect, size, min_size).boxes
    return torch.tensor(boxes).view(-1, 4) / torch.tensor(size * 2)


def count(boxes, annotated, pairs):
    """A box is right if it has an IoU of a half with an annotated one of its own."""
    matches = (box_iou(boxes, annotated) >= 0.5).numpy()
    rows, columns = linear_sum_assignment(matches, maximize=True)
    found = set(columns[matches[rows, columns]].tolist())
    both = sum(found.issuperset(pair) for pair in pairs)
    return Counter(
        right=len(found), kept=len(boxes), people=len(annotated), both=both, pairs=len(pairs)
    )


def main(root):
    logging.disable(logging.WARNING)
    detector = Detector(torch.device("cpu"))
    fine = data_prep.read("pisc", root)
    close = {fine.classes.index(name) for name in ("family", "couple")}
    pairs = {x.name: [pair for pair, c in x.labels.items() if c in close] for x in fine.scenes}
    splits = data_prep.read("pisc", root, "coarse").splits
    for title, scenes in ("tuning", splits["train"] + splits["val"]), ("test", splits["test"]):
        scenes = [
            scene for scene in scenes if Image.open(scene.source).size == scene.annotated_size
        ]
        totals, passes = defaultdict(Counter), []
        for scene in tqdm(scenes, leave=False):
            detect = cache(partial(detector.detect_people, scene))
            found = {
                "the default": our_rule(detect, scene.annotated_size, None),
                "--everyone": our_rule(detect, scene.annotated_size, 0),
                "confidence over 0.9": plain_rule(detect, 0.9, keep_touching=False),
                "over 0.8, or touching": plain_rule(detect, 0.8, keep_touching=True),
            }
            annotated = torch.from_numpy(scene.open()[1])
            for rule, boxes in found.items():
                totals[rule] += count(boxes, annotated, pairs.get(scene.name, []))
            passes.append(detect.cache_info().misses)
        print(
            f"{len(scenes)} {title} photos: {passes.count(1)} took one pass, {sum(passes)} in all"
        )
        for rule, x in totals.items():
            precision, recall = 100 * x["right"] / x["kept"], 100 * x["right"] / x["people"]
            both = f"{x['both']} of {x['pairs']} family and couple pairs"
            print(f"  {rule:24} precision {precision:.1f}, recall {recall:.1f}, {both}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
