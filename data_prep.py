"""Annotation files and photos -> checked scenes. docs/data.md describes the formats.

python data_prep.py check --data pisc --root data/pisc
python data_prep.py download --data pisc --annotations-only
python data_prep.py label photos/ --out pairs.csv
"""

import json
import os
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from socrel_kit.data import downloads, duplicates
from socrel_kit.data.photos import PHOTO_SUFFIXES
from socrel_kit.data.scenes import SPLITS, Box, Data, Scene, scene_problems
from socrel_kit.data.splits import with_limit
from socrel_kit.data.tables import ReaderRules, read_table
from socrel_kit.data.toy import toy_world
from socrel_kit.evaluation.report import NEAR_DUPLICATES
from socrel_kit.util import flags
from socrel_kit.util.errors import UserError, raise_problems
from socrel_kit.util.files import files_below, read_text

if TYPE_CHECKING:  # it needs torch, which is slow to import, and checking a dataset does not
    from socrel_kit.settings import Config

PISC_CLASSES = {
    "fine": ["friends", "family", "couple", "professional", "commercial", "no relation"],
    "coarse": ["intimate", "non-intimate", "no relation"],
}
PIPA_DOMAINS = {
    "attachment": ["father-child", "mother-child", "grandpa-grandchild", "grandma-grandchild"],
    "reciprocity": ["friends", "siblings", "classmates"],
    "mating": ["lovers/spouses"],
    "hierarchical power": [
        "presenter-audience", "teacher-student", "trainer-trainee", "leader-subordinate",
    ],
    "coalitional groups": [
        "band members", "dance team members", "sport team members", "colleagues",
    ],
}  # fmt: skip
PIPA_PHOTOS = """PIPA's photos (12.8 GB) have no official host.
The README of https://github.com/verlab/Structural_Reasoning_SRR links a Google Drive folder with
four archives of them. Otherwise, crawler.py of https://github.com/coallaoh/PIPA_dataset fetches
those that are still on Flickr. Put them anywhere below the annotations' folder, such as:
  {root}/images/<album>_<photo>.jpg"""
DOWNLOADS = {
    "pisc": """To download and unpack PISC (7.3 GB, and as much again unpacked), run:
  python data_prep.py download --data pisc --root {root}
Or save every file of https://zenodo.org/record/1059155 in {root} and run the same command, which
then only unpacks. By hand, the photos' four parts must be joined first:
  cat images-00 images-01 images-02 images-03 | tar xz
It should end as:
  {root}/annotation_image_info.json
  {root}/relationship.json and relationship_split/   (--level fine)
  {root}/domain.json and domain_split/               (--level coarse)
  {root}/image/00000.jpg ...""",
    "pipa": """To download PIPA's annotations (7 MB), run:
  python data_prep.py download --data pipa --root {root}
"""
    + PIPA_PHOTOS,
}
WITHOUT_PHOTOS = """With no photos, you can train on the boxes alone:
  python data_prep.py download --data {name} --annotations-only --root {root}
  python train.py --model trgat-boxes --data {name} --root {root}
Or start with no download: --data toy"""


def how_to_get(name: str, root: Path) -> str:
    return f"{DOWNLOADS[name]}\n{WITHOUT_PHOTOS}".format(name=name, root=shlex.quote(str(root)))


class Folder:
    """A dataset's folder, in which files may lie deeper than the docs say."""

    def __init__(self, name: str, root: Path) -> None:
        self.name, self.root = name, root
        self.photos: dict[str, str] = {}
        self.others: list[Path] = []
        for file in files_below(root)[0]:
            stem, suffix = os.path.splitext(os.path.basename(file))
            if suffix.lower() in PHOTO_SUFFIXES:
                self.photos.setdefault(stem, file)
            else:
                self.others.append(Path(file))
        self.others.sort(key=lambda path: len(path.parts))

    def find(self, *patterns: str) -> Path:
        for pattern in patterns:
            for path in self.others:
                if fnmatch(path.as_posix().lower(), f"*{pattern}"):
                    return path
        problem = f"found no {patterns[0]} in {self.root}."
        if patterns[0].startswith("domain_split"):
            problem += " The coarse level's split is only in the whole download."
        raise UserError(f"{problem}\n{how_to_get(self.name, self.root)}")

    def photo(self, stem: str, usual_folder: str) -> Path:
        return Path(self.photos.get(stem) or f"{self.root}/{usual_folder}/{stem}.jpg")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON ({error}). Download it again.") from None


