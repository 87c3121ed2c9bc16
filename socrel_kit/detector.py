"""Finding people and objects with DETR."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import box_area, box_convert, nms
from torchvision.transforms.v2 import functional as T
from tqdm import tqdm

import socrel
from socrel_kit.cache import Cache, Recall, Tensors
from socrel_kit.devices import autocast, low_precision, seeded
from socrel_kit.errors import downloading
from socrel_kit.scenes import Box, Scene

NAME = "facebook/detr-resnet-50"
PERSON = 1  # COCO's class number
FULL_SIZE = 800  # the short edge that DETR was evaluated at
PEOPLE_SIZE = 480  # the smallest that it was trained at, which is enough for people
MIN_SIZE = 0.3  # of a person who matters, beside the largest; chosen by tests/people.py


def pixels(scene: Scene, size: int) -> Tensor:
    photo, _ = scene.open(at_least=size)
    return T.resize(T.pil_to_tensor(photo), [size], max_size=size * 1333 // 800)


def persons(boxes: Tensor, confidence: Tensor, kind: Tensor) -> Tensor:
    """DETR's guesses -> one box for each person, (n, 4), from left to right."""
    sure = (kind == PERSON) & (confidence > 0.9)
    boxes = boxes[sure][nms(boxes[sure], confidence[sure], 0.7)]
    return boxes[(boxes[:, 0] + boxes[:, 2]).argsort()]


def prominence(boxes: Tensor) -> Tensor:
    """(n,): each person's size beside the largest's, where size is the root of the box's area."""
    sizes = box_area(boxes).sqrt()
    return sizes / sizes.max() if len(boxes) else sizes


class Detector(socrel.Pretrained):
    def __init__(self, device: torch.device) -> None:
        super().__init__(frozen=True)
        from transformers import DetrForObjectDetection

        with downloading(f"the detector {NAME}"), seeded(0, torch.device("cpu")):
            self.detr = DetrForObjectDetection.from_pretrained(NAME)
        self.normalise = socrel.Normalise([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        self.requires_grad_(False).to(device).to(memory_format=torch.channels_last).eval()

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

    def people(self, scene: Scene, min_size: float | None = None) -> tuple[list[Box], list[Box]]:
        """The people who matter, from left to right, and the minor ones, in pixels as shown."""
        assert scene.kept is not None
        found = self.detect(pixels(scene, PEOPLE_SIZE), low_precision(True, self.device))
        boxes = persons(*(x.cpu() for x in found))
        matters = prominence(boxes) >= (MIN_SIZE if min_size is None else min_size)
        boxes = (boxes.double() * torch.tensor(scene.kept[1] * 2)).round(decimals=1)
        return list(map(tuple, boxes[matters].tolist())), list(map(tuple, boxes[~matters].tolist()))

    def add_objects(self, scenes: Sequence[Scene], cache: Cache) -> None:
        """Give each scene its detected objects, and the whole photo so that there is always one."""
        recall = Recall(self, cache, precision=None)
        for scene in tqdm(scenes, "finding objects", leave=False, disable=len(scenes) == 1):
            [(boxes, confidence, _)] = recall(self.detect_all, [pixels(scene, FULL_SIZE)])
            scene.objects = [(0.0, 0.0, 1.0, 1.0), *map(tuple, boxes[confidence > 0.7].tolist())]
