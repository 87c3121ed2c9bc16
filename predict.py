"""Photos -> who is with whom, and as what: in text, as a picture, or as a table.

python predict.py party.jpg --draw graph.png
python predict.py runs/mine party.jpg
python predict.py photos/ --csv pairs.csv

    from predict import Predictor
    print(Predictor()("party.jpg"))
"""

from socrel_kit.util import flags

flags.parse_early(__name__, "socrel-predict", flags.predict_flags)  # before the slow imports

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from data_prep import PISC_CLASSES
from socrel_kit import models
from socrel_kit.config import configure
from socrel_kit.data.loader import batch_scenes
from socrel_kit.data.photos import PHOTO_SUFFIXES, from_memory, read_photo
from socrel_kit.data.scenes import MAX_PEOPLE, Box, Scene, scene_problems
from socrel_kit.inference.archive import PredictionTable, find_photos
from socrel_kit.inference.groups import MIN_CONFIDENCE
from socrel_kit.inference.predictions import INCOMPLETE, Prediction, check_drawing
from socrel_kit.pretrained.cache import DiskCache
from socrel_kit.pretrained.corpora import without_offensive
from socrel_kit.pretrained.detector import Detector
from socrel_kit.runs.folder import load_model, locate, read_run
from socrel_kit.util.devices import pick_device
from socrel_kit.util.errors import UserError, note, raise_problems
from socrel_kit.util.files import DEFAULT_MODEL, TRAINED

Photo = str | Path | Image.Image | np.ndarray
Boxes = Sequence[Sequence[float]]
BATCH_SIZE = 8  # photos that are decoded and held at a time
ZERO_SHOT = (
    "clip-zeroshot is untrained and weak: little better than chance on PISC, and uncalibrated. "
    "It ignores the boxes, so every pair gets the same answer."
)
BOXES_AND_SIZE = (
    "--everyone and --min-size choose among detected people, and with boxes given nobody is "
    "detected. Leave one or the other out."
)
TOY = "This run learned from drawings of the toy world. Its answers on real photos mean nothing."