def read_pisc(root: Path, level: str, splits: Sequence[str] = SPLITS) -> Data:
    folder, kind = Folder("pisc", root), "relationship" if level == "fine" else "domain"
    info = {str(row["id"]): row for row in read_json(folder.find("annotation_image_info.json"))}
    labels_file = folder.find(f"{kind}.json")
    labels, data = read_json(labels_file), Data(PISC_CLASSES[level], {})

    def scene(key: str) -> Scene:
        row, photo = info[key], folder.photo(f"{int(key):05d}", "image")
        found = Scene(photo.name, photo, [tuple(box) for box in row["bbox"]])
        found.annotated_size = row["imgW"], row["imgH"]
        for pair, label in labels[key].items():  # "1 2": 4, all counted from 1
            a, b = sorted(int(person) - 1 for person in pair.split())
            if not (0 <= a < b < len(found.boxes) and 1 <= label <= len(data.classes)):
                raise ValueError(f'"{pair}": {label} is no pair of its people, or no class')
            if found.labels.setdefault((a, b), label - 1) != label - 1:
                raise ValueError(f'the pair "{pair}" has two labels')
        return found

    for split in splits:
        data.splits[split] = []
        keys = read_json(folder.find(f"{kind}_split/*{split}idx.json"))
        for key in dict.fromkeys(map(str, keys)):
            try:
                data.splits[split].append(scene(key))
            except KeyError:
                data.problems.append(
                    f"{labels_file}, photo {key}: its boxes or labels are missing."
                )
            except ValueError as error:
                data.problems.append(f"{labels_file}, photo {key}: {error}.")
    return data


def matched_lines(path: Path, pattern: str, form: str) -> list[tuple[str, tuple[str, ...]]]:
    """Each line's place, for messages, and the pattern's groups in it."""
    lines = [(n, line.strip()) for n, line in enumerate(read_text(path).splitlines(), 1)]
    found = [(f"{path}, line {n}", re.fullmatch(pattern, line)) for n, line in lines if line]
    raise_problems([f"{where}: expected {form}." for where, match in found if match is None])
    return [(where, match.groups()) for where, match in found if match]


def read_pipa_heads(path: Path) -> dict[str, list[tuple[str, Box]]]:
    """Each photo's heads as (place, (x, y, w, h)). The label files do not count subset 0."""
    heads = defaultdict(list)
    pattern, form = r"\s+".join([r"(-?\d+)"] * 8), "album photo x y w h identity subset"
    for where, (album, photo, *box, _, subset) in matched_lines(path, pattern, form):
        if subset != "0":
            heads[f"{album}_{photo}"].append((where, tuple(map(float, box))))
    return heads


def read_pipa(root: Path, level: str, splits: Sequence[str] = SPLITS) -> Data:
    folder = Folder("pipa", root)
    heads = read_pipa_heads(folder.find("all_data.txt", "index.txt"))
    fine = [name for names in PIPA_DOMAINS.values() for name in names]
    domain = [n for n, names in enumerate(PIPA_DOMAINS.values()) for _ in names]
    data = Data(fine if level == "fine" else list(PIPA_DOMAINS), {})

    def scene(stem: str) -> Scene:
        origins, boxes = map(list, zip(*heads[stem]))
        bodies: list[Box] = [(x - w, y, x + 2 * w - 1, y + 6 * h - 1) for x, y, w, h in boxes]
        photo = folder.photo(stem, "images")
        return Scene(photo.name, photo, bodies, origins=origins, heads=boxes)

    def people(body: int, split: str) -> list[tuple[str, tuple[str, ...]]]:
        # What PIPA's files call "test" is our validation split, and "eval" is our test split.
        theirs = {"train": "train", "val": "test", "test": "eval"}[split]
        path = folder.find(f"annotator_consistency3*/single_body{body}_{theirs}_16.txt")
        pattern = r".*f(\d+)_(\d+_\d+)\.jpg\s+(\d|1[0-5])"
        return matched_lines(path, pattern, "f<N>_<album>_<photo>.jpg and a label from 0 to 15")

    for split in splits:
        first, second = people(1, split), people(2, split)
        scenes: dict[str, Scene] = {}
        if len(first) != len(second):
            raise UserError(f"{root}: the two single_body files of {split} differ in length.")
        for (where, (one, stem, label)), (_, (other, *rest)) in zip(first, second):
            a, b = sorted((int(one) - 1, int(other) - 1))
            if rest != [stem, label] or not 0 <= a < b < len(heads[stem]):
                data.problems.append(f"{where}: disagrees with single_body2 or the head boxes.")
                continue
            scenes[stem] = scenes.get(stem) or scene(stem)
            scenes[stem].labels[a, b] = int(label) if level == "fine" else domain[int(label)]
        data.splits[split] = list(scenes.values())
    return data


