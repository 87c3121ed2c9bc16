"""A photo -> who is with whom, and as what, in text and as a picture.

python predict.py party.jpg --draw graph.png
python predict.py runs/mine party.jpg

    from predict import Predictor
    print(Predictor()("party.jpg"))
"""

from socrel_kit.util import flags

flags.parse_early(__name__, "socrel-predict", flags.predict_flags)  # before the slow imports

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from data_prep import PISC_CLASSES
from socrel_kit import models
from socrel_kit.config import configure
from socrel_kit.data.downloads import EXAMPLES, fetch_example
from socrel_kit.data.photos import photos_below, read_photo
from socrel_kit.data.scenes import MAX_PEOPLE, Box, Scene, scene_problems
from socrel_kit.inference.predictions import Prediction, check_drawing
from socrel_kit.pretrained.cache import DiskCache
from socrel_kit.pretrained.corpora import without_offensive
from socrel_kit.pretrained.detector import Detector
from socrel_kit.runs.folder import load_model, locate
from socrel_kit.util.devices import pick_device
from socrel_kit.util.errors import UserError, note, raise_problems
from socrel_kit.util.files import TRAINED

DEFAULT = "socrel-pisc"
ZERO_SHOT = (
    "clip-zeroshot is untrained and weak: little better than chance on PISC, and uncalibrated. "
    "It ignores the boxes, so every pair gets the same answer."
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
    ) -> None:
        self.device = pick_device(device)
        run = run or TRAINED / DEFAULT  # never a folder of that name in the current one
        if str(run) == "clip-zeroshot" and not Path(run, "config.json").exists():
            self.config = configure("clip-zeroshot", "pisc", device=device)
            self.classes = list(dict.fromkeys(classes or PISC_CLASSES["fine"]))
            cache = DiskCache(self.config.cache_gb, keep_photos=False)
            self.model = models.build(self.config, self.classes, self.device, cache).eval()
        elif classes:
            raise UserError("a run has its own classes; only clip-zeroshot takes others.")
        else:
            self.model, self.config, self.classes = load_model(Path(run), device)
        if self.config.model == "clip-zeroshot":
            note(ZERO_SHOT)
        elif self.config.data == "toy":
            note(TOY)

    @cached_property
    def detector(self) -> Detector:
        return Detector(self.device)

    @torch.no_grad()
    def __call__(
        self,
        photo: str | Path,
        boxes: Sequence[Sequence[float]] | None = None,
        min_size: float | None = None,
    ) -> Prediction:
        """boxes are x1, y1, x2, y2 in pixels of the photo as shown. Without them it finds the
        people, and leaves out the small ones, unless min_size is 0."""
        if boxes is not None and min_size is not None:
            raise UserError(
                "--everyone and --min-size choose among detected people, and with boxes given "
                "nobody is detected. Leave one or the other out."
            )
        scene = Scene(Path(photo).name, Path(photo), [])
        scene.decoded = read_photo(Path(photo), min_edge=self.config.test_size)
        prediction = Prediction(scene, self.classes, np.zeros((0, len(self.classes))))
        if boxes is None:
            people = self.detector.people(scene, min_size)
            scene.boxes = people.boxes
            prediction.left_out = people.left_out
            prediction.incomplete = people.incomplete
            raise_problems(scene_problems(scene, None) if len(scene.boxes) > MAX_PEOPLE else [])
        else:
            scene.boxes = [tuple(map(float, box)) for box in boxes]
            if len(set(scene.boxes)) < len(scene.boxes):
                raise UserError(f"{photo}: a box is given twice. Give each person once.")
            raise_problems(scene_problems(scene, scene.decoded[1]))
        if scene.pairs:
            if self.config.memory == "objects":
                self.detector.add_objects([scene], DiskCache(0, keep_photos=False))
            batch, _ = models.make_collator(self.config)([scene])
            out = self.model(batch.to(self.device), explain=True)
            prediction.probabilities = self.model.probabilities(out.logits).cpu().numpy()
            if out.words:
                shown = without_offensive(out.words[0])  # a run may have the full corpora
                prediction.words = {name: words for name, words in shown.items() if words}
            if "context" in out.attention and not scene.objects:  # so it is over patches
                prediction.attention = out.attention["context"].cpu().numpy()
        return prediction


def parse_box(text: str) -> Box:
    try:
        x1, y1, x2, y2 = map(float, text.strip(" []()").replace(",", " ").split())
    except ValueError:
        raise UserError(f"--box {text}: give four numbers, as in --box 40,30,180,400") from None
    return x1, y1, x2, y2


def format_prediction(prediction: Prediction, args: Namespace, **more: str) -> str:
    return json.dumps(more | prediction.as_dict()) if args.json else prediction.text(args.pairs)


def predict_folder(folder: Path, args: Namespace) -> None:
    """A photo that cannot be read is reported at the end, and does not stop the others."""
    if args.box:
        raise UserError("--box describes one photo. For a folder, leave it out.")
    if args.draw and Path(args.draw).is_file():
        raise UserError(f"{args.draw} is a file. For a folder of photos, --draw names a folder.")
    photos, problems = photos_below(folder), []
    predictor = Predictor(args.run, args.device, args.classes)
    _ = predictor.detector  # if it cannot be had, say so once and not for every photo
    for photo in tqdm(photos, unit="photo", leave=False):
        name = photo.relative_to(folder).as_posix()
        try:
            prediction = predictor(photo, min_size=args.min_size)
            prediction.scene.name = name
            tqdm.write(format_prediction(prediction, args, image=name), file=sys.stdout)
            if args.draw:
                prediction.draw(Path(args.draw, f"{name}.png"))
        except UserError as error:
            problems.append(str(error))
    raise_problems(problems)


@flags.command
def main(argv: list[str] | None) -> None:
    args = flags.predict_flags(argv)
    models.load_plugins(args.plugin)
    photo = Path(args.photo)
    as_run = photo if photo.exists() else locate(photo)
    if args.run is None and (as_run / "config.json").exists():
        raise UserError(f"{photo} is a model. Name a photo after it.")
    if photo.is_dir():
        return predict_folder(photo, args)
    if not photo.exists() and args.photo in EXAMPLES:
        photo = fetch_example(args.photo)
        note(f"{args.photo}: {EXAMPLES[args.photo]['credit']}")
    if not photo.exists():  # these come before the model's slow start
        raise UserError(f"{photo}: no such photo.")
    if args.draw:
        check_drawing(Path(args.draw), photo)
    boxes = [parse_box(text) for text in args.box] if args.box else None
    prediction = Predictor(args.run, args.device, args.classes)(photo, boxes, args.min_size)
    print(format_prediction(prediction, args))
    if args.draw:
        prediction.draw(args.draw)


if __name__ == "__main__":
    main()
