"""The papers' tables: each row as a model and its settings, beside the paper's own figures.

They are stated here and nowhere else. `python train.py --table NAME` trains one.
"""

from dataclasses import dataclass

COLUMNS = [("pisc", "coarse"), ("pisc", "fine"), ("pipa", "coarse"), ("pipa", "fine")]


@dataclass
class Line:
    """One row of a paper's table."""

    title: str
    recipe: str  # the model, then its settings as --set takes them
    scores: tuple[float | None, ...] = ()  # the paper's, by COLUMNS: mAP on PISC, accuracy on PIPA
    parameters: float | None = None  # the paper's count of trainable ones, in millions

    @property
    def model(self) -> str:
        return self.recipe.split()[0]

    @property
    def settings(self) -> dict[str, str]:
        return dict(word.split("=") for word in self.recipe.split()[1:])

    def score(self, data: str, level: str) -> float | None:
        return dict(zip(COLUMNS, self.scores)).get((data, level))


@dataclass
class Table:
    title: str
    against: str  # the title of the row that the others are compared with
    lines: list[Line]
    remark: str = ""

    def column(self, data: str, level: str) -> tuple[str, str] | None:
        """The paper's column that is nearest to this data, if it gives any score."""
        for column in (data, level), ("pisc", level), ("pisc", "fine"):
            if any(line.score(*column) is not None for line in self.lines):
                return column
        return None


def fine(score: float) -> tuple[None, float]:
    """A row that the paper scored only on PISC's fine level."""
    return None, score


# The laptop preset also tells an edge where its people stand, and weights the classes throughout.
# So a row without spatial features, or without reweighting, switches those off too.
NO_SPATIAL = "spatial_maps=false box_gaps=false"
NO_REWEIGHTING = "refit_epochs=0 balance=0"
BARE = f"region_attention=false spatial_maps=false {NO_REWEIGHTING}"
GAT = Line("GAT", f"gat layers=3 {BARE}", (81.3, 69.3))
PAIR_CNN = Line("Pair CNN", "pairwise", (65.1, 48.2, 65.9, 58.0))
GR2N = Line("GR2N", "gr2n", (83.1, 72.7, 72.3, 64.3))
OTHER_METHODS = (
    "Our Pair CNN is `pairwise`, the same idea on TRGAT's features. The paper's other rows are "
    "methods that this project does not have."
)

CONSOR = Line("ConSoR", "consor", (90.24, 85.80, 82.44, 76.38), 20.0)
VISUAL = Line("ConSoR-Visual", "consor-visual", (90.34, 84.62, 82.38, 75.84), 19.4)
VARIANTS = [
    Line("CLIP-ZeroShot", "clip-zeroshot", (36.20, 30.40, 34.80, 39.00), 0.0),
    Line("CLIP-Frozen", "clip-frozen", (86.60, 77.72, 78.72, 73.36), 7.6),
    Line("CLIP-Finetune", "clip-finetune", (88.22, 82.08, 77.82, 73.00), 157.0),
    VISUAL,
    Line("ConSoR-ObjDet", "consor memory=objects", (89.94, 84.76, 81.28, 76.24), 20.0),
    CONSOR,
]

