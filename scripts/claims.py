"""Trains what docs/results.md's scores and claims rest on, and prints its two tables.

python scripts/claims.py SAMPLE OUT            # both levels; it goes on where it stopped
python scripts/claims.py SAMPLE OUT coarse     # only train, and only this level
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import train
from socrel_kit.evaluation import compare, compare_report
from socrel_kit.evaluation.paper_report import TABLES
from socrel_kit.evaluation.report import number
from socrel_kit.util.markup import markdown_table

LEVELS = ["coarse", "fine"]
OTHERS = ["socrel", "clip-zeroshot", "clip-frozen", "consor-visual"]
ROWS = {x["title"]: x for name in ("trgat-1", "trgat-2", "consor-4") for x in TABLES[name]["rows"]}
ROWS["socrel"] = {"recipe": "socrel"}
SCORED = ["TRGAT-NCL", "CLIP-ZeroShot", "CLIP-Frozen", "ConSoR", "socrel"]
CLAIMS = [  # the row that should be higher, and the other
    ("TRGAT beats a GAT with residuals", "TRGAT", "GAT with residuals"),
    ("TRGAT beats the original GAT, which cannot tell pairs apart", "TRGAT, bare", "GAT"),
    ("TRGAT beats pairwise models", "TRGAT", "Pair CNN"),
    ("TRGAT beats GR2N", "TRGAT", "GR2N"),
    ("Triangles raise mAP", "TRGAT", "the same, no triangles"),
    ("Triangles raise transitivity", "TRGAT", "the same, no triangles"),
    ("Region attention helps", "+ region attention", "TRGAT, bare"),
    ("Spatial features help", "+ spatial features", "+ region attention"),
    ("Reweighting helps", "+ reweighting", "+ spatial features"),
    ("Node contrast helps TRGAT", "TRGAT-NCL", "TRGAT"),
    ("Node contrast helps GR2N", "GR2N-NCL", "GR2N"),
    ("ConSoR beats TRGAT", "ConSoR", "TRGAT-NCL"),
    ("ConSoR beats frozen CLIP", "ConSoR", "CLIP-Frozen"),
    ("Prompts help", "ConSoR", "ConSoR-Visual"),
    ("ConSoR beats zero-shot CLIP", "ConSoR", "CLIP-ZeroShot"),
    ("Ours: socrel beats TRGAT", "socrel", "TRGAT-NCL"),
    ("Ours: socrel beats ConSoR", "socrel", "ConSoR"),
]


def train_level(sample, out, level):
    data = ["--data", "pisc", "--root", sample, "--level", level, "--preset", "laptop"]
    seeds = ["--seed", "0", "1", "2"]

    for table in "trgat-1", "consor-3", "trgat-2":
        train.main(["--table", table, *data, *seeds, "--out", str(out / level)])
    for name in OTHERS:
        train.main(["--model", name, *data, *seeds, "--out", str(out / level / name)])


def print_tables(out):
    rows = {level: compare.read_tables(compare.finished_runs(out / level))[0] for level in LEVELS}

    def row(level, title):
        return compare.find_row(rows[level], ROWS[title]["recipe"])

    scores = [["level", "model", "mAP (95%)", "each seed", "accuracy", "transitivity"]]
    for level in LEVELS:
        for title in SCORED:
            x = row(level, title)
            each = ", ".join(number(run["mAP"]) for run in x.scores)
            others = [number(x.mean(key)) for key in ("accuracy", "transitivity")]
            scores.append([level, title, compare_report.cell(x.estimate("mAP")), each, *others])

    claims = [["claim", *LEVELS, "the papers'", "verdict"]]
    for claim, a, b in CLAIMS:
        key = "transitivity" if "transitivity" in claim else "mAP"
        ours = [row(level, a).minus(row(level, b), key) for level in LEVELS]
        pairs = [[ROWS[x].get("pisc", {}).get(level) for x in (a, b)] for level in LEVELS]
        theirs = ", ".join(number(x - y, signed=True) for x, y in pairs if x and y)
        cells = [compare_report.cell(x, signed=True) for x in ours]
        claims.append([claim, *cells, theirs or "-", verdict(ours)])
    for header, *lines in scores, claims:
        print(markdown_table(dict(zip(header, zip(*lines)))), end="\n\n")


def verdict(differences):
    words = {"higher": "supported", "lower": "contradicted", "undecided": "undecided"}
    found = [words[compare_report.verdict(x)] for x in differences]
    if found[0] == found[1]:
        return found[0]
    return ", ".join(f"{word} at {x}" for word, x in zip(found, LEVELS) if word != "undecided")


if __name__ == "__main__":
    sample, out, *only = sys.argv[1:]
    for level in only or LEVELS:
        train_level(sample, Path(out), level)
    if not only:
        print_tables(Path(out))
