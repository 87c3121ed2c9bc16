"""Runs the arms of an assignment's experiment over three seeds, and compares them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from comparison import Run, compare
from tqdm import tqdm

SEEDS = [0, 1, 2]


def check(holds: Callable[[], Any], requirement: str) -> None:
    """A quick test of the arm that the student wrote, before minutes are spent on it."""
    try:
        print(f"{'Right' if holds() else 'Wrong'}: {requirement}")
    except NotImplementedError:
        print("Your arm, or a function that it calls, is not written yet.")


def run(arms: dict[str, Any], trial: Callable[[Any, int], Run]) -> dict[str, list[Run]]:
    """trial(arm, seed) trains and tests one model. An arm with a blank in it is left out."""
    runs = {}
    for name, arm in arms.items():
        try:
            seeds = []
            for seed in tqdm(SEEDS, name, leave=False):
                torch.manual_seed(seed)
                seeds.append(trial(arm, seed))
            runs[name] = seeds
        except NotImplementedError:
            print(f"{name} is left out: it needs something that is not written yet.")
    return runs


def report(
    runs: dict[str, list[Run]], metrics: Sequence[str] = ("mAP", "accuracy"), paired: bool = False
) -> None:
    """Each arm's test scores, and its difference from the first arm, with a 95% interval."""
    original, *others = runs
    for metric in metrics:
        scores, gains = compare(runs, [(name, original) for name in others], metric, paired)
        print(f"\n{metric:24}  mean   each seed          minus {original}")
        for name, seeds in scores.items():
            line = f"{name:24}{seeds.mean():6.1f}  " + "".join(f"{x:6.1f}" for x in seeds)
            if gain := gains.get(f"{name} minus {original}"):
                line += f"  {gain.value:+.1f} ({gain.low:+.1f} to {gain.high:+.1f})"
            print(line)
