"""Twelve public-domain photos of groups. The project holds none, and fetches each by checksum."""

import os
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_dir

from socrel_kit.fetching import fetch


class Collection(NamedTuple):
    name: str
    address: str


class Example(NamedTuple):
    collection: Collection
    maker: str
    sha256: str


GITHUB = "https://raw.githubusercontent.com"
VIEWING = f"{GITHUB}/distant-viewing/dvexplorer/93020f1d03a611728e5a6835fa3a4df3f22f9ab2/img"
POSE = f"{GITHUB}/IBM/MAX-Human-Pose-Estimator/7e1205e5edf04d258dc1d655aea02fc7c0b26ac6/samples"
FSA = Collection("Library of Congress, FSA/OWI negatives", f"{VIEWING}/fsaowi")
DOCUMERICA = Collection("US National Archives, the EPA's Documerica", f"{VIEWING}/documerica")
NASA = Collection("NASA", POSE)

EXAMPLES = {
    "LC-USF33-011879.jpg": Example(
        FSA, "Russell Lee, Louisiana, 1938",
        "849c7bf37ca7de4540d0fea86263be9c1c0f9d9b24792980e8bedcc545cebb87",
    ),
    "LC-USF34-052351.jpg": Example(
        FSA, "Marion Post Wolcott, North Carolina, 1939",
        "9409de4f1be242e4aa4018df5ee68d9262dc5f3a365bc0cfd614439f21e73ff2",
    ),
    "LC-USF34-053254.jpg": Example(
        FSA, "Marion Post Wolcott, Vermont, 1940",
        "6f45831e57029687a95927ee46cb579cb86123a0eeaaffe71586da25ce5acf46",
    ),
    "LC-USF34-110133.jpg": Example(
        FSA, "Arthur S. Siegel, Detroit, 1942",
        "bed425b954e6ccfbc78c404efb2c527f19a3d71a879307fdff8209de8e446f91",
    ),
    "LC-USW3-015163.jpg": Example(
        FSA, "John Collier, New Mexico, 1943",
        "f4d174972a313dd97df6fd9503a5f14410307ebfe9fcf52574d63b1db03d7d9f",
    ),
    "LC-USW3-017248.jpg": Example(
        FSA, "John Collier, New Mexico, 1943",
        "93d64c33b9f85dd63e1c796c5c893a0c818256847c2dc1aff35e43bcc022c8e2",
    ),
    "543863.jpg": Example(
        DOCUMERICA, "Bill Gillette, Colorado, 1972",
        "a76d930b99f975572376a0cf191b12b4fdcf1ab086b2da4333e87bb2158e3cc8",
    ),
    "547795.jpg": Example(
        DOCUMERICA, "Bob Smith, Dallas, 1972",
        "da06fc5b409f8210670dfd633d8296b7656347db8f69e143c00043618d25fe6d",
    ),
    "548696.jpg": Example(
        DOCUMERICA, "Flip Schulke, Florida, 1973",
        "80eaa618351deaa6b7c5cbfec7f5e453291e0314de1eaa7f7cf00c9d4af00727",
    ),
    "551126.jpg": Example(
        DOCUMERICA, "Harry Schaefer, West Virginia, 1973",
        "28902f097d6ba1d98c792982d01a778f1723926b3ccbf336ac399821fb15ad73",
    ),
    "552821.jpg": Example(
        DOCUMERICA, "John Messina, New Orleans, 1973",
        "c867e9022b34b47f3ccdc02ac46af5e94159cb66be2ddc1984a39d2c6f610add",
    ),
    "Pilots.jpg": Example(
        NASA, "The crew of Apollo 11, 1969",
        "e0c5671619d7622c4f897cd5d3b141814565651268b9266f377fb7f1f38fb9bc",
    ),
}  # fmt: skip


def examples_folder() -> Path:
    usual = Path(user_cache_dir("socrel"), "examples")
    return Path(os.environ.get("SOCREL_EXAMPLES") or usual).expanduser()


def address(name: str) -> str:
    return f"{EXAMPLES[name].collection.address}/{name}"


def credit(name: str) -> str:
    return f"{name}: {EXAMPLES[name].maker}. {EXAMPLES[name].collection.name}; public domain."


def example(name: str) -> Path:
    """The photo's file, which is fetched unless it is there already."""
    path = examples_folder() / name
    fetch(address(name), f"sha256:{EXAMPLES[name].sha256}", path, progress=False)
    return path
