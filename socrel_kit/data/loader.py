"""Scenes -> batches of tensors on a device."""

import os
import random
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms.v2 import functional as T
from tqdm import tqdm

from socrel import Batch, flip, to_device
from socrel_kit.data.augmentations import augment
from socrel_kit.data.scenes import Box, Scene
from socrel_kit.util.errors import UserError, note
from socrel_kit.util.hashing import digest

Request = tuple[Sequence[Scene], str | None, int | None]  # the arguments of Collator.__call__


def load_resized(scene: Scene, long_edge: int, only_shrink: bool = False) -> tuple[Tensor, Tensor]:
    """The photo (3, height, width) with its long edge at this length, and its boxes (N, 4)."""
    photo, boxes = scene.open(min_edge=long_edge)
    image = T.pil_to_tensor(photo)
    if not (only_shrink and max(photo.size) <= long_edge):
        width, height = scene.annotated_size or photo.size  # a stretched copy gets its shape back
        # A multiple of 32 leaves few shapes, and photos of one shape share a pass through the CNN.
        short_edge = 32 * max(1, round(long_edge * min(width, height) / max(width, height) / 32))
        shape = [short_edge, long_edge] if width > height else [long_edge, short_edge]
        image = T.resize(image, shape)
    return image, torch.from_numpy(boxes)


