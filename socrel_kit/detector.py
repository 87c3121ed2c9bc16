"""Finding people and objects with DETR."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torchvision.ops import box_convert
from torchvision.transforms.v2 import functional as T
from tqdm import tqdm

import socrel
from socrel_kit.cache import Cache, Recall, Tensors
from socrel_kit.devices import autocast, low_precision, seeded
from socrel_kit.errors import downloading
from socrel_kit.people import People, find_people
from socrel_kit.scenes import Box, Scene

NAME = "facebook/detr-resnet-50"
PERSON = 1  # COCO's class number
FULL_SIZE = 800  # the short edge that DETR was evaluated at
PEOPLE_SIZE = 480  # the smallest that it was trained at, which is enough for people


def pixels(scene: Scene, size: int, region: Box = (0, 0, 1, 1)) -> Tensor:
    """A region of the photo, given as fractions, with its short edge at this size."""
    x1, y1, x2, y2 = region
    photo, _ = scene.open(at_least=round(size / max(x2 - x1, y2 - y1)))
    width, height = photo.size
    photo = photo.crop((x1 * width, y1 * height, x2 * width, y2 * height))
    return T.resize(T.pil_to_tensor(photo), [size], max_size=size * 1333 // 800)


class Detector(socrel.Pretrained):
    def __init__(self, device: torch.device) -> None:
        super().__init__(frozen=True)
        from transformers import DetrForObjectDetection

        with downloading(f"the detector {NAME}"), seeded(0, torch.device("cpu")):
            self.detr = DetrForObjectDetection.from_pretrained(NAME)
        self.normalise = socrel.Normalise([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        self.requires_grad_(False).to(device).to(memory_format=torch.channels_last).eval()
        self.precision = low_precision(True, device)

    def detect(self, image: Tensor, precision: torch.dtype | None = None) -> Tensors:
        """DETR's 100 guesses: boxes as fractions (100, 4), confidences and classes (100,)."""
        with autocast(self.device, precision):
            guesses = self.detr.model(self.normalise(image[None])).last_hidden_state[0].float()
        # The heads stay in float32: 16 bits would put a box's edges on a grid of several pixels.
        chances = self.detr.class_labels_classifier(guesses).softmax(-1)
        confidence, kind = chances[:, :-1].max(-1)  # the last class is "nothing"
        boxes = box_convert(self.detr.bbox_predictor(guesses).sigmoid(), "cxcywh", "xyxy")
        return boxes.clamp(0, 1), confidence, kind

    def detect_all(self, images: list[Tensor]) -> list[Tensors]:
        return [self.detect(image) for image in images]

    def detect_people(self, scene: Scene, region: Box, mirrored: bool) -> tuple[Tensor, Tensor]:
        """The boxes of DETR's people in a region, as fractions of it, and their confidences."""
        image = pixels(scene, PEOPLE_SIZE, region)
        found = self.detect(image.flip(-1) if mirrored else image, self.precision)
        boxes, confidence, kind = (x.cpu() for x in found)
        if mirrored:
            _, boxes = socrel.flip(image, boxes)
        return boxes[kind == PERSON], confidence[kind == PERSON]

    def people(self, scene: Scene, min_size: float | None = None) -> People:
        assert scene.kept is not None
        return find_people(partial(self.detect_people, scene), scene.kept[1], min_size)

    def add_objects(self, scenes: Sequence[Scene], cache: Cache) -> None:
        """Give each scene its detected objects, and the whole photo so that there is always one."""
        recall = Recall(self, cache, precision=None)
        for scene in tqdm(scenes, "finding objects", leave=False, disable=len(scenes) == 1):
            [(boxes, confidence, _)] = recall(self.detect_all, [pixels(scene, FULL_SIZE)])
            scene.objects = [(0.0, 0.0, 1.0, 1.0), *map(tuple, boxes[confidence > 0.7].tolist())]