def read(
    data: str = "toy",
    root: str | Path | None = None,
    level: str = "fine",
    splits: Sequence[str] = SPLITS,
    toy_photos: int = 400,
    rules: ReaderRules | None = None,
    use_cache: bool = True,
) -> Data:
    """The annotations of "toy", "pisc", "pipa" or a table's path, not yet checked."""
    rules = rules or ReaderRules()
    if data == "toy":
        found = toy_world(toy_photos, rules.toy_seed, level)
    elif data in DOWNLOADS:
        reader = read_pisc if data == "pisc" else read_pipa
        found = reader(Path(root or f"data/{data}").expanduser(), level, splits)
    elif Path(data).is_file():
        folder = Path(root).expanduser() if root else None
        found = read_table(Path(data), folder, rules, use_cache, only_test="train" not in splits)
    else:
        raise UserError(f"{data}: no such file. --data takes toy, pisc, pipa, a CSV or a JSON.")
    found.reader_version = rules.version
    return found


def find_duplicates(data: Data) -> list[str]:
    """List in data.duplicates each photo that an earlier split has too, and describe them."""
    split_of = {id(scene): split for split, scenes in data.splits.items() for scene in scenes}
    data.duplicates = {split: [] for split in data.splits}
    messages = []
    for first, *others in duplicates.group_duplicates(data.scenes):
        for copy in others:
            here, there = split_of[id(copy)], split_of[id(first)]
            if here != there:
                data.duplicates[here].append(copy)
                messages.append(
                    f"{(copy.origins or [copy.name])[0]}: one photo is in two splits: {copy.name} "
                    f"in {here} is a copy of {first.name} in {there}. Keep copies in one split."
                )
    return messages


def find_near_duplicates(data: Data, use_cache: bool) -> None:
    """List in data.near_duplicates each photo that resembles one in an earlier split."""
    duplicates.add_embeddings(data.scenes, use_cache)
    earlier: list[Scene] = []
    for split, scenes in data.splits.items():
        matches = duplicates.near_duplicates(scenes, earlier, duplicates.MIN_COSINE)
        data.near_duplicates[split] = [scene for scene, row in zip(scenes, matches) if row.any()]
        earlier += scenes


def pipa_size_problems(scene: Scene, width: int, height: int) -> list[str]:
    """PIPA was annotated at up to 1024 pixels, and Flickr's next size is 1600."""
    outside = [
        at for at, (x, y, *_) in zip(scene.origins, scene.heads) if x >= width or y >= height
    ]
    if not outside and max(width, height) < 1600:
        return []
    return [
        f"{(outside or scene.origins)[0]}: the head boxes do not fit {scene.source}, which is "
        f"{width} x {height}. Get the photo at PIPA's size (Flickr's 1024), or remove it and pass "
        "--skip-missing."
    ]


def percent_problems(scenes: list[Scene], name: str) -> list[str]:
    """Boxes in percent would pass as small ones in the top left corner of every photo."""
    sizes = [max(x.identity.size) for x in scenes if x.identity and not x.annotated_size]
    if not sizes or median(sizes) <= 125 or any(max(b) > 101 for x in scenes for b in x.boxes):
        return []
    return [
        f"{name}: no box passes 100, though the photos are larger. These look like percent: give "
        "pixels, by multiplying each x by its photo's width / 100 and each y by its height / 100."
    ]


