"""A detector's raw boxes -> one box for each person who matters.

An ordinary photo takes one pass of the detector. A panorama or a crowd is searched again in tiles,
and a huddle of people in a close-up. Boxes are fractions of the photo until the last step. The
thresholds were chosen on training and validation photos, with scripts/people.py.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou

from socrel_kit.data.photos import Size
from socrel_kit.data.scenes import Box

# A region of the photo, and whether to flip it -> boxes as fractions of it, and scores.
Detect = Callable[[Box, bool], tuple[Tensor, Tensor]]
POSSIBLE, LIKELY, SURE = 0.5, 0.75, 0.9  # scores
MIN_SIZE = 0.3  # of a person who matters, beside the largest
MIN_CHILD_SIZE = 0.2  # of one who is certainly there, and whose box overlaps such a person's
MAX_SPLITS = 5
WHOLE = (0.0, 0.0, 1.0, 1.0)


@dataclass
class People:
    """Boxes in pixels of the photo as shown, from left to right."""

    boxes: list[Box]
    left_out: list[Box] = field(default_factory=list)  # too small to matter
    incomplete: bool = False  # the detector has probably missed some


def intersections(a: Tensor, b: Tensor) -> Tensor:
    """(n, 4), (m, 4) -> (n, m, 2): the width and height of what each two boxes share."""
    top_left = torch.maximum(a[:, None, :2], b[:, :2])
    return (torch.minimum(a[:, None, 2:], b[:, 2:]) - top_left).clamp(min=0)


def share_a_head(a: Tensor, b: Tensor) -> Tensor:
    """(n, m). DETR often boxes a half-hidden person twice: with and without the hidden part."""
    size_a, size_b = a[:, None, 2:] - a[:, None, :2], b[:, 2:] - b[:, :2]
    shared_width = intersections(a, b)[..., 0]
    same_sides = shared_width / (size_a[..., 0] + size_b[:, 0] - shared_width) > 0.65
    same_top = (a[:, None, 1] - b[:, 1]).abs() < 0.05 * torch.minimum(size_a[..., 1], size_b[:, 1])
    return same_sides & same_top


def suppress_duplicates(found: Tensor, max_iou: float = 0.6) -> Tensor:
    """Non-maximum suppression of detections (n, 5): a box and its score. Earlier ones win,
    and a later box with the same head only extends the winner."""
    kept = found[:0]
    for row in found.split(1) if len(found) else []:
        if (box_iou(row[:, :4], kept[:, :4]) > max_iou).any():
            continue
        same_head = share_a_head(row[:, :4], kept[:, :4])[0]
        if same_head.any():
            kept[same_head, :2] = torch.minimum(kept[same_head, :2], row[:, :2])
            kept[same_head, 2:4] = torch.maximum(kept[same_head, 2:4], row[:, 2:4])
        else:
            kept = torch.cat([kept, row])
    return kept


def relative_sizes(found: Tensor) -> Tensor:
    """(n,): each person's size beside the largest's, where size is the root of the box's area."""
    sizes = box_area(found[:, :4]).sqrt()
    return sizes / sizes.max() if len(found) else sizes


def detect_in(detect: Detect, region: Box, flipped: bool = False) -> Tensor:
    """The possible people (n, 5) in a region, as fractions of the photo, by descending score."""
    boxes, scores = detect(region, flipped)
    x1, y1, x2, y2 = region
    boxes = boxes * torch.tensor([x2 - x1, y2 - y1] * 2) + torch.tensor([x1, y1] * 2)
    found = torch.cat([boxes, scores[:, None]], dim=1)[scores > POSSIBLE]
    return found[found[:, 4].argsort(descending=True)]


def is_truncated(found: Tensor, region: Box) -> Tensor:
    """(n,): the boxes that reach an edge of the region which is not an edge of the photo."""
    edges = torch.tensor(region)
    near = (found[:, :4] - edges).abs() < 0.01 * (edges[2:] - edges[:2]).repeat(2)
    return (near & (edges > 0) & (edges < 1)).any(1)


