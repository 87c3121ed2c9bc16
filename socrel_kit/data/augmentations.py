"""TRGAT's data augmentation, which moves the boxes together with the photo."""

import math
import random

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as T
from torchvision.tv_tensors import BoundingBoxes

from socrel import flip


def rotate(image: Tensor, boxes: Tensor, degrees: float) -> tuple[Tensor, Tensor]:
    """Each box becomes the smallest upright one around its rotated self."""
    height, width = image.shape[1:]
    size = torch.tensor([width, height, width, height])
    in_pixels = BoundingBoxes(boxes * size, format="XYXY", canvas_size=(height, width))
    rotated = T.rotate(in_pixels, degrees).as_subclass(Tensor) / size
    if (rotated[:, 2:] <= rotated[:, :2]).any():  # someone in a corner would leave the photo
        return image, boxes
    return T.rotate(image, degrees, T.InterpolationMode.BILINEAR, fill=[128]), rotated


def blur(image: Tensor, sigma: float) -> Tensor:
    return T.gaussian_blur(image, [2 * math.ceil(2 * sigma) + 1] * 2, [sigma] * 2)


def augment(image: Tensor, boxes: Tensor, rng: random.Random) -> tuple[Tensor, Tensor]:
    if rng.random() < 0.5:
        image, boxes = flip(image, boxes)
    if rng.random() < 0.5:
        image, boxes = rotate(image, boxes, rng.uniform(-5, 5))
    if rng.random() < 0.5:
        image = blur(image, rng.uniform(0.2, 1.0) * max(image.shape) / 600)
    return image, boxes
