"""Scenes -> batches: resizing, the random views of training, and the loader."""

import math
import os
import random
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2 import functional as T
from torchvision.tv_tensors import BoundingBoxes

from socrel import Batch, flip, send
from socrel_kit.errors import UserError, note
from socrel_kit.registry import recipe_of
from socrel_kit.scenes import Scene
from socrel_kit.settings import Config


def load(scene: Scene, long_edge: int, only_shrink: bool = False) -> tuple[Tensor, Tensor]:
    """The photo (3, height, width) with its long edge at this length, and its boxes (N, 4)."""
    photo, boxes = scene.open(at_least=long_edge)
    image = T.pil_to_tensor(photo)
    if not (only_shrink and max(photo.size) <= long_edge):
        width, height = scene.frame or photo.size  # a copy that was stretched gets its shape back
        # A multiple of 32 leaves few shapes, and photos of one shape share a pass through the CNN.
        short_edge = 32 * max(1, round(long_edge * min(width, height) / max(width, height) / 32))
        shape = [short_edge, long_edge] if width > height else [long_edge, short_edge]
        image = T.resize(image, shape)
    return image, torch.from_numpy(boxes)


def tilt(image: Tensor, boxes: Tensor, degrees: float) -> tuple[Tensor, Tensor]:
    """Turn the photo about its centre. Each box becomes the smallest around its turned self."""
    height, width = image.shape[1:]
    size = torch.tensor([width, height, width, height])
    corners = BoundingBoxes(boxes * size, format="XYXY", canvas_size=(height, width))
    turned = T.rotate(corners, degrees).as_subclass(Tensor) / size
    if (turned[:, 2:] <= turned[:, :2]).any():  # someone in a corner would leave the photo
        return image, boxes
    return T.rotate(image, degrees, T.InterpolationMode.BILINEAR, fill=[128]), turned


def blur(image: Tensor, sigma: float) -> Tensor:
    return T.gaussian_blur(image, [2 * math.ceil(2 * sigma) + 1] * 2, [sigma] * 2)


def random_view(image: Tensor, boxes: Tensor, rng: random.Random) -> tuple[Tensor, Tensor]:
    """TRGAT's pairwise augmentation. Each step happens half of the time."""
    if rng.random() < 0.5:
        image, boxes = flip(image, boxes)
    if rng.random() < 0.5:
        image, boxes = tilt(image, boxes, rng.uniform(-5, 5))
    if rng.random() < 0.5:
        image = blur(image, rng.uniform(0.2, 1.0) * max(image.shape) / 600)
    return image, boxes


def views_of(config: Config) -> int:
    return recipe_of(config.model).cls.views(config)


def make_batch(
    scenes: Sequence[Scene], config: Config, seed: str | None = None, views: int | None = None
) -> tuple[Batch, Tensor]:
    """A batch and its labels (Q,), -1 where a pair has none. With a seed, a training batch, of as
    many random views of each photo as the model takes.

    A photo's views depend only on the seed and its name: not on its batch, worker or process.
    """
    views = views_of(config) if views is None else views
    by_photo = []
    for scene in scenes:
        if seed is None or views == 0:
            by_photo.append([load(scene, config.test_size, only_shrink=views == 0)])
            continue
        numbers = random.Random(f"{seed}/{scene.name}").sample(range(config.views or 2**31), views)
        rngs = [random.Random(f"{scene.name}/{number}") for number in numbers]
        by_photo.append([random_view(*load(scene, r.choice(config.train_sizes)), r) for r in rngs])
    in_order = [view for turn in zip(*by_photo) for view in turn]  # first views, then second
    batch = Batch([image for image, _ in in_order], [boxes for _, boxes in in_order])
    batch.objects = [torch.tensor(scene.objects) for scene in scenes if scene.objects]
    labels = [scene.labels.get(pair, -1) for scene in scenes for pair in scene.pairs]
    return batch, torch.tensor(labels * len(by_photo[0]), dtype=torch.long)


def in_groups(scenes: Sequence[Scene], size: int) -> list[list[Scene]]:
    """Batches of this many photos. A batch is padded to its largest group, so one with a crowd
    is cut short to bound the memory."""
    most_edges = max(8192, size * 16**2)
    groups: list[list[Scene]] = []
    for scene in scenes:
        longer = [*groups[-1], scene] if groups else []
        people = max((len(x.boxes) for x in longer), default=0)
        if longer and len(longer) <= size and len(longer) * people**2 <= most_edges:
            groups[-1] = longer
        else:
            groups.append([scene])
    return groups


Job = tuple[Sequence[Scene], str | None, int]  # make_batch's scenes, seed and views


@dataclass
class Maker(Dataset):
    """A dataset whose index is the whole job, so that one set of workers serves every pass."""

    config: Config

    def __getitem__(self, job: Job) -> tuple[Batch, Tensor] | UserError:
        scenes, seed, views = job
        try:
            return make_batch(scenes, self.config, seed, views)
        except UserError as error:  # raised in a worker, it would arrive wrapped in a traceback
            return error


def count_workers(config: Config, device: torch.device) -> int:
    """Workers hand their batches over through /dev/shm, which containers often keep tiny."""
    workers = config.workers
    if workers < 0:
        workers = min(8, os.cpu_count() or 1) if device.type == "cuda" else 0
    if workers == 0 or not os.path.isdir("/dev/shm"):
        return workers
    views = views_of(config)
    edge = max(config.test_size, *config.train_sizes) if views else config.test_size
    each = 3 * config.batch_size * max(1, views) * 3 * edge**2  # three batches of bytes at a time
    room = shutil.disk_usage("/dev/shm").free
    if workers * each <= room:
        return workers
    problem = (
        f"/dev/shm has {room / 1e6:.0f} MB free, and {workers} loading workers may need "
        f"{workers * each / 1e6:.0f}. Enlarge it (docker run --shm-size 8g)"
    )
    if config.workers > 0:
        raise UserError(f"{problem}, or --set workers={room // each}.")
    note(f"{problem} to load faster. Going on with {room // each}.")
    return room // each


class Loader:
    """Turns groups of scenes into batches on a device. Its workers live as long as it does."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.device = device
        self.views = views_of(config)
        self.jobs: list[Job] = []
        workers = count_workers(config, device)
        self.loader = DataLoader(
            Maker(config),
            sampler=self.jobs,
            batch_size=None,
            num_workers=workers,
            persistent_workers=workers > 0,
            generator=torch.Generator(),  # or it would draw from the caller's
        )

    def __call__(
        self, groups: Sequence[Sequence[Scene]], seed: str | None = None, views: int | None = None
    ) -> Iterator[tuple[Batch, Tensor]]:
        self.jobs[:] = [(group, seed, self.views if views is None else views) for group in groups]
        for item in self.loader:
            if isinstance(item, UserError):
                raise item
            batch, labels = item
            yield batch.to(self.device), send(labels, self.device)
