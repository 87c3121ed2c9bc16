"""Annotation files and photos -> checked scenes. docs/data.md describes the formats.

python data_prep.py check --data pisc --root data/pisc
python data_prep.py download --data pisc
python data_prep.py label photos/ --out pairs.csv
"""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from socrel_kit import cli
from socrel_kit.copies import groups_of_copies, identify
from socrel_kit.errors import UserError, refuse
from socrel_kit.files import files_below, read_text
from socrel_kit.near_duplicates import add_embeddings, count_across_splits
from socrel_kit.photos import PHOTO_SUFFIXES
from socrel_kit.scenes import SPLITS, Box, Data, Scene, percent_problems, scene_problems
from socrel_kit.scoreboard import near_duplicates_caution
from socrel_kit.tables import Rules, read_table
from socrel_kit.toy import toy_world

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
    "pipa": """Download PIPA's three parts into this layout:
  {root}/all_data.txt
      head boxes, from https://github.com/coallaoh/PIPA_dataset
  {root}/annotator_consistency3(used in our paper)/single_body1_train_16.txt ...
      labels, from the Max Planck Institute for Informatics' "Social Relation Recognition" page
  {root}/images/<album>_<photo>.jpg
      photos, linked from the README of https://github.com/verlab/Structural_Reasoning_SRR""",
}


def how_to_get(name: str, root: Path) -> str:
    return f"{DOWNLOADS[name].format(root=root)}\nOr start with no download: --data toy"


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
        raise UserError(
            f"found no {patterns[0]} in {self.root}.\n{how_to_get(self.name, self.root)}"
        )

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
        found.frame = row["imgW"], row["imgH"]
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
    refuse([f"{where}: expected {form}." for where, match in found if match is None])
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
        theirs = {"train": "train", "val": "test", "test": "eval"}[split]  # not a slip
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
    rules: Rules | None = None,
    remember: bool = True,
) -> Data:
    """The annotations of "toy", "pisc", "pipa" or a table's path, not yet checked."""
    rules = rules or Rules()
    if data == "toy":
        found = toy_world(toy_photos, rules.toy_seed, level)
    elif data in DOWNLOADS:
        reader = read_pisc if data == "pisc" else read_pipa
        found = reader(Path(root or f"data/{data}").expanduser(), level, splits)
    elif Path(data).is_file():
        folder = Path(root).expanduser() if root else None
        found = read_table(Path(data), folder, rules, remember, only_test="train" not in splits)
    else:
        raise UserError(f"{data}: no such file. --data takes toy, pisc, pipa, a CSV or a JSON.")
    found.reader = rules.version
    return found


def find_copies(data: Data) -> list[str]:
    """List in data.copies each photo that an earlier split has too, and describe them."""
    split_of = {id(scene): split for split, scenes in data.splits.items() for scene in scenes}
    data.copies = {split: [] for split in data.splits}
    found = []
    for first, *others in groups_of_copies(data.scenes):
        for copy in others:
            here, there = split_of[id(copy)], split_of[id(first)]
            if here != there:
                data.copies[here].append(copy)
                found.append(
                    f"{(copy.origins or [copy.name])[0]}: one photo is in two splits: {copy.name} "
                    f"in {here} is a copy of {first.name} in {there}. Keep copies in one split."
                )
    return found


def find_problems(
    data: Data, name: str, allow_copies: bool = False, remember: bool = True
) -> list[str]:
    """Every mistake in the annotations, and in the photos that are there."""
    problems = data.problems + identify(data.scenes, remember)
    for scene in data.scenes:
        problems += scene_problems(scene, scene.identity.size if scene.identity else None)
    problems += percent_problems(data.scenes, name)
    uses = Counter(scene.name for scene in data.scenes)
    problems += [f"{name}: {photo} is in two splits." for photo, n in uses.items() if n > 1]
    copies = find_copies(data)
    if name not in (*DOWNLOADS, "toy"):  # a published split stays as it is
        problems += [] if allow_copies else copies
        if len(data.splits) > 1 and not problems:
            add_embeddings(data.scenes, remember)
            data.near_duplicates = count_across_splits(data.splits)
    remedy = "It needs at least one photo with a labelled pair."
    empty = [split for split, scenes in data.splits.items() if not scenes]
    return problems + [f"{name}: the {split} split is empty. {remedy}" for split in empty]


def ready(
    data: Data,
    name: str,
    root: str = "",
    skip_missing: bool = False,
    allow_copies: bool = False,
    remember: bool = True,
) -> Data:
    """The data, once it is fit to use. Otherwise one error that lists every mistake."""
    missing = [scene for scene in data.scenes if scene.missing]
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
    refuse(absent + find_problems(data, name, allow_copies, remember))
    return data


def counts(data: Data) -> dict[str, Any]:
    report: dict[str, Any] = {"classes": data.classes, "unlabelled_photos": data.unlabelled}
    for split, scenes in data.splits.items():
        labels = Counter(label for scene in scenes for label in scene.labels.values())
        report[split] = {
            "photos": len(scenes),
            "pairs": labels.total(),
            "missing_photos": sum(scene.missing for scene in scenes),
            "duplicates": len(data.copies[split]),
            "near_duplicates": data.near_duplicates.get(split, 0),
            "per_class": {name: labels[n] for n, name in enumerate(data.classes)},
        }
    return report


def check(name: str, root: str | None = None, level: str = "fine", as_json: bool = False) -> None:
    """Print the counts, and refuse any mistake but a missing photo."""
    data = read(name, root, level)
    refuse(find_problems(data, name))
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
    if data.drawn:
        print("The file has no split column, so this split was drawn.")
    if count := data.near_duplicates.get("test"):
        print(near_duplicates_caution(count))


def has_all_of_pisc(root: Path) -> bool:
    try:
        return not any(x.missing for level in PISC_CLASSES for x in read_pisc(root, level).scenes)
    except UserError:
        return False


def download_pisc(root: Path) -> None:
    from socrel_kit.archives import get_pisc, is_half_unpacked  # slow to import

    if is_half_unpacked(root) or not has_all_of_pisc(root):
        try:
            get_pisc(root)
        except UserError as error:
            raise UserError(f"{error}\n{how_to_get('pisc', root)}") from None
    check("pisc", str(root))
    print(f"PISC is in {root}. Its images-0* files, if there, may now be deleted.")


@cli.command
def main(argv: list[str] | None) -> None:
    args = cli.data_flags(argv)
    if args.action == "check":
        check(args.data, args.root, args.level, args.json)
    elif args.action == "label":
        from socrel_kit.labelling import start_table  # torch is slow, and a check needs none

        start_table(Path(args.photos), Path(args.out), args.min_size)
    elif args.data:
        download_pisc(Path(args.root or "data/pisc").expanduser())
    elif args.root:
        raise UserError("--root is a dataset's folder. Add --data pisc.")
    else:
        from socrel_kit.downloads import download_all

        download_all()


if __name__ == "__main__":
    main()
