"""Time each case beside its baseline. docs/results.md has the method and the figures.

    python scripts/bench.py [--json] [--device cuda] [--amp] [--random] [--operations] [CASE ...]
    python scripts/bench.py --commands SAMPLE ANNOTATIONS [CASE ...]    # see bench_commands.py
    python scripts/bench.py --costs SAMPLE [MODEL ...]    # the time and disk of full-size runs

Each side of a case runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

import bench_commands
import matmuls
import open_clip
import padded
import psutil
import timm
import torch
from torch.utils.flop_counter import FlopCounterMode

import data_prep
import socrel
import train
from data_prep import PIPA_DOMAINS, PISC_CLASSES
from socrel_kit import models
from socrel_kit.config import configure
from socrel_kit.data.loader import load_resized
from socrel_kit.data.scenes import SPLITS, Data, Scene
from socrel_kit.data.toy import toy_scene
from socrel_kit.evaluation.evaluate import predict_logits
from socrel_kit.models import MODELS, make_loader
from socrel_kit.pretrained import zoo
from socrel_kit.pretrained.corpora import load_corpora
from socrel_kit.pretrained.zoo import CachingZoo
from socrel_kit.runs.forecast import describe_cost, estimate_cost
from socrel_kit.util import devices
from socrel_kit.util.devices import amp_dtype, pick_device

# How many of PISC's fine training photos have 2, 3, ... 8 people.
GROUPS = {2: 7641, 3: 4382, 4: 2410, 5: 1223, 6: 627, 7: 357, 8: 185}
SHAPES = [(640, 480), (640, 427), (427, 640), (640, 640), (640, 427), (480, 640)]
CLASSES = {6: PISC_CLASSES["fine"], 16: [c for cs in PIPA_DOMAINS.values() for c in cs]}


def group_sizes(count, seed=0):
    return random.Random(seed).choices(list(GROUPS), list(GROUPS.values()), k=count)


def random_scene(name, path, people, shape=SHAPES[0], classes=6):
    rng, (w, h) = random.Random(name), shape
    corners = [(rng.uniform(0, 0.7 * w), rng.uniform(0, 0.4 * h)) for _ in range(people)]
    scene = Scene(name, path, [(x, y, x + 0.3 * w, y + 0.6 * h) for x, y in corners])
    scene.annotated_size = shape
    scene.labels = {pair: rng.randrange(classes) for pair in scene.pairs}
    return scene


class Bench:
    """One side of one case. A case gives its seconds, and numbers that both sides must share."""

    def __init__(self, side, args, folder):
        self.ours = side != "baseline"
        self.only_matmuls = side == "matmuls"
        self.args = args
        self.folder = folder
        self.device = pick_device(args.device)
        self.dtype = amp_dtype(args.amp, self.device)

    def config(self, model, **settings):
        shared = dict(preset="paper", device=self.args.device, amp=self.args.amp)
        return configure(model, "pisc", **shared | {"pretrained": not self.args.random} | settings)

    def autocast(self):
        return devices.autocast(self.device, self.dtype)

    def seconds(self, work):
        """Or, with --operations, the billions of operations in its matrix products."""
        if self.args.operations:
            with FlopCounterMode(display=False) as counter:
                work()
            return counter.get_total_flops() / 1e9
        wait = torch.cuda.synchronize if self.device.type == "cuda" else lambda: None
        if self.only_matmuls:
            return matmuls.matmul_seconds(work, wait)
        wait()
        began = time.perf_counter()
        work()
        wait()
        return time.perf_counter() - began

    def scenes(self, sizes, classes=6):
        """JPEG files in PISC's common shapes, with random boxes and labels."""
        scenes = []
        for n, people in enumerate(sizes):
            shape, path = SHAPES[n % len(SHAPES)], self.folder / f"{n}.jpg"
            toy_scene(str(n)).open()[0].resize(shape).save(path)
            scenes.append(random_scene(path.name, path, people, shape, classes))
        return scenes

    def model(self, config, classes, literal=None):
        build = partial(
            models.build, config, CLASSES[classes], self.device, models.make_cache(config)
        )
        if self.ours:
            return build()
        with patch.object(zoo, "fold_batch_norms"):
            model = build()
        model.forward = partial(literal, model)
        return model

    def graph_layers(self):
        reasoner = socrel.Reasoner(socrel.Settings(), 6).to(self.device)

        def step(seed):
            graph = socrel.Graph(group_sizes(16, seed), self.device)
            inputs = [torch.randn(len(at[0]), 2048) for at in (graph.person_at, graph.edge_at)]
            nodes, edges = (x.to(self.device).requires_grad_() for x in inputs)
            with self.autocast():
                if self.ours:
                    out = reasoner(nodes, edges, graph)
                    logits, nodes = out.logits, out.people
                else:
                    dense = graph.dense_people(nodes), graph.dense_edges(edges)
                    logits, nodes = padded.graph_layers(reasoner, *dense, graph)
            reasoner.zero_grad()
            (logits.sum() + nodes.sum()).backward()
            return logits

        logits = step(99)
        return self.seconds(lambda: [step(seed) for seed in range(10)]), logits

    def triangles(self):
        """The fastest of five epochs of trgat-boxes on 6,000 random photos. The baseline has no
        triangles."""
        config = configure("trgat-boxes", "pisc", device=self.args.device, epochs=1)
        config.triangles = self.ours
        scenes = [random_scene(str(n), None, size) for n, size in enumerate(group_sizes(6000))]
        model = models.build(config, CLASSES[6], self.device)
        return min(self.epochs(model, config, scenes, 6)[0] for _ in range(5)), None

    def trgat_step(self):
        """Two views of two photos; the paper's batch would only take longer. As a competent
        reader would have it, the photos are all landscape, a step has one scale, and neither side
        computes activations twice."""
        scenes = self.scenes(group_sizes(2))
        config = self.config("trgat", pretrained=False, recompute=False)
        model = self.model(config, 6, padded.trgat).train()
        optimizer = train.configure_optimizer(list(model.parameters()), config)
        labels = torch.tensor([c for x in scenes for c in x.labels.values()] * 2).to(self.device)

        def step(views):
            batch = socrel.Batch(*map(list, zip(*views * 2))).to(self.device)
            with self.autocast():
                out = model(batch)
            loss = model.loss(socrel.Output(out.logits.float(), out.people.float()), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss.item()

        squares = [
            (image[:, :128, :128], boxes) for image, boxes in (load_resized(x, 256) for x in scenes)
        ]
        loss = step(squares)  # no padding, so both sides must agree
        views = [load_resized(scene, 720) for scene in scenes]
        step(views)  # a first step also pays for memory that the process has never touched
        return self.seconds(lambda: step(views)), loss

    def consor(self, classes, photos, **settings):
        config = self.config("consor", batch_size=16, **settings)
        scenes = self.scenes(group_sizes(photos), classes)
        model = self.model(config, classes, padded.consor)
        model.prompts.embeddings  # noqa: B018 (the corpora are a case of their own)
        return model, config, scenes

    def consor_epochs(self, classes, class_last):
        return self.epochs(*self.consor(classes, 16, class_last=class_last), classes)

    def epochs(self, model, config, scenes, classes):
        """The seconds of the real training loop, without validation, and its first epoch's loss."""
        data, checkpoint = Data(CLASSES[classes], {"train": scenes}), {"history": []}
        args = model, config, data, make_loader(config), checkpoint, lambda _: None
        with patch.object(train, "validate", lambda *_: {"mAP": None, "accuracy": None}):
            return self.seconds(lambda: train.train_epochs(*args)), checkpoint["history"][0]["loss"]

    def embed_words(self):
        clip = CachingZoo(self.device, self.dtype, None).clip(self.config("consor"))
        clip, found = clip.to(self.device), []
        texts = [
            socrel.TEMPLATES[k][1].format(w) for k, words in load_corpora().items() for w in words
        ]

        def theirs(texts):
            parts = open_clip.tokenize(texts).to(self.device).split(32)
            with self.autocast():
                return torch.cat([clip.model.encode_text(part) for part in parts])

        return self.seconds(
            lambda: found.append((clip.embed_sentences if self.ours else theirs)(texts))
        ), found[0]

    def resnet(self):
        """Seconds for a photo through the backbone alone: a floor under GR2N's time."""
        net = timm.create_model("resnet101").to(self.device).eval().requires_grad_(False)
        x = torch.randn(4, 3, 448, 448)

        def step():
            with self.autocast():
                net(x.to(self.device))

        step()
        return self.seconds(lambda: [step(), step()]) / 8, None

    def new_photos(self, clip):
        if not self.ours:
            return self.resnet()
        return self.predict(*self.consor(6, 25, class_last=True, clip=clip)), None

    def crowd(self, name, people):
        config = self.config(name, pretrained=name != "trgat" and not self.args.random)
        return self.predict(self.model(config, 6), config, self.scenes([2, people])), None

    def predict(self, model, config, scenes):
        """Seconds for each photo after the first, which warms up. No photo is cached."""
        for network in model.modules():
            if hasattr(network, "feature_cache"):
                network.feature_cache.disk.keep_photos = False
        loader = make_loader(config)
        predict_logits(model, scenes[:1], loader)
        return self.seconds(lambda: predict_logits(model, scenes[1:], loader)) / (len(scenes) - 1)


CASES = {  # name: the method and its arguments
    "graph-layers": ["graph_layers"],
    "trgat-step": ["trgat_step"],
    "consor-6-classes": ["consor_epochs", 6, False],
    "consor-16-classes-class-last": ["consor_epochs", 16, True],
    "word-lists": ["embed_words"],
    "consor-predict-b32": ["new_photos", "ViT-B-32"],
    "consor-predict-b16": ["new_photos", "ViT-B-16"],
    "triangles": ["triangles"],
}
# The least ratio of the baseline's time to ours. For the cases with none, the baseline's operation
# count is too near to ours, and the target is to take at most 1.25 times the matrix products' time.
TARGETS = {"consor-16-classes-class-last": 8, "word-lists": 6, "consor-predict-b32": 2}
TARGETS |= {"consor-predict-b16": None, "triangles": 0.5}


def one_side(call, side, args):
    """In a fresh process: the seconds, the numbers to compare, and the peak memory in GB."""
    peak, me = [0], psutil.Process()

    def watch():
        while not time.sleep(0.02):
            peak[0] = max(peak[0], me.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SOCREL_CACHE"] = folder
        bench = Bench(side, args, Path(folder))
        seconds, numbers = getattr(bench, call[0])(*call[1:])
    memory = torch.cuda.max_memory_allocated() if bench.device.type == "cuda" else peak[0]
    numbers = None if numbers is None else torch.as_tensor(numbers).detach().float().cpu().numpy()
    return seconds, numbers, memory / 1e9


def measure(call, side, args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(one_side, call, side, args).result()


def compare(name, args):
    call, target = CASES[name], TARGETS.get(name)
    (ours_s, a, ours_gb), (baseline_s, b, baseline_gb) = (
        measure(call, x, args) for x in ("ours", "baseline")
    )
    if a is not None:
        tolerance = (0.1 if args.amp else 0.002) * abs(b).max()  # the cache rounds to float16
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance, msg=lambda m: f"{name}: {m}")
    times = dict(ours_s=ours_s, baseline_s=baseline_s, ratio=baseline_s / ours_s, target=target)
    has_floor = name not in TARGETS and not args.operations
    times["matmul_s"] = measure(call, "matmuls", args)[0] if has_floor else None
    return dict(case=name, **times, ours_gb=ours_gb, baseline_gb=baseline_gb)


def costs(root, names):
    """What each model's laptop run would forecast, from an empty cache, were these photos as many
    as PISC's or PIPA's, and with as many classes."""
    photos = cycle(data_prep.read("pisc", root).scenes)
    sizes = {"pisc": (6, [16828, 500, 1250]), "pipa": (16, [5857, 261, 2452])}
    for name, (data, (classes, counts)) in product(names, sizes.items()):
        splits = {split: list(islice(photos, n)) for split, n in zip(SPLITS, counts)}
        with tempfile.TemporaryDirectory() as folder:
            os.environ["SOCREL_CACHE"] = folder
            config = configure(name, data, preset="laptop", device="cpu")
            loader, cache = make_loader(config), models.make_cache(config)
            model = models.build(config, CLASSES[classes], loader.device, cache)
            cost = estimate_cost(model, config, Data(CLASSES[classes], splits), loader, cache)
            print(name, data, describe_cost(cost), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--crowds", action="store_true", help="instead, predict 2 to 100 people")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--amp", action="store_true", help="bfloat16 on both sides")
    parser.add_argument("--random", action="store_true", help="random weights: no download")
    parser.add_argument("--operations", action="store_true", help="count GFLOP, not seconds")
    parser.add_argument("--commands", nargs=2, type=Path, help="instead, whole commands")
    parser.add_argument("--costs", metavar="SAMPLE", type=Path, help="instead, forecast full sizes")
    args = parser.parse_args()
    if args.costs:
        costs(args.costs, args.cases or list(MODELS))
    elif args.commands:
        bench_commands.main(*(x.absolute() for x in args.commands), args.cases)
    elif args.crowds:
        for call in (
            ["crowd", m, n] for m in ("trgat", "consor", "socrel") for n in (2, 10, 30, 100)
        ):
            seconds, _, memory = measure(call, "ours", args)
            print(f"{call[1]:8}{call[2]:4} people{seconds:8.2f} s{memory:6.1f} GB", flush=True)
    elif args.json:
        print(json.dumps([compare(name, args) for name in args.cases or CASES], indent=2))
    else:
        print("GFLOP in place of seconds" if args.operations else "seconds")
        print(f"{'case':30}     ours     baseline   ratio  target  ours, GB  baseline, GB  matmuls")
        line = "{case:30}{ours_s:9.3f}{baseline_s:13.3f}{ratio:8.1f}{target!s:>8}"
        line += "{ours_gb:10.1f}{baseline_gb:14.1f}"
        for name in args.cases or CASES:
            row = compare(name, args)
            print(line.format(**row), f"{row['matmul_s']:8.3f}" if row["matmul_s"] else "")


if __name__ == "__main__":
    main()
