"""A run's scores as text, with all that a reader needs in order not to be misled by them."""

from collections.abc import Sequence
from typing import Any

COUNTS = {
    "pairs": "pairs",
    "photos": "photos",
    "photos_left_out": "left out: missing",
    "photos_seen": "left out: seen by the run",
    "duplicates": "copies of an earlier split's",
    "near_duplicates": "like an earlier split's",
}


def number(value: float | None, signed: bool = False) -> str:
    if value is None:
        return "-"
    return f"{value:+z.1f}" if signed else f"{value:.1f}"


def with_interval(value: float | None, interval: list[float] | None, signed: bool = False) -> str:
    if interval is None:
        return number(value, signed)
    low, high = (number(x, signed) for x in interval)
    return f"{number(value, signed)} ({low} to {high})"


def markdown_table(lines: Sequence[Sequence[str]]) -> str:
    """The first line is the header."""
    header, *rows = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def near_duplicates_caution(count: int) -> str:
    return (
        f"{count} of the test photos closely resemble a training or validation photo, as the "
        "frames of a burst or of a fixed camera do.\nSo the score holds for more photos of the "
        "same scenes, and may be too high for new scenes."
    )


def cautions(split: str, scores: dict[str, Any]) -> list[str]:
    lines = []
    if lacking := [name for name, recall in scores["recall"].items() if recall is None]:
        effect = "mAP leaves that out" if scores["mAP"] is not None else "one class has no mAP"
        lines.append(f"{split} has no pair of: {', '.join(lacking)}; {effect}.")
    if split == "test" and scores.get("near_duplicates"):
        lines.append(near_duplicates_caution(scores["near_duplicates"]))
    if seen := scores.get("photos_seen"):
        lines.append(
            f"Left out {seen} of the photos, because the run trained or validated on them."
        )
    return lines


def table(metrics: dict[str, dict[str, Any]]) -> str:
    """metrics holds each split's scores, as in metrics.json."""
    splits = list(metrics.values())
    rows = [("", list(metrics))]
    for key in ("mAP", "accuracy", "transitivity"):
        rows.append((key, [with_interval(x[key], x["interval"][key]) for x in splits]))
    for name in splits[0]["recall"]:
        cells = [with_interval(x["recall"][name], x["interval"]["recall"][name]) for x in splits]
        rows.append((f"recall: {name}", cells))
    for key, title in COUNTS.items():
        if any(x.get(key) for x in splits):
            rows.append((title, [str(x.get(key, 0)) for x in splits]))
    width = max(len(title) for title, _ in rows)
    lines = [title.ljust(width) + "".join(x.rjust(25) for x in cells) for title, cells in rows]
    lines.append("\nIn brackets: the 95% interval over photos.")
    if untrained := splits[0].get("untrained"):
        lines.append(f"train has no pair of: {', '.join(untrained)}; the model cannot learn that.")
    for split, scores in metrics.items():
        lines += cautions(split, scores)
    return "\n".join(lines)


def epoch_line(row: dict[str, Any]) -> str:
    """A row of the history."""
    shown = [key for key in row if key not in ("epoch", "phase") and row[key] is not None]
    facts = [
        f"{key.replace('_', ' ')} {row[key]:.{1 if key.startswith('val_') else 3}f}"
        for key in shown
    ]
    return f"epoch {row['epoch']} ({row['phase']}): {', '.join(facts)}"