def find_problems(
    data: Data, name: str, allow_duplicates: bool = False, use_cache: bool = True
) -> list[str]:
    """Every mistake in the annotations, and in the photos that are there."""
    problems = data.problems + duplicates.identify(data.scenes, use_cache)
    for scene in data.scenes:
        problems += scene_problems(scene, scene.identity.size if scene.identity else None)
        if scene.heads and scene.identity:
            problems += pipa_size_problems(scene, *scene.identity.size)
    problems += percent_problems(data.scenes, name)
    uses = Counter(scene.name for scene in data.scenes)
    problems += [f"{name}: {photo} is in two splits." for photo, n in uses.items() if n > 1]
    across_splits = find_duplicates(data)
    if name not in (*DOWNLOADS, "toy"):  # a published split stays as it is
        problems += [] if allow_duplicates else across_splits
        if len(data.splits) > 1 and not problems:
            find_near_duplicates(data, use_cache)
    remedy = "It needs at least one photo with a labelled pair."
    empty = [split for split, scenes in data.splits.items() if not scenes]
    return problems + [f"{name}: the {split} split is empty. {remedy}" for split in empty]


def require_valid(
    data: Data,
    name: str,
    root: str = "",
    skip_missing: bool = False,
    allow_duplicates: bool = False,
    use_cache: bool = True,
    needs_photos: bool = True,
    limit: int = 0,
) -> Data:
    """The data, once it is fit to use. Otherwise one error that lists every mistake."""
    missing = [scene for scene in data.scenes if needs_photos and scene.missing]
    total, absent = len(data.scenes), []
    if missing and len(missing) == total and name in DOWNLOADS:
        folder = Path(root or f"data/{name}")
        raise UserError(f"found the annotations but no photo.\n{how_to_get(name, folder)}")
    if skip_missing:
        present = {s: [x for x in scenes if not x.missing] for s, scenes in data.splits.items()}
        data.left_out = {s: len(data.splits[s]) - len(present[s]) for s in present}
        data.splits = present
    elif missing:
        absent = [f"{(x.origins or [name])[0]}: {x.source} is missing." for x in missing[:8]]
        absent += [
            f"{len(missing)} of {total} photos are missing. Check --root, "
            "or pass --skip-missing to use those that are there."
        ]
    if limit and "train" in data.splits and not data.is_small:  # so that the rest are never opened
        data.splits = with_limit(data, limit).splits
    if not needs_photos and name in DOWNLOADS:
        # Opening them all would take longer than the training. The test photos are identified, if
        # they are there, so that --compare can put this run beside those that read pixels.
        for scene in data.splits.get("train", []) + data.splits.get("val", []):
            scene.source = Path()
    raise_problems(absent + find_problems(data, name, allow_duplicates, use_cache))
    return data


def load(
    config: "Config",
    rules: ReaderRules | None = None,
    splits: Sequence[str] = SPLITS,
    check: bool = True,
) -> Data:
    """These splits of a run's data, validated, and with their objects if the model needs those."""
    rules, use_cache = rules or ReaderRules(), config.cache_gb > 0
    data = read(config.data, config.root, config.level, splits, config.toy_photos, rules, use_cache)
    data.splits = {split: data.splits[split] for split in splits}
    if not check:
        return data
    if len(data.classes) == 1 and "train" in splits:
        data.problems.append(f"{config.data}: every pair has the same relation; a model needs two.")
    from socrel_kit.models import recipe_of  # it imports torch, which is slow

    needs_sizes = config.frame == "photo" and not all(x.annotated_size for x in data.scenes)
    needs_photos = needs_sizes or recipe_of(config.model).cls.reads_pixels(config)
    options = config.skip_missing, rules.allows_duplicates, use_cache, needs_photos, config.limit
    require_valid(data, config.data, config.root, *options)
    if config.memory == "objects":
        from socrel_kit.pretrained.cache import DiskCache
        from socrel_kit.pretrained.detector import Detector
        from socrel_kit.util.devices import pick_device

        Detector(pick_device(config.device)).add_objects(data.scenes, DiskCache(config.cache_gb))
    return data


def describe(data: Data) -> str:
    sizes = ", ".join(f"{len(scenes)} {split}" for split, scenes in data.splits.items())
    if data.folds:
        sizes = f"{len(data.splits['train'])}, cross-validated in {len(data.folds)} folds"
    return f"photos: {sizes}" + (f", and {data.unlabelled} unlabelled" if data.unlabelled else "")


