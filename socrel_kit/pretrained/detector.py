"""Detecting people and objects with DETR."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torchvision.ops import box_convert
from torchvision.transforms.v2 import functional as T
from tqdm import tqdm

import socrel
from socrel_kit.data.scenes import Box, Scene
from socrel_kit.pretrained.cache import DiskCache, FeatureCache, Tensors
from socrel_kit.pretrained.person_filter import WHOLE, People, find_people
from socrel_kit.util.devices import amp_dtype, autocast, seeded
from socrel_kit.util.errors import downloading

NAME = "facebook/detr-resnet-50"
PERSON = 1  # COCO's class index
OBJECTS_SIZE = 800  # the short edge at which DETR was evaluated
PEOPLE_SIZE = 480  # the smallest at which it was trained, which is enough for people


def preprocess(scene: Scene, size: int, region: Box = WHOLE) -> Tensor:
    """A region of the photo, given as fractions, with its short edge at this size."""
    x1, y1, x2, y2 = region
    photo, _ = scene.open(min_edge=round(size / max(x2 - x1, y2 - y1)))
    photo = photo.crop((x1 * photo.width, y1 * photo.height, x2 * photo.width, y2 * photo.height))
    return T.resize(T.pil_to_tensor(photo), [size], max_size=size * 1333 // 800)


class Detector(socrel.Pretrained):
    def __init__(self, device: torch.device) -> None:
        super().__init__(frozen=True)
        from transformers import DetrForObjectDetection, logging

        # Its checkpoint has a few unused counters, which the library would list as a warning.
        verbosity = logging.get_verbosity()
        logging.set_verbosity_error()
        with downloading(f"the detector {NAME}"), seeded(0):
            self.detr = DetrForObjectDetection.from_pretrained(NAME)
        logging.set_verbosity(verbosity)
        self.normalise = socrel.Normalise([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        self.requires_grad_(False).to(device).to(memory_format=torch.channels_last).eval()

    def forward(self, images: list[Tensor], dtype: torch.dtype | None = None) -> list[Tensors]:
        """Each image's 100 detections: boxes as fractions (100, 4), scores and classes (100,)."""
        detections: list[Tensors] = []
        for image in images:
            with autocast(self.device, dtype):
                queries = self.detr.model(self.normalise(image[None])).last_hidden_state[0].float()
            # The heads stay in float32: 16 bits would round a box's edges by several pixels.
            probabilities = self.detr.class_labels_classifier(queries).softmax(-1)
            boxes = box_convert(self.detr.bbox_predictor(queries).sigmoid(), "cxcywh", "xyxy")
            scores, classes = probabilities[:, :-1].max(-1)  # the last class is "no object"
            detections.append((boxes.clamp(0, 1), scores, classes))
        return detections

    def detect_people(self, scene: Scene, region: Box, flipped: bool) -> tuple[Tensor, Tensor]:
        """The boxes of the people in a region, as fractions of it, and their scores."""
        image = preprocess(scene, PEOPLE_SIZE, region)
        [found] = self([image.flip(-1) if flipped else image], amp_dtype(True, self.device))
        boxes, scores, classes = (x.cpu() for x in found)
        if flipped:
            _, boxes = socrel.flip(image, boxes)
        return boxes[classes == PERSON], scores[classes == PERSON]

    def people(self, scene: Scene, min_size: float | None = None) -> People:
        assert scene.decoded is not None
        return find_people(partial(self.detect_people, scene), scene.decoded[1], min_size)

    def add_objects(self, scenes: Sequence[Scene], disk: DiskCache) -> None:
        """Give each scene its detected objects, and the whole photo so that there is always one."""
        feature_cache = FeatureCache(self, disk, dtype=None)
        for scene in tqdm(scenes, "finding objects", leave=False, disable=len(scenes) == 1):
            [(boxes, scores, _)] = feature_cache(self.forward, [preprocess(scene, OBJECTS_SIZE)])
            scene.objects = [WHOLE, *map(tuple, boxes[scores > 0.7].tolist())]