class Predictor:
    """Loads a trained model's name, a run folder or "clip-zeroshot", once. Nothing of a photo is
    written to the cache."""

    def __init__(
        self,
        run: str | Path | None = None,
        device: str = "auto",
        classes: Sequence[str] | None = None,
        threshold: float = MIN_CONFIDENCE,
    ) -> None:
        if not 0 <= threshold <= 1:
            raise UserError(f"the threshold is a probability from 0 to 1, not {threshold}.")
        self.threshold = threshold
        self.device = pick_device(device)
        run = run or DEFAULT_MODEL
        if str(run) == "clip-zeroshot" and not Path(run, "config.json").exists():
            self.config = configure("clip-zeroshot", "pisc", device=device)
            self.classes = list(dict.fromkeys(classes or PISC_CLASSES["fine"]))
            cache = DiskCache(self.config.cache_gb, keep_photos=False)
            self.model = models.build(self.config, self.classes, self.device, cache).eval()
            self.weights_hash = "clip-zeroshot"
        elif classes:
            raise UserError("a run has its own classes; only clip-zeroshot takes others.")
        else:
            folder = locate(Path(run)).absolute()
            self.model, self.config, self.classes = load_model(folder, device)
            self.weights_hash = read_run(folder).weights_hash
        if self.config.model == "clip-zeroshot":
            note(ZERO_SHOT)
        elif self.config.data == "toy":
            note(TOY)

    @cached_property
    def detector(self) -> Detector:
        return Detector(self.device)

    def __call__(
        self, photo: Photo | Sequence[Photo], boxes: Any = None, min_size: float | None = None
    ) -> Any:
        """A path, a PIL image or an array -> a Prediction. A list of them gives a list, and takes a
        list of each one's boxes.

        boxes are x1, y1, x2, y2 in pixels of the photo as shown. Without them it finds the people,
        and leaves out the small ones, unless min_size is 0."""
        if boxes is not None and min_size is not None:
            raise UserError(BOXES_AND_SIZE)
        is_list = isinstance(photo, list | tuple)
        photos: Any = photo if is_list else [photo]
        if is_list and boxes is not None and len(boxes) != len(photos):
            raise UserError(f"give a list of boxes, or None, for each of the {len(photos)} photos.")
        predictions = []
        for result in self.stream(photos, boxes if is_list else [boxes], min_size):
            if isinstance(result, UserError):
                raise result
            if is_list:
                result.scene.decoded = None  # to keep the memory flat; draw() reads it again
            predictions.append(result)
        return predictions if is_list else predictions[0]

    def stream(
        self, photos: Sequence[Photo], boxes: Any = None, min_size: float | None = None
    ) -> Iterator[Prediction | UserError]:
        """For each photo in turn, its prediction or the reason that there is none. A thread decodes
        the next batch while the networks work on this one."""
        boxes = [None] * len(photos) if boxes is None else boxes
        if any(x is None for x in boxes):
            _ = self.detector  # if it cannot be had, say so once and not for every photo
        with ThreadPoolExecutor(1) as pool:
            decoding = [pool.submit(self.read, photo) for photo in photos[:BATCH_SIZE]]
            for start in range(0, len(photos), BATCH_SIZE):
                batch = decoding
                results: list[Prediction | UserError] = []
                following = photos[start + BATCH_SIZE : start + 2 * BATCH_SIZE]
                decoding = [pool.submit(self.read, photo) for photo in following]
                for n, scene in enumerate(batch, start):
                    try:
                        results.append(self.find_people(scene.result(), boxes[n], min_size))
                    except UserError as error:
                        results.append(error)
                self.classify([x for x in results if isinstance(x, Prediction) and x.scene.pairs])
                yield from results

    def read(self, photo: Photo) -> Scene:
        if isinstance(photo, str | os.PathLike):
            scene = Scene(Path(photo).name, Path(photo), [])
            scene.decoded = read_photo(Path(photo), min_edge=self.config.test_size)
        else:
            image = from_memory(photo)
            scene = Scene("image", lambda: image, [], decoded=(image, image.size))
        _ = scene.size  # it is remembered, so that the decoded photo can be let go
        return scene

    @torch.no_grad()
    def find_people(self, scene: Scene, boxes: Boxes | None, min_size: float | None) -> Prediction:
        """A prediction that has its boxes, and no probabilities yet."""
        no_pairs = np.zeros((0, len(self.classes)))
        prediction = Prediction(scene, self.classes, no_pairs, threshold=self.threshold)
        if boxes is None:
            people = self.detector.people(scene, min_size)
            scene.boxes = people.boxes
            prediction.left_out = people.left_out
            prediction.incomplete = people.incomplete
            raise_problems(scene_problems(scene, None) if len(scene.boxes) > MAX_PEOPLE else [])
            return prediction
        if any(np.shape(box) != (4,) for box in boxes):
            raise UserError(f"{scene.name}: its boxes must be a list of (x1, y1, x2, y2).")
        scene.boxes = [tuple(map(float, box)) for box in boxes]
        if len(set(scene.boxes)) < len(scene.boxes):
            raise UserError(f"{scene.name}: a box is given twice. Give each person once.")
        raise_problems(scene_problems(scene, scene.size))
        return prediction

    @torch.no_grad()
    def classify(self, predictions: list[Prediction]) -> None:
        """Fill in the probabilities, from one forward pass for a batch of photos."""
        scenes, remaining = [x.scene for x in predictions], iter(predictions)
        if scenes and self.config.memory == "objects":
            self.detector.add_objects(scenes, DiskCache(0, keep_photos=False))
        for some in batch_scenes(scenes, BATCH_SIZE):
            batch, _ = models.make_collator(self.config)(some)
            out = self.model(batch.to(self.device), explain=True)
            sizes = [len(scene.pairs) for scene in some]
            probabilities = self.model.probabilities(out.logits).cpu().split(sizes)
            for n, prediction in zip(range(len(some)), remaining):
                prediction.probabilities = probabilities[n].numpy()
                if out.words:
                    shown = without_offensive(out.words[n])  # a run may have the full corpora
                    prediction.words = {name: words for name, words in shown.items() if words}
                if "context" in out.attention and not batch.objects:  # so it is over patches
                    prediction.attention = out.attention["context"].split(sizes)[n].cpu().numpy()