def is_unreliable(found: Tensor) -> bool:
    """Given many people, or tiny ones, DETR loses its confidence and then drops some."""
    people = suppress_duplicates(found)
    scores = people[relative_sizes(people) >= MIN_SIZE, 4]
    sure = int((scores > SURE).sum())
    return len(scores) - sure > max(2, sure) or len(scores) >= 16


def search(detect: Detect, size: Size, region: Box, splits: int = 0) -> tuple[Tensor, bool]:
    """The detections in a region, and whether some people were probably missed. A region that is
    too long or too crowded is halved, with an overlap, for as long as it has the pixels."""
    found = detect_in(detect, region)
    x1, y1, x2, y2 = region
    width, height = (x2 - x1) * size[0], (y2 - y1) * size[1]
    is_long = max(width, height) > 2.5 * min(width, height)
    unreliable = is_unreliable(found)
    if not (is_long or unreliable) or max(width, height) < 600 or splits == MAX_SPLITS:
        return found[found[:, 4] > LIKELY], unreliable

    dx, dy = (0.4 * (x2 - x1), 0) if width > height else (0, 0.4 * (y2 - y1))
    whole, cut, incomplete = [], [], False
    for tile in (x1, y1, x2 - dx, y2 - dy), (x1 + dx, y1 + dy, x2, y2):
        in_tile, missed = search(detect, size, tile, splits + 1)
        whole.append(in_tile[~is_truncated(in_tile, tile)])
        cut.append(in_tile[is_truncated(in_tile, tile)])
        incomplete |= missed
    people = suppress_duplicates(torch.cat(whole), max_iou=0.5)
    # Someone on the seam is cut in both tiles. Take a box for them only if they have none yet.
    for row in torch.cat([found[found[:, 4] > SURE], *cut]):
        covered = intersections(row[None, :4], people[:, :4]).prod(2).sum()
        if covered < 0.5 * box_area(row[None, :4]):
            people = torch.cat([people, row[None]])
    return people, incomplete


def find_occluded(detect: Detect, found: Tensor, people: Tensor) -> Tensor:
    """Two boxes for one prominent person show that people hide each other there. A flipped
    close-up of that huddle, below the adults' heads, may find a child in front of them."""
    boxes = people[:, :4]
    has_two_boxes = share_a_head(boxes, found[:, :4]).sum(1) > 1
    occluded = boxes[has_two_boxes & (relative_sizes(people) > 0.6)][:1]
    if not len(occluded):
        return people[:0]
    huddle = boxes[box_iou(occluded, boxes)[0] > 0]
    x1, y1 = huddle[:, :2].amin(0).tolist()
    x2, y2 = huddle[:, 2:].amax(0).tolist()
    margin = 0.1 * (x2 - x1)
    region = max(0, x1 - margin), y1 + 0.25 * (y2 - y1), min(1, x2 + margin), min(1, y2 + 0.05)
    closer = detect_in(detect, region, flipped=True)
    is_new = box_iou(closer[:, :4], boxes).amax(1) < 0.5
    return closer[is_new & (closer[:, 4] > LIKELY) & ~is_truncated(closer, region)]


def is_prominent(people: Tensor, min_size: float | None) -> Tensor:
    """(n,). By default someone small still matters if they touch someone large, as a child does."""
    sizes = relative_sizes(people)
    if min_size is not None:
        return sizes >= min_size
    is_large = sizes >= MIN_SIZE
    touches = (box_iou(people[:, :4], people[is_large, :4]) > 0).any(1)
    return is_large | (touches & (sizes >= MIN_CHILD_SIZE) & (people[:, 4] > 0.98))


def find_people(detect: Detect, size: Size, min_size: float | None = None) -> People:
    found, incomplete = search(detect, size, WHOLE)
    people = suppress_duplicates(found)
    people = suppress_duplicates(torch.cat([people, find_occluded(detect, found, people)]))
    people = people[(people[:, 0] + people[:, 2]).argsort()]
    keep = is_prominent(people, min_size)
    boxes = (people[:, :4].double() * torch.tensor(size * 2)).round(decimals=1)
    kept, left_out = (list(map(tuple, boxes[x].tolist())) for x in (keep, ~keep))
    return People(kept, left_out, incomplete)