def counts(data: Data) -> dict[str, Any]:
    report: dict[str, Any] = {"classes": data.classes, "unlabelled_photos": data.unlabelled}
    for split, scenes in data.splits.items():
        labels = Counter(label for scene in scenes for label in scene.labels.values())
        report[split] = {
            "photos": len(scenes),
            "pairs": labels.total(),
            "missing_photos": sum(scene.missing for scene in scenes),
            "duplicates": len(data.duplicates[split]),
            "near_duplicates": len(data.near_duplicates.get(split, [])),
            "per_class": {name: labels[n] for n, name in enumerate(data.classes)},
        }
    return report


def check(name: str, root: str | None = None, level: str = "fine", as_json: bool = False) -> None:
    """Print the counts, and refuse any mistake but a missing photo."""
    data = read(name, root, level)
    raise_problems(find_problems(data, name))
    report = counts(data)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    keys = "photos", "missing_photos", "duplicates", "pairs"
    rows = [(key, [report[s][key] for s in SPLITS]) for key in keys]
    rows += [(f"  {c}", [report[s]["per_class"][c] for s in SPLITS]) for c in data.classes]
    width = max(len(label) for label, _ in rows)
    for label, cells in [("", list(SPLITS)), *rows]:
        print(label.ljust(width), *(f"{cell:>7}" for cell in cells))
    if data.unlabelled:
        print(f"Unlabelled photos, which are not used: {data.unlabelled}.")
    if data.drawn_split:
        print("The file has no split column, so this split was drawn.")
    if count := report["test"]["near_duplicates"]:
        print(NEAR_DUPLICATES.format(count))


def has_all_of_pisc(root: Path) -> bool:
    try:
        return not any(x.missing for level in PISC_CLASSES for x in read_pisc(root, level).scenes)
    except UserError:
        return False


def download_dataset(name: str, root: Path, annotations_only: bool) -> None:
    if annotations_only or name == "pipa":  # whose photos have no host to fetch them from
        downloads.fetch_annotations(name, root)
    elif (root / downloads.UNFINISHED).exists() or not has_all_of_pisc(root):
        try:
            downloads.download_pisc(root)
        except UserError as error:
            raise UserError(f"{error}\n{how_to_get(name, root)}") from None
    check(name, str(root))
    where = shlex.quote(str(root))
    if annotations_only:
        print(f"Next: python train.py --model trgat-boxes --data {name} --root {where}")
    elif name == "pipa":
        print(f"The annotations are in place. {PIPA_PHOTOS.format(root=where)}")
    else:
        print(f"PISC is in {root}. Its images-0* files, if there, may now be deleted.")


def download_weights_and_examples() -> None:
    """The weights of both presets and of the notebooks, by loading each once, and the example
    photos. Weights that cannot be had do not stop the rest."""
    from socrel_kit import models
    from socrel_kit.config import configure
    from socrel_kit.pretrained import detector
    from socrel_kit.util.devices import CPU

    configs: dict[str, Config] = {}
    problems = []
    for data, preset in ("toy", "laptop"), ("pisc", "laptop"), ("pisc", "paper"):
        cnn, clip = (configure(model, data, preset=preset) for model in ("trgat", "clip-zeroshot"))
        configs |= {cnn.backbone: cnn, f"CLIP {clip.clip}": clip}
    for name, config in configs.items():
        print(name, flush=True)
        try:
            models.build(config, ["friends", "family"], CPU)
        except UserError as error:
            problems.append(str(error))
    print(detector.NAME, flush=True)
    try:
        detector.Detector(CPU)
        for name, example in downloads.EXAMPLES.items():
            print(f"{downloads.fetch_example(name)}: {example['credit']}", flush=True)
    except UserError as error:
        problems.append(str(error))
    raise_problems(problems)


@flags.command
def main(argv: list[str] | None) -> None:
    args = flags.data_flags(argv)
    if args.action == "check":
        check(args.data, args.root, args.level, args.json)
    elif args.action == "label":
        from socrel_kit.inference.labelling import start_table  # it imports torch, which is slow

        start_table(Path(args.photos), Path(args.out), args.min_size)
    elif args.data:
        root = Path(args.root or f"data/{args.data}").expanduser()
        download_dataset(args.data, root, args.annotations_only)
    elif args.root or args.annotations_only:
        raise UserError("--root and --annotations-only are for a dataset. Add --data pisc or pipa.")
    else:
        download_weights_and_examples()


if __name__ == "__main__":
    main()