@dataclass
class Collator(Dataset):
    """Makes one batch from some scenes, with the photos as a model wants them."""

    views: int  # augmented views of each photo in a training batch; 0: no augmentation
    test_size: int = 1  # the long edge
    train_sizes: Sequence[int] = ()  # from which an augmented view draws its long edge
    distinct_views: int = 0  # of each photo over all the epochs, to be cached; 0: no limit
    with_objects: bool = False
    memo: dict[str, tuple[Tensor, Tensor]] | None = None  # a dictionary keeps the resized photos

    def __call__(
        self, scenes: Sequence[Scene], seed: str | None = None, views: int | None = None
    ) -> tuple[Batch, Tensor]:
        """A batch and its labels (Q,), with -1 where a pair has none. A seed augments it.
        A photo's views depend only on that and its name: not on its batch, worker or process."""
        views = self.views if views is None else views
        batch = self.make_batch(scenes, seed if views else None, views)
        labels = [scene.labels.get(pair, -1) for scene in scenes for pair in scene.pairs]
        return batch, torch.tensor(labels * (len(batch.boxes) // len(scenes)), dtype=torch.long)

    def make_batch(self, scenes: Sequence[Scene], seed: str | None, views: int) -> Batch:
        by_photo = []
        for scene in scenes:
            if seed is None:
                memo = {} if self.memo is None else self.memo
                if scene.name not in memo:
                    memo[scene.name] = load_resized(scene, self.test_size, only_shrink=views == 0)
                by_photo.append([memo[scene.name]])
                continue
            rng = random.Random(f"{seed}/{scene.name}")
            numbers = rng.sample(range(self.distinct_views or 2**31), views)
            rngs = [random.Random(f"{scene.name}/{number}") for number in numbers]
            by_photo.append(
                [augment(*load_resized(scene, r.choice(self.train_sizes)), r) for r in rngs]
            )
        ordered = [view for nth in zip(*by_photo) for view in nth]  # all first views, then second
        batch = Batch([image for image, _ in ordered], [boxes for _, boxes in ordered])
        batch.objects = [torch.tensor(x.objects) for x in scenes if self.with_objects and x.objects]
        batch.aspect_ratios = [x.size[0] / x.size[1] for x in scenes] * len(by_photo[0])
        return batch

    def __getitem__(self, request: Request) -> tuple[Batch, Tensor] | UserError:
        """The index is a whole request, so that one set of workers serves every epoch and split."""
        try:
            return self(*request)
        except UserError as error:  # raised in a worker, it would arrive wrapped in a traceback
            return error


@dataclass
class BoxCollator(Collator):
    """For a model that reads no pixels. Its one augmentation is the horizontal flip."""

    frame: str = "photo"  # or "group", the smallest box around all the people

    def make_batch(self, scenes: Sequence[Scene], seed: str | None, views: int) -> Batch:
        rows, aspect_ratios, flipped = [], [], []
        for view in range(views if seed else 1):
            for scene in scenes:
                left, top, right, bottom = self.frame_of(scene)
                width, height = right - left, bottom - top
                rows += [(*box, left, top, width, height) for box in scene.boxes]
                aspect_ratios.append(width / height)
                is_flipped = seed and (int(digest((seed, scene.name))[0], 16) + view) % 2
                flipped += [bool(is_flipped)] * len(scene.boxes)
        boxes, corner, size = torch.tensor(rows, dtype=torch.float32).split([4, 2, 2], dim=1)
        boxes = ((boxes - corner.repeat(1, 2)) / size.repeat(1, 2)).clamp(0, 1)
        boxes = torch.where(torch.tensor(flipped)[:, None], flip(boxes, boxes)[1], boxes)
        people = [len(scene.boxes) for scene in scenes] * (views if seed else 1)
        return Batch([], list(boxes.split(people)), aspect_ratios=aspect_ratios)

    def frame_of(self, scene: Scene) -> Box:
        if self.frame == "photo":
            return 0, 0, *scene.size
        x1, y1, x2, y2 = zip(*scene.boxes)
        return min(x1), min(y1), max(x2), max(y2)


def count_workers(asked: int, device: torch.device, batch_bytes: int) -> int:
    """Workers hand their batches over through /dev/shm, which containers often keep tiny."""
    usual = min(8, os.cpu_count() or 1) if device.type == "cuda" else 0
    workers = usual if asked < 0 else asked
    room = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else 2**62
    affordable = room // (3 * batch_bytes)  # each holds three batches at a time
    if workers > affordable:
        problem = (
            f"/dev/shm has {room / 1e6:.0f} MB free, which is enough for {affordable} workers."
        )
        if asked > 0:
            raise UserError(f"{problem} Set fewer, or enlarge it (docker run --shm-size 8g).")
        note(f"{problem} To load faster, enlarge it (docker run --shm-size 8g).")
    return min(workers, affordable)


def batch_scenes(scenes: Sequence[Scene], batch_size: int) -> list[list[Scene]]:
    """A batch is padded to its largest group, so one with a crowd is split to save memory."""
    max_edges = max(8192, batch_size * 16**2)
    batches: list[list[Scene]] = []
    people = 0  # in the last batch's largest group
    for scene in scenes:
        people = max(people, len(scene.boxes))
        photos = len(batches[-1]) + 1 if batches else 0
        if 0 < photos <= batch_size and photos * people**2 <= max_edges:
            batches[-1].append(scene)
        else:
            batches.append([scene])
            people = len(scene.boxes)
    return batches


class Loader:
    """A DataLoader whose workers persist, with a progress bar."""

    def __init__(
        self, collate: Collator, batch_size: int, workers: int, device: torch.device, progress: bool
    ) -> None:
        self.collate = collate
        self.batch_size = batch_size
        self.device = device
        self.progress = progress
        self.requests: list[Request] = []
        edge = (
            max([collate.test_size, *collate.train_sizes]) if collate.views else collate.test_size
        )
        workers = count_workers(workers, device, batch_size * max(1, collate.views) * 3 * edge**2)
        self.data_loader = DataLoader(
            collate,
            sampler=self.requests,
            batch_size=None,
            num_workers=workers,
            persistent_workers=workers > 0,
            generator=torch.Generator(),  # or it would draw from the caller's
        )

    def batched(self, scenes: Sequence[Scene]) -> list[list[Scene]]:
        return batch_scenes(scenes, self.batch_size)

    def __call__(
        self, batches: list, title: str, seed: str | None = None, views: int | None = None
    ) -> tqdm:
        """Each list of scenes as a batch and its labels."""
        self.requests[:] = [(scenes, seed, views) for scenes in batches]
        return tqdm(self.on_device(), title, len(batches), leave=False, disable=not self.progress)

    def on_device(self) -> Iterator[tuple[Batch, Tensor]]:
        for item in self.data_loader:
            if isinstance(item, UserError):
                raise item
            yield item[0].to(self.device), to_device(item[1], self.device)
