"""One run's results, as text and as files, with what a reader needs in order not to be misled."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from socrel_kit.data.scenes import Data
from socrel_kit.evaluation.metrics import METRICS, labels_of
from socrel_kit.util.files import write_csv, write_json

COUNTS = {
    "pairs": "pairs",
    "photos": "photos",
    "photos_left_out": "left out: missing",
    "photos_seen": "left out: already seen",
    "duplicates": "duplicates across splits",
    "near_duplicates": "near-duplicates across splits",
}
NEAR_DUPLICATES = (
    "{} of the test photos closely resemble a training or validation photo, as the frames of a "
    "burst or of a fixed camera do.\nSo the score holds for more photos of the same scenes, and "
    "may be too high for new scenes."
)
CROSS_VALIDATED = (
    "There are too few photos to spare a test split, so these scores come from {}-fold "
    "cross-validation:\neach photo was predicted by a model of the other folds. The final model is "
    "trained on all of them."
)
PREDICTIONS = {"val": "predictions-val.csv", "test": "predictions.csv"}


def number(value: float | None, signed: bool = False) -> str:
    return "-" if value is None else format(value, "+z.1f" if signed else ".1f")


def with_interval(value: float | None, interval: Sequence | None, signed: bool = False) -> str:
    ends = " to ".join(number(x, signed) for x in interval or [])
    return number(value, signed) + (f" ({ends})" if ends else "")


def epoch_text(row: dict[str, Any]) -> str:
    """A row of the history."""
    shown = {key: x for key, x in row.items() if key not in ("epoch", "phase") and x is not None}
    parts = [
        f"{k.replace('_', ' ')} {x:.{1 if k.startswith('val_') else 3}f}" for k, x in shown.items()
    ]
    return f"epoch {row['epoch']} ({row['phase']}): {', '.join(parts)}"


def scores_text(metrics: dict[str, dict[str, Any]]) -> str:
    """metrics holds each split's scores, as in metrics.json."""
    test, folds = metrics["test"], metrics["test"].get("folds")
    columns = {"cross-validated": test} if folds else dict(metrics)
    if reference := test.get("reference"):
        columns[f"{reference['name']} alone"] = reference
    splits = list(columns.values())
    rows = {"": list(columns)}
    for key in METRICS:
        rows[key] = [with_interval(x[key], x["interval"][key]) for x in splits]
    for c in splits[0]["recall"]:
        rows[f"recall: {c}"] = [
            with_interval(x["recall"][c], x["interval"]["recall"][c]) for x in splits
        ]
    for key in (key for key in COUNTS if any(x.get(key) for x in splits)):
        rows[COUNTS[key]] = [str(x.get(key, 0)) for x in splits]
    width = max(map(len, rows))
    lines = [title.ljust(width) + "".join(x.rjust(25) for x in rows[title]) for title in rows]
    lines.append("\nIn brackets: the 95% interval over photos.")
    if folds:
        lines.append(CROSS_VALIDATED.format(folds))
    if reference:
        lines.append(
            f"{reference['name']} is scored untouched, on the same test photos and classes."
        )
    if untrained := metrics.get("val", {}).get("untrained"):
        lines.append(f"train has no pair of: {', '.join(untrained)}; the model cannot learn that.")
    for split, scores in metrics.items():
        if absent := [name for name, recall in scores["recall"].items() if recall is None]:
            effect = "mAP leaves that out" if scores["mAP"] is not None else "one class has no mAP"
            lines.append(f"{split} has no pair of: {', '.join(absent)}; {effect}.")
    if count := metrics["test"].get("near_duplicates"):
        lines.append(NEAR_DUPLICATES.format(count))
    if count := metrics["test"].get("photos_seen"):
        lines.append(
            f"Left out {count} of the photos, because the run trained or validated on them."
            if "val" not in metrics
            else f"Left out {count} of the photos, because the parent has already seen them."
        )
    return "\n".join(lines)


def prediction_rows(data: Data, split: str, probabilities: np.ndarray) -> list[list[Any]]:
    """They keep a table's own names, so that the user can join the two."""
    rows: list[list[Any]] = [["image", "a", "b", "label", *data.classes]]
    remaining = iter(probabilities)
    for scene in data.splits[split]:
        by_pair = dict(zip(sorted(scene.labels), remaining))
        for a, b in scene.typed_pairs or by_pair:
            pair = min(a, b), max(a, b)
            keys = scene.typed_name or scene.name, scene.id_of(a), scene.id_of(b)
            rows.append([*keys, data.classes[scene.labels[pair]], *by_pair[pair]])
    return rows


def write_results(
    folder: Path, data: Data, history: list[dict], metrics: dict, probabilities: dict
) -> None:
    """metrics and probabilities are by split."""
    from socrel_kit.evaluation.plots import plot_run  # matplotlib is slow to import
    from socrel_kit.util.figures import save_figure

    confusion = np.zeros([len(data.classes)] * 2, int)
    np.add.at(confusion, (labels_of(data.splits["test"]), probabilities["test"].argmax(1)), 1)
    title = "all pairs, cross-validated" if data.folds else "test pairs"
    save_figure(plot_run(history, confusion, data.classes, title), folder / "report.png")
    for split, values in probabilities.items():
        write_csv(folder / PREDICTIONS[split], prediction_rows(data, split, values))
    write_json(folder / "metrics.json", metrics)  # last, because it marks a finished run
