"""Class names as people type them: which spellings are one class, and which look like typos."""

import re
import unicodedata
from collections import Counter
from itertools import permutations
from os.path import commonprefix

from socrel_kit.util.errors import UserError
from socrel_kit.util.files import normalise_text


def class_key(name: str) -> str:
    """What spellings of one class share: No relation, no_relation and no-relation; 3 and 3.0."""
    plain = normalise_text(
        unicodedata.normalize("NFKC", name)
    )  # full-width letters become usual ones
    visible = "".join(c for c in plain if unicodedata.category(c) != "Cf")
    visible = re.sub(r"(?<=\w)[.,;]$", "", visible)
    return re.sub(r"(?<=[^\W\d_])[\s_\-‐‑–]+(?=\w)|(?<=\d)\.0+$", "", visible)


def stem(word: str) -> str:
    """Without a plural s or doubled letters, which are the commonest typos."""
    return re.sub(r"(.)\1+", r"\1", word.removesuffix("s"))


def differing_letters(a: str, b: str) -> tuple[str, str]:
    """What is left of two words between their common beginning and their common end."""
    start = len(commonprefix([a, b]))
    end = len(commonprefix([a[start:][::-1], b[start:][::-1]]))
    return a[start : len(a) - end], b[start : len(b) - end]


def is_typo(name: str, other: str, is_rare: bool) -> bool:
    """Swapped or doubled letters are always a typo. One letter more, less or changed is a typo
    only in a name that is much rarer than the other, since it can also make a real word."""
    words = [re.split(r"[\W_]+", normalise_text(x)) for x in (name, other)]
    a, b = class_key(name), class_key(other)
    if len(words[0]) == len(words[1]):  # so that "team a" and "team b" are judged by a and b
        changed = [pair for pair in zip(*words) if pair[0] != pair[1]]
        a, b = changed[0] if len(changed) == 1 else (a, b)
    if len(b) < 5 or re.sub(r"\D", "", a) != re.sub(r"\D", "", b):
        return False
    for x, y in differing_letters(a, b), differing_letters(stem(a), stem(b)):
        if len(x) <= 2 and x == y[::-1]:
            return True
        is_gender = {x, y} == {"p", "m"} or {a[-1], b[-1]} == {"a", "o"}  # grandpa; hermano
        if is_rare and len(x) <= 1 and len(y) <= 1 and not is_gender:
            return True
    return False


def find_typos(uses: Counter[str]) -> dict[str, str]:
    """Each class name that looks like a typo -> the commoner name that was probably meant."""
    typos: dict[str, str] = {}
    for name, other in permutations(uses, 2):
        is_rare = uses[name] <= max(1, uses[other] / 3)
        if uses[name] <= uses[other] and other not in typos and is_typo(name, other, is_rare):
            typos[name] = other
    return typos


def match_classes(classes: list[str], known: list[str]) -> list[int]:
    """The index of each of some data's classes among a model's, or -1. The same spelling wins."""
    index = {class_key(name): n for n, name in enumerate(known)}
    index |= {normalise_text(name): n for n, name in enumerate(known)}
    return [index.get(normalise_text(x), index.get(class_key(x), -1)) for x in classes]


def class_indices(classes: list[str], known: list[str], source: str, model: str) -> list[int]:
    """match_classes, where a class that the model does not know is a mistake."""
    indices = match_classes(classes, known)
    if unknown := [name for name, n in zip(classes, indices) if n < 0]:
        raise UserError(f"{source} has the classes {unknown}, but {model} knows only {known}.")
    return indices
