"""From a folder of photos to a table that waits for its labels."""

from pathlib import Path

from tqdm import tqdm

from socrel_kit.data.photos import photos_below, read_photo
from socrel_kit.data.scenes import MAX_PEOPLE, Scene, scene_problems
from socrel_kit.inference.archive import PAIR_COLUMNS, name_in_table, pair_rows
from socrel_kit.inference.draw import PIXELS, draw_people
from socrel_kit.inference.predictions import INCOMPLETE
from socrel_kit.pretrained.detector import Detector
from socrel_kit.util.devices import pick_device
from socrel_kit.util.errors import UserError, note, raise_problems
from socrel_kit.util.figures import save_figure
from socrel_kit.util.files import check_may_draw, write_csv


def check_is_free(table: Path) -> None:
    if table.exists():
        raise UserError(f"{table} exists, and may hold labels. Name another with --out.")


def start_table(folder: Path, table: Path, min_size: float | None) -> None:
    """A row for each pair with its relation left empty, and a numbered picture of each photo."""
    check_is_free(table)
    photos = photos_below(folder)
    pictures = table.with_name(f"{table.stem}-pictures")
    detector = Detector(pick_device())
    rows, problems = [], []
    alone = left_out = 0
    for photo in tqdm(photos, "finding people", leave=False):
        picture = pictures / f"{photo.relative_to(folder)}.png"
        scene = Scene(photo.name, photo, [])
        try:
            check_may_draw(picture)
            scene.decoded = read_photo(photo, min_edge=PIXELS)
        except UserError as error:
            problems.append(str(error))
            continue
        people = detector.people(scene, min_size)
        scene.boxes = people.boxes
        left_out += len(people.left_out)
        if people.incomplete:
            note(f"{photo}: {INCOMPLETE}.")
        if len(scene.boxes) > MAX_PEOPLE:
            problems += scene_problems(scene, None)
            continue
        if not scene.pairs:
            alone += 1
            continue
        save_figure(draw_people(scene), picture)
        rows += pair_rows(scene, name_in_table(photo, table))
    if rows:
        check_is_free(table)  # again, for finding the people takes a while
        write_csv(table, [PAIR_COLUMNS, *rows], "utf-8-sig")
        print(
            f"Wrote {len(rows)} pairs to {table}. Fill in its relation column from the numbered "
            f"pictures in {pictures};\na row left empty is an unlabelled pair."
        )
    else:
        problems.append(f"no photo in {folder} shows two people, so there is nothing to label.")
    print(f"Photos with fewer than two people: {alone}. People left out as too small: {left_out}.")
    raise_problems(problems)
