"""How well the people that predict.py keeps agree with those whom PISC's annotators boxed.

    python tests/people.py PISC

It chooses the threshold on training and validation photos, and then scores it on test photos,
beside the detector at its full size in float32. Photos stored stretched are left out.
"""

import logging
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou
from tqdm import tqdm

import data_prep
from socrel_kit import detector
from socrel_kit.devices import low_precision

CPU = torch.device("cpu")


def find(model, scenes, size, precision):
    """For each photo, the boxes that were found and those that were annotated."""
    found = []
    for scene in tqdm(scenes, leave=False):
        boxes = detector.persons(*model.detect(detector.pixels(scene, size), precision))
        found.append((boxes, torch.from_numpy(scene.open()[1])))
    return found


def precision_and_recall(found, min_size):
    """A box is right if it covers an annotated one, of its own, by half of their union."""
    right = kept = wanted = 0
    for boxes, annotated in found:
        boxes = boxes[detector.prominence(boxes) >= min_size]
        matches = (box_iou(boxes, annotated) >= 0.5).numpy()
        right += matches[linear_sum_assignment(matches, maximize=True)].sum()
        kept += len(boxes)
        wanted += len(annotated)
    return 100 * right / kept, 100 * right / wanted


def show(title, found, min_size):
    p, r = precision_and_recall(found, min_size)
    f1 = 2 * p * r / (p + r)
    print(f"{title:36} {min_size:.2f}: precision {p:.1f}, recall {r:.1f}, F1 {f1:.1f}", flush=True)
    return f1


def main(root):
    logging.disable(logging.WARNING)
    splits = {
        name: [scene for scene in scenes if Image.open(scene.source).size == scene.frame]
        for name, scenes in data_prep.read("pisc", root, "coarse").splits.items()
    }
    model, quick = detector.Detector(CPU), (detector.PEOPLE_SIZE, low_precision(True, CPU))
    tuning, test = (splits["val"] + splits["train"])[:260], splits["test"]
    found = find(model, tuning, *quick)
    title = f"{len(tuning)} training and validation photos"
    best = max([0, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5], key=lambda x: show(title, found, x))
    found = find(model, test, *quick)
    show(f"{len(test)} test photos", found, best)
    show(f"{len(test)} test photos", found, 0)
    show("the same at 800 pixels in float32", find(model, test, detector.FULL_SIZE, None), 0)


if __name__ == "__main__":
    main(sys.argv[1])
