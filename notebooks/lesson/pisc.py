"""PISC's boxes and labels, with no photo. Where they cannot be had, the toy world stands in.

The assignments' handouts hold a copy of this file, so it imports nothing of the lessons.
"""

import os
from pathlib import Path

import data_prep
from socrel_kit.data.downloads import fetch_annotations
from socrel_kit.util.errors import UserError

STAND_IN = (
    "PISC's annotations could not be fetched, so the toy world stands in. The code runs, but the "
    "text describes PISC, and the toy world's boxes say little about its relations."
)


def find(root: Path) -> tuple[str, str]:
    """The settings `data` and `root`: those of PISC, fetched into root if need be, or the toy's."""
    if "SOCREL_TEST_DATA" in os.environ:
        return "pisc", str(Path(os.environ["SOCREL_TEST_DATA"], "pisc"))
    try:
        data_prep.read("pisc", root)
    except UserError:
        try:
            if os.environ.get("SOCREL_LESSON"):  # a test fetches nothing but weights
                raise UserError("not fetched")
            fetch_annotations("pisc", root)
        except UserError:
            print(STAND_IN)
            return "toy", ""
    return "pisc", str(root)