TABLES = {
    "trgat-1": Table(
        "TRGAT, Table 1: other methods",
        "TRGAT",
        [
            Line("Pair CNN", "pairwise", (65.1, 48.2, None, 58.0)),
            Line("GR2N", "gr2n", (83.1, 72.7, None, 64.3)),
            Line("TRGAT", "trgat contrast=0", (86.1, 76.2, None, 64.8)),
            Line("GR2N-NCL", "gr2n contrast=0.1", (85.5, 75.5, None, 64.9)),
            Line("TRGAT-NCL", "trgat", (87.6, 78.2, None, 65.3)),
        ],
        OTHER_METHODS,
    ),
    "trgat-2": Table(
        "TRGAT, Table 2: ablations",
        "+ reweighting",
        [
            GAT,
            Line("TRGAT, bare", f"trgat contrast=0 {BARE} box_gaps=false", (85.7, 74.6)),
            Line(
                "+ region attention",
                f"trgat contrast=0 {NO_SPATIAL} {NO_REWEIGHTING}",
                (85.8, 74.9),
            ),
            Line("+ spatial features", f"trgat contrast=0 {NO_REWEIGHTING}", (86.1, 75.5)),
            Line("+ reweighting", "trgat contrast=0", (86.1, 76.2)),
            Line("the same, no triangles", "trgat contrast=0 triangles=false"),
        ],
        "The last row is ours. GAT has no edges either, so it cannot show what the triangles add.",
    ),
    "trgat-3": Table(
        "TRGAT, Table 3: the number of layers",
        "2 layers",
        [
            Line("1 layer", "trgat layers=1", fine(77.4)),
            Line("2 layers", "trgat layers=2", fine(78.2)),
            Line("3 layers", "trgat layers=3", fine(78.1)),
            GAT,
        ],
        "The paper also gives frames a second on its GPU.",
    ),
    "consor-3": Table(
        "ConSoR, Table III: other methods", "ConSoR", [PAIR_CNN, GR2N, CONSOR], OTHER_METHODS
    ),
    "consor-4": Table("ConSoR, Table IV: its variants", "ConSoR", VARIANTS),
    "consor-5": Table(
        "ConSoR, Table V: what its variants cost",
        "ConSoR",
        VARIANTS,
        "The paper's scores are its Table IV's. It also gives total parameters and GPU memory.",
    ),
    "consor-6": Table(
        "ConSoR, Table VI: the adapter against fine-tuning",
        "ConSoR",
        [
            Line(
                "ConSoR-Visual without MSAT",
                "consor-visual side=none finetune=true",
                (89.36, 83.58, 78.10, 72.98),
                102.0,
            ),
            VISUAL,
            Line(
                "ConSoR without MSAT",
                "consor side=none finetune=true",
                (66.94, 57.32, 66.46, 60.88),
                166.0,
            ),
            CONSOR,
        ],
    ),
    "consor-7": Table(
        "ConSoR, Table VII: side networks",
        "shared",
        [
            Line("none", "consor side=none", fine(83.4), 16.5),
            Line("text only", "consor side=text", fine(84.8), 18.9),
            Line("image only", "consor side=image", fine(84.5), 19.4),
            Line("two separate", "consor side=separate", fine(84.5), 21.8),
            Line("shared, on ViT and BERT", "consor encoders=vit-bert", fine(76.2), 20.0),
            Line("shared", "consor", fine(85.8), 20.0),
        ],
    ),
    "consor-8": Table(
        "ConSoR, Table VIII: the layers of CLIP that are fused",
        "all five",
        [
            Line("none", "consor fusion=none", fine(79.8)),
            Line("layer 0", "consor fusion=0", fine(80.2)),
            Line("layer 3", "consor fusion=3", fine(81.7)),
            Line("layer 6", "consor fusion=6", fine(82.6)),
            Line("layer 9", "consor fusion=9", fine(83.5)),
            Line("layer 12", "consor fusion=12", fine(84.1)),
            Line("layers 9, 12", "consor fusion=9,12", fine(85.1)),
            Line("layers 6, 9, 12", "consor fusion=6,9,12", fine(85.5)),
            Line("layers 3, 6, 9, 12", "consor fusion=3,6,9,12", fine(85.6)),
            Line("all five", "consor", fine(85.8)),
        ],
    ),
    "consor-fig5": Table(
        "ConSoR, Figure 5: reasoning, word lists and backbones",
        "the whole model",
        [
            Line("no interpersonal reasoning", "consor interpersonal=0"),
            Line("no contextual reasoning", "consor contextual=0"),
            Line("no global context fusion", "consor global_fusion=false"),
            Line("none of the three", "consor interpersonal=0 contextual=0 global_fusion=false"),
            Line("the whole model", "consor"),
            Line("no word list", "consor word_lists=none"),
            Line("scenes", "consor word_lists=scene"),
            Line("attributes", "consor word_lists=attribute"),
            Line("objects", "consor word_lists=object"),
            Line("emotions", "consor word_lists=emotion"),
            Line("all four lists", "consor"),
            Line("ViT-B/32", "consor clip=ViT-B-32"),
            Line("ViT-B/16", "consor clip=ViT-B-16"),
            Line("ViT-L/14", "consor clip=ViT-L-14"),
        ],
        "The paper gives these only as a chart, so there are no scores to quote.",
    ),
}
