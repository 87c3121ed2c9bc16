"""The papers' models by name: each paper's recipe, and what the laptop preset changes."""

from socrel_kit.baselines import ConSoROrRival, ZeroShot
from socrel_kit.registry import register
from socrel_kit.rivals import TRGATOrRival

# fmt: off
register(
    "trgat",  # its paper's recipe is the settings' defaults
    gat="original",
    laptop=dict(
        backbone="convnext_tiny.fb_in22k", finetune=False, train_sizes=(256, 288, 320),
        test_size=288, views=4, stride=32, channels=128, roi_size=2, map_size=16, dim=256,
        standardise_levels=True, photo_level=True, box_gaps=True, gentle_start=True, dropout=0.3,
        balance=0.5, optimizer="adamw", lr=5e-4, weight_decay=0.05, epochs=6, average=0.97,
        settle=0.85,
    ),
    toy=dict(
        backbone="resnet18.a1_in1k", train_sizes=(208, 224, 240), test_size=224, stride=8,
        channels=32, roi_size=5, dim=128, standardise_levels=False, photo_level=False,
        box_gaps=False, gentle_start=False, dropout=0.0, balance=0.0, lr=1e-3, batch_size=4,
        epochs=3, settle=0.0,
    ),
)(TRGATOrRival)

register(
    "consor",
    finetune=False, test_size=640, epochs=6, batch_size=32, optimizer="adamw", lr=1e-4,
    weight_decay=0.05, warmup=0.0, clip_grad=0.0, joint_width=512,
    laptop=dict(
        batch_size=8, lr=2e-4, warmup=0.1, clip_grad=1.0, average=0.98, class_last=True,
        cache_bits=8, gentle_start=True, max_scale=20, balance=0.5, epochs=4, settle=0.85,
    ),
    toy=dict(
        clip="ViT-B-32", toy_photos=300, cache_bits=16, gentle_start=False, max_scale=100,
        balance=0.0, epochs=6, settle=0.0,
    ),
)(ConSoROrRival)
# fmt: on

for rival in ("gat", "gr2n", "pairwise"):
    register(rival, like="trgat", reasoning=rival, contrast=0.0)(TRGATOrRival)

# From a gentle start, its linear classifier does not finish learning in the laptop's few epochs.
register("consor-visual", like="consor", classifier="linear", gentle_start=False)(ConSoROrRival)
register(
    "clip-frozen",
    like="consor-visual",
    side="none",
    interpersonal=0,
    contextual=0,
    global_fusion=False,
    laptop={"gentle_start": True},
    toy={"gentle_start": False},
)(ConSoROrRival)
register("clip-finetune", like="clip-frozen", finetune=True)(ConSoROrRival)
register("clip-zeroshot", test_size=640, toy={"clip": "ViT-B-32"})(ZeroShot)