def parse_box(text: str) -> Box:
    try:
        x1, y1, x2, y2 = map(float, text.strip(" []()").replace(",", " ").split())
    except ValueError:
        raise UserError(f"--box {text}: give four numbers, as in --box 40,30,180,400") from None
    return x1, y1, x2, y2


def split_names(names: list[str]) -> tuple[str | None, list[str]]:
    """The command's words -> the model, if the first of them is one, and the photos."""
    first = Path(names[0])
    is_trained = (TRAINED / first / "config.json").exists() or names[0] == "clip-zeroshot"
    is_model = (first / "config.json").exists() or first.name == "model.safetensors"
    if len(names) == 1:
        is_model |= is_trained and not first.exists()
    else:  # a name that is no file's and no photo's can only be a model's, perhaps mistyped
        is_photo = first.exists() or first.suffix.lower() in PHOTO_SUFFIXES or "*" in names[0]
        holds_runs = any(first.glob("*/config.json")) and not any(
            path.suffix.lower() in PHOTO_SUFFIXES for path in first.iterdir()
        )
        is_model |= is_trained or holds_runs or not is_photo
    if is_model and len(names) == 1:
        raise UserError(f"{first} is a model. Name a photo after it.")
    return (names[0], names[1:]) if is_model else (None, names)


def predict_photos(run: str | None, names: list[str], args: Namespace) -> None:
    """A photo that cannot be read is reported at the end, and does not stop the others."""
    photos = find_photos(names)  # this and the checks come before the model's slow start
    is_single = len(photos) == len(names) == 1 and not Path(names[0]).is_dir()
    if args.box and not is_single:
        raise UserError("--box describes one photo. For several, leave it out.")
    if args.draw and is_single:
        check_drawing(Path(args.draw), photos[0])
    elif args.draw and Path(args.draw).is_file():
        raise UserError(f"{args.draw} is a file. For several photos, --draw names a folder.")
    boxes = [parse_box(text) for text in args.box] if args.box else None
    if boxes and args.min_size is not None:
        raise UserError(BOXES_AND_SIZE)
    is_folder = len(names) == 1 and Path(names[0]).is_dir()
    top = names[0] if is_folder else os.path.commonpath([os.path.abspath(x.parent) for x in photos])

    threshold = MIN_CONFIDENCE if args.threshold is None else args.threshold
    predictor, table = Predictor(run, args.device, args.classes, threshold), None
    if args.csv:
        job = {"model": predictor.weights_hash, "threshold": threshold, "size": args.min_size}
        table = PredictionTable(Path(args.csv), predictor.classes, job)
        photos, everything = [photo for photo in photos if not table.has(photo)], photos
        if done := len(everything) - len(photos):
            print(
                f"{args.csv} already has {done} of the {len(everything)} photos.", file=sys.stderr
            )

    problems, pairs, alone = [], 0, 0
    results = predictor.stream(photos, [boxes] * len(photos), args.min_size)
    for photo, result in zip(tqdm(photos, unit="photo", leave=False, disable=is_single), results):
        below_top = Path(os.path.relpath(photo, top)).as_posix()
        try:
            if isinstance(result, UserError):
                raise result
            if not is_single:
                result.scene.name = below_top if is_folder else photo.as_posix()
            if args.json:
                name = {} if is_single else {"image": result.scene.name}
                tqdm.write(json.dumps(name | result.as_dict()), file=sys.stdout)
            elif not table or args.pairs:
                tqdm.write(result.text(args.pairs), file=sys.stdout)
            elif result.incomplete:
                note(f"{photo}: {INCOMPLETE}.")
            if args.draw:
                result.draw(args.draw if is_single else Path(args.draw, f"{below_top}.png"))
            if table:
                table.add(photo, result)
            pairs, alone = pairs + len(result.probabilities), alone + (not result.scene.pairs)
        except UserError as error:
            problems.append(str(error))
    if table:
        summary = f"Wrote {pairs} pairs to {args.csv}. Photos with fewer than two people: {alone}."
        print(summary, file=sys.stderr if args.json else sys.stdout)
    raise_problems(problems)


@flags.command
def main(argv: list[str] | None) -> None:
    args = flags.predict_flags(argv)
    models.load_plugins(args.plugin)
    predict_photos(*split_names(args.names), args)


if __name__ == "__main__":
    main()
