"""One training loop and one evaluator, for every model.

python train.py --model trgat --data pipa
python train.py --eval runs/trgat-pipa
"""

from socrel_kit import cli

cli.start(__name__, "socrel-train", cli.train_flags)

import math
import os
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import data_prep
import socrel
from socrel_kit import compare, devices, metrics, models, processes, runs, scoreboard, seen, series
from socrel_kit.batches import Loader, in_groups
from socrel_kit.cache import Cache
from socrel_kit.config import configure, describe
from socrel_kit.copies import identify
from socrel_kit.detector import Detector
from socrel_kit.errors import UserError, refuse
from socrel_kit.files import check_may_draw, check_may_replace, write_json
from socrel_kit.fingerprints import Fingerprint
from socrel_kit.forecast import expected_cost
from socrel_kit.intervals import intervals
from socrel_kit.papers import TABLES
from socrel_kit.registry import load_plugins
from socrel_kit.scenes import SPLITS, Data, Scene
from socrel_kit.settings import MACHINE, Config, checked
from socrel_kit.tables import Rules, renumber

# --------------------------------------------------------------------------------------------------
# Evaluation
# --------------------------------------------------------------------------------------------------


@torch.no_grad()
def logits_of(
    model: socrel.Model,
    scenes: Sequence[Scene],
    config: Config,
    progress: bool = False,
    loader: Loader | None = None,
) -> Tensor:
    """(labelled pairs, C), photo by photo. Several processes each take a share of the photos."""
    model.eval()
    loader = loader or Loader(config, model.temperature.device)
    groups = in_groups(scenes, config.batch_size)
    me, many = processes.rank(), processes.count()
    mine = groups[me::many]
    bar = tqdm(loader(mine), "evaluating", len(mine), leave=False, disable=not progress)
    shares = processes.from_all([model(batch).logits[labels >= 0].cpu() for batch, labels in bar])
    logits = torch.cat([shares[n % many][n // many] for n in range(len(groups))])
    stop_unless(bool(logits.isfinite().all()))
    return logits


def stop_unless(finite: bool) -> None:
    if not finite:
        raise UserError(
            "the loss or the model's output is not finite, so the run stopped. It keeps its last "
            "whole epoch.\nStart another with a lower rate: --set lr=..."
        )


def calibrate(logits: Tensor, labels: Tensor, photos: int | None = None) -> Tensor:
    """The temperature at which softmax(logits / temperature) fits the labels best.

    A few photos can be fitted by any temperature, so each buys only 3% of distance from 1.
    """
    reach = min(math.log(100), 0.03 * (photos or len(labels)))
    grid = torch.linspace(-reach, reach, 401).exp()
    doubt = 1 / (len(labels) + 2)  # or a perfect validation score would ask for certainty
    losses = [F.cross_entropy(logits / t, labels, label_smoothing=doubt) for t in grid]
    return grid[torch.stack(losses).argmin()]


def evaluate(
    model: socrel.Model,
    data: Data,
    split: str,
    config: Config,
    progress: bool = False,
    loader: Loader | None = None,
) -> tuple[dict[str, Any], np.ndarray]:
    """A split's scores, and the probabilities (labelled pairs, C) behind them."""
    scenes = data.splits[split]
    probabilities = model.probabilities(logits_of(model, scenes, config, progress, loader)).numpy()
    scores = metrics.score(probabilities, scenes, data.classes)
    scores["interval"] = intervals(scores, probabilities, scenes)
    scores["photos_left_out"] = data.left_out.get(split, 0)
    scores["duplicates"] = len(data.copies.get(split, []))
    if data.near_duplicates.get(split):
        scores["near_duplicates"] = data.near_duplicates[split]
    return scores, probabilities


# --------------------------------------------------------------------------------------------------
# Training
# --------------------------------------------------------------------------------------------------


def learning_rate(config: Config, done: float, step: float) -> float:
    """A linear rise, then a cosine fall. done and step are shares of the whole phase."""
    rise = min(1, (done + step) / config.warmup) if config.warmup else 1
    return config.lr * rise * (1 + math.cos(math.pi * done)) / 2


class Trainer:
    """A model, its optimiser and its best weights so far. run_epoch() moves it one epoch on."""

    def __init__(self, config: Config, data: Data, progress: bool = False) -> None:
        self.config = config
        self.data = data
        self.progress = progress
        self.device = devices.pick_device(config.device)
        devices.check_trains_rightly(self.device)
        self.precision = devices.low_precision(config.amp, self.device)
        self.loader = Loader(config, self.device)
        ever_new_views = self.loader.views > 0 and config.views == 0  # they would never come back
        self.cache = Cache(config.cache_gb, keep_photos=not ever_new_views)
        self.model = models.build(config, data.classes, self.device, self.cache)
        self.parameters = models.trainable(self.model)
        self.takes_steps = self.model.takes_steps(config) and self.parameters > 0

        self.phases = ["train"]  # of each epoch; a model that takes no steps has just the one
        if self.takes_steps:
            self.phases = ["train"] * config.epochs
            if self.model.refit_layer(config):
                self.phases += ["refit"] * config.refit_epochs
        self.history: list[dict[str, Any]] = []
        self.best: dict[str, Tensor] = {}
        self.class_weights = self.weigh_classes(config.balance) if config.balance else None
        self.begin_phase("train")

    def weigh_classes(self, power: float) -> Tensor:
        """(C,): each class's rarity to this power, with a mean of 1 over the training pairs."""
        labels = torch.from_numpy(metrics.labels_of(self.data.splits["train"]))
        weights = socrel.inverse_frequency(labels, len(self.data.classes)) ** power
        return (weights / weights[labels].mean()).to(self.device)

    def begin_phase(self, phase: str) -> None:
        """A fresh optimiser and average, for the parameters that train now."""
        c = self.config
        self.phase = phase
        self.net: nn.Module = self.model
        self.learning = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self.average = {}
        if c.average and self.takes_steps:
            self.average = {name: p.detach().clone() for name, p in self.learning.items()}
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self.learning.values() if p.ndim > 1]},
            {"params": [p for p in self.learning.values() if p.ndim <= 1], "weight_decay": 0.0},
        ]  # biases, norms and gates do not decay
        options: dict[str, Any] = dict(lr=c.lr, weight_decay=c.weight_decay)
        if c.optimizer == "sgd":  # fused, it leaves its momentum uninitialised if step 1 is skipped
            self.optimizer: torch.optim.Optimizer = torch.optim.SGD(groups, momentum=0.9, **options)
        else:
            self.optimizer = torch.optim.AdamW(groups, fused=True, **options)
        # Small gradients vanish in float16, unless the loss is scaled up first.
        self.scaler = torch.GradScaler(self.device.type, enabled=self.precision == torch.float16)
        if processes.count() > 1 and self.takes_steps:  # without NCL, the last f_N has no gradient
            self.net = DistributedDataParallel(self.model, find_unused_parameters=True)

    def begin_refit(self) -> None:
        """TRGAT's reweighting: from the best weights, only the classifier trains on."""
        models.restore(self.model, self.best)
        self.model.requires_grad_(False)
        self.model.get_submodule(self.model.refit_layer(self.config) or "").requires_grad_(True)
        self.class_weights = self.weigh_classes(power=1)
        self.begin_phase("refit")

    def backward(self, batch: socrel.Batch, labels: Tensor, counted: bool = True) -> float:
        """The loss of a batch, with its gradient left in the parameters."""
        with devices.autocast(self.device, self.precision):
            out = self.net(batch)
        out = replace(out, logits=out.logits.float())  # the loss is worked out in float32
        if out.people is not None:
            out.people = out.people.float() if self.phase == "train" else None
        loss = self.model.loss(*processes.whole_batch(out, labels, counted), self.class_weights)
        self.optimizer.zero_grad()
        # DDP averages the processes' shares of the gradient, and we need their sum.
        self.scaler.scale(loss * processes.count()).backward()
        value = loss.item()
        stop_unless(math.isfinite(value))
        return value

    def update(self, rate: float, steps_done: int) -> None:
        if self.config.clip_grad:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.learning.values(), self.config.clip_grad)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.scaler.step(self.optimizer)
        self.scaler.update()
        decay = min(self.config.average, steps_done / (steps_done + 9))  # forget the random start
        for name, average in self.average.items():
            average.lerp_(self.learning[name].detach(), 1 - decay)

    def bar(self, groups: Sequence[Sequence[Scene]], title: str, seed: str | None = None) -> tqdm:
        views = self.loader.views
        if self.phase == "refit":
            views = min(views, 1)  # a second is only for the contrastive loss
        batches = self.loader(groups, seed, views)
        return tqdm(batches, title, len(groups), leave=False, disable=not self.progress)

    def prepare(self) -> dict[str, float]:
        """The model's own pass over the training photos, if it has one, in a fixed mixed order."""
        scenes = sorted(self.data.splits["train"], key=lambda scene: scene.name)
        random.Random(0).shuffle(scenes)
        bar = self.bar(in_groups(scenes, self.config.batch_size), "preparing")
        with bar, devices.seeded(self.config.seed, self.device):
            return self.model.eval().prepare(bar)

    def train_epoch(self, epoch: int) -> float:
        """One pass over the training photos; gives the mean loss.

        All its randomness comes from the seed and the epoch, so resuming needs no stored generator.
        """
        seed = f"{self.config.seed}/{epoch}"
        me = processes.rank()
        scenes = list(self.data.splits["train"])
        random.Random(seed).shuffle(scenes)
        groups = in_groups(scenes, self.config.batch_size)
        mine = [processes.my_share(group) for group in groups]
        steps_before = (epoch - self.phases.index(self.phase)) * len(groups)
        steps = self.phases.count(self.phase) * len(groups)

        self.model.train()
        losses = []
        bar = self.bar(mine, f"epoch {epoch + 1}", seed)
        with devices.seeded(random.Random(f"{seed}/{me}").getrandbits(63), self.device):
            torch.randint(2**62, ())  # stored runs spent the first draw, and must resume alike
            for n, (batch, labels) in enumerate(bar):
                losses.append(self.backward(batch, labels, counted=me < len(groups[n])))
                step = steps_before + n
                self.update(learning_rate(self.config, step / steps, 1 / steps), step)
                bar.set_postfix(loss=f"{np.mean(losses[-20:]):.3f}", refresh=False)
        return float(np.mean(losses))

    def swap_average(self) -> None:
        for name, average in self.average.items():
            self.learning[name].data, self.average[name] = average, self.learning[name].data

    def logits(self, scenes: Sequence[Scene], progress: bool = False) -> Tensor:
        return logits_of(self.model, scenes, self.config, progress, self.loader)

    def validate(self) -> dict[str, Any]:
        """Fit the temperature, and score the validation split."""
        scenes = self.data.splits["val"]
        logits = self.logits(scenes, self.progress)
        labels = torch.from_numpy(metrics.labels_of(scenes))
        self.model.temperature.copy_(calibrate(logits, labels, len(scenes)))
        return metrics.score(self.model.probabilities(logits).numpy(), scenes, self.data.classes)

    def is_best(self, val: dict[str, Any]) -> bool:
        key = self.config.select
        if key == "last" or val[key] is None:  # one class alone cannot choose an epoch by mAP
            return True
        first = int(self.config.settle * self.config.epochs)  # earlier ones could win only by luck
        return all(val[key] > row[f"val_{key}"] for row in self.history if row["epoch"] >= first)

    def run_epoch(self) -> dict[str, Any]:
        """Train for an epoch, score on validation, and keep the weights if they are the best."""
        epoch = len(self.history)
        if self.phases[epoch] != self.phase:
            self.begin_refit()
        facts: dict[str, float] = self.prepare() if epoch == 0 else {}
        if self.takes_steps:
            facts["loss"] = self.train_epoch(epoch)
        self.swap_average()
        val = self.validate()
        if self.is_best(val):
            self.best = models.snapshot(self.model)
        self.swap_average()
        row = {"epoch": epoch + 1, "phase": self.phase, "loss": None}
        self.history.append(row | {"val_mAP": val["mAP"], "val_accuracy": val["accuracy"]} | facts)
        return self.history[-1]

    @property
    def finished(self) -> bool:
        return len(self.history) >= len(self.phases)

    def state(self) -> dict[str, Any]:
        return {
            "weights": models.own_weights(self.model),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "average": self.average,
            "best": self.best,
            "history": self.history,
            "data": runs.annotations(self.data),
        }

    def resume(self, state: dict[str, Any]) -> None:
        self.best = state["best"]
        self.history = state["history"]
        if self.history[-1]["phase"] != self.phase:
            self.begin_refit()
        models.restore(self.model, state["weights"])
        self.optimizer.load_state_dict(state["optimizer"])
        if state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])
        self.average = {name: x.to(self.device) for name, x in state["average"].items()}


# --------------------------------------------------------------------------------------------------
# Whole runs
# --------------------------------------------------------------------------------------------------


@dataclass
class Result:
    model: socrel.Model  # with the weights that were best on validation
    config: Config
    data: Data
    history: list[dict[str, Any]]
    metrics: dict[str, dict[str, Any]]
    probabilities: np.ndarray  # of the labelled test pairs


def read_data(c: Config, rules: Rules, splits: Sequence[str] = SPLITS) -> Data:
    return data_prep.read(c.data, c.root, c.level, splits, c.toy_photos, rules, c.cache_gb > 0)


def made_ready(data: Data, c: Config, rules: Rules) -> Data:
    """The data, checked, and with its objects if the model looks at those."""
    remember = c.cache_gb > 0
    data = data_prep.ready(data, c.data, c.root, c.skip_missing, rules.allows_copies, remember)
    if c.memory == "objects":
        detector = Detector(devices.pick_device(c.device))
        detector.add_objects(data.scenes, Cache(0 if c.finetune else c.cache_gb))
    return data


def load_data(config: Config, rules: Rules | None = None) -> Data:
    rules = rules or Rules()
    data = read_data(config, rules)
    if len(data.classes) == 1:
        data.problems.append(f"{config.data}: every pair has the same relation; a model needs two.")
    return made_ready(data, config, rules)


def code_of(config: Config) -> str:
    """A hash of the code that computes a run's outputs: its model, its training and its scores."""
    return Fingerprint([models.recipe_of(config.model).cls, Trainer, evaluate]).hash()


def fit(
    config: Config,
    out: str | Path | None = None,
    resume: bool = False,
    data: Data | None = None,
    verbose: bool = False,
    progress: bool = False,
) -> Result:
    """Train, then score the best epoch on validation and test. Without out, no run is written.
    progress shows the bars without the text."""
    began = time.perf_counter()
    is_first = processes.rank() == 0  # of several processes, only the first writes
    say = processes.tell if verbose else lambda text: None
    folder = Path(out) if out else None
    stored = None
    if folder and resume and (folder / "config.json").exists():
        stored = runs.open_run(folder)
        runs.check_same_settings(stored, config)
        config = stored.config.changed(**{key: getattr(config, key) for key in {*MACHINE, "data"}})
    elif folder:
        runs.claim(folder)
    say(f"{config.model} on {config.data} ({config.level}), {describe(config)}")
    data = data or load_data(config, stored.rules if stored else None)
    say("photos: " + ", ".join(f"{len(scenes)} {split}" for split, scenes in data.splits.items()))
    if data.unlabelled:
        say(f"unlabelled photos, which are not used: {data.unlabelled}")
    code = code_of(config)
    trainer = Trainer(config, data, progress=(verbose or progress) and is_first)
    precision = str(trainer.precision or torch.float32).removeprefix("torch.")
    say(f"{trainer.parameters:,} trainable parameters, on {trainer.device} in {precision}")

    state = None
    if folder:
        identify(data.scenes, config.cache_gb > 0)  # the caller's own data may not be yet
    if stored:
        runs.check_same_code(stored, trainer.model)
        state = runs.load_progress(stored, data)
    if state:
        trainer.resume(state)
        began -= state["seconds"]
        left = (len(trainer.phases) / len(trainer.history) - 1) * state["seconds"]
        say(f"resuming after epoch {len(trainer.history)}, with at most {left / 60:.0f} min to go")
    elif verbose:
        say(expected_cost([(trainer, 1)], began))
    processes.from_all(None)  # everyone has read the folder before the first process writes to it
    if not is_first:
        folder = None
    if folder:
        runs.begin(folder, config, data, trainer.model, code, stored)

    while not trainer.finished:
        say(scoreboard.epoch_line(trainer.run_epoch()))
        if folder:
            runs.save_state(folder, trainer.state() | {"seconds": time.perf_counter() - began})
            runs.save_best(folder, trainer.best, trainer.history)

    result = final_result(trainer)
    if folder:
        runs.save_best(folder, trainer.best, trainer.history)
        cost = {"parameters": trainer.parameters, "minutes": (time.perf_counter() - began) / 60}
        with runs.writing(folder):
            write_json(folder / "cost.json", cost)
            write_results(folder, result)
    say(f"\n{scoreboard.table(result.metrics)}\n" + (f"\nsaved in {folder}" if folder else ""))
    return result


def final_result(trainer: Trainer) -> Result:
    model, data, config = trainer.model, trainer.data, trainer.config
    models.restore(model, trainer.best)
    val, _ = evaluate(model, data, "val", config, trainer.progress, trainer.loader)
    test, probabilities = evaluate(model, data, "test", config, trainer.progress, trainer.loader)
    trained = set(metrics.labels_of(data.splits["train"]))
    val["untrained"] = [name for n, name in enumerate(data.classes) if n not in trained]
    return Result(model, config, data, trainer.history, {"val": val, "test": test}, probabilities)


def write_results(folder: Path, result: Result) -> None:
    from socrel_kit import drawing  # slow to import, and needed only here

    scenes, classes = result.data.splits["test"], result.data.classes
    runs.write_predictions(folder, result.probabilities, scenes, classes)
    predicted = result.probabilities.argmax(1)
    counts = metrics.confusion(predicted, metrics.labels_of(scenes), len(classes))
    drawing.save(drawing.report(result.history, counts, classes), folder / "report.png")
    write_json(folder / "metrics.json", result.metrics)  # last: it marks a finished run


def overridden(run: runs.Run, settings: dict[str, Any], free: set[str], advice: str) -> Config:
    """A run's own settings. Those given again must agree with them, unless they are free."""
    settings = checked(settings, models.recipe_of(run.config.model).kinds)
    stored = run.config.flat()
    fixed = [key for key in settings if key not in free and settings[key] != stored[key]]
    refuse([f"{run.folder} has {k}={stored[k]}, not {settings[k]}. {advice}" for k in fixed])
    return run.config.changed(**settings)


def train(settings: dict[str, Any], out: str | None = None, resume: bool = False) -> Result:
    """What the command line does with the settings that it was given."""
    model, data = settings.get("model", "trgat"), settings.get("data", "toy")
    folder = Path(out) if out else runs.default_folder(model, data, resume)
    if resume and (folder / "config.json").exists():
        free = MACHINE | {"data"} if os.path.isfile(data) else MACHINE  # a table may have moved
        advice = "Resume with the same settings, or choose another --out."
        config = overridden(runs.open_run(folder), settings, free, advice)
    elif resume and any(folder.glob("**/seed-*/config.json")):
        raise UserError(f"{folder} holds several runs. Repeat the command that began them.")
    else:
        config = configure(**settings)
    with processes.joined(devices.pick_device(config.device)):
        return fit(config, folder, resume, verbose=True)


def train_seeds(settings: dict[str, Any], seeds: list[int], out: str | None, resume: bool) -> None:
    config = configure(**settings)
    folder = Path(out) if out else runs.default_folder(config.model, config.data, resume)
    jobs = series.seed_jobs(config, seeds, folder)
    if series.finish(jobs, folder, code_of, load_data, Trainer, fit):
        print(f"\n{compare.markdown(compare.rows_of([job.folder for job in jobs]))}")


def train_table(
    name: str, settings: dict[str, Any], seeds: list[int] | None, out: str | None
) -> None:
    from socrel_kit import beside  # slow to import, and needed only here

    settings = dict(settings)
    seeds = seeds or [settings.pop("seed", 0)]
    data, level = Path(settings.get("data", "toy")).stem, settings.get("level", "fine")
    folder = Path(out or f"runs/tables-{data}-{level}")
    rows = series.table_jobs(TABLES[name], settings, seeds, folder)
    beside.check_may_write(name, folder)
    if series.finish(
        [job for row in rows for job in row], folder, code_of, load_data, Trainer, fit
    ):
        print(f"\n{beside.write(name, [[job.folder for job in row] for row in rows], folder)}")
        print(f"\nsaved as {folder / name}.md, .csv and .png")


def compare_runs(folder: str, against: str | None, draw: str | None) -> None:
    if draw:
        check_may_draw(Path(draw))
    rows = compare.compare(folder)
    print(compare.markdown(rows, against))
    if draw:
        from socrel_kit import charts, drawing  # slow to import, and needed only here

        drawing.save(charts.comparison(compare.with_baselines(rows, against)), Path(draw))


def evaluate_run(
    run: str | Path, settings: dict[str, Any], out: str | None = None, most_mistakes: int = 0
) -> Result:
    """Score a stored run on the test photos that it has not seen. Its own files are left alone."""
    stored = runs.open_run(Path(run))
    defaults = {"device": "auto"}
    other_data = str(settings.get("data", stored.config.data))
    is_own_data = stored.config.data in (other_data, os.path.abspath(other_data))
    if not is_own_data:
        defaults["root"] = ""
    free = MACHINE | {"data", "skip_missing"}
    config = overridden(stored, defaults | settings, free, "--eval takes that from the run.")
    if out:
        from socrel_kit import mistakes  # slow to import, and needed only here

        if (Path(out) / "config.json").exists():
            raise UserError(
                f"{out} holds a run, whose results would be lost. Choose another --out."
            )
        check_may_replace(Path(out) / "report.png", ["metrics.json", "predictions.csv"])
        stale = mistakes.earlier_pictures(Path(out))

    rules = stored.rules if is_own_data else Rules()
    data = read_data(config, rules, ["test"])
    asked = data.splits["test"]
    renumber(asked, data.classes, stored.classes, f"{config.data} and {run}")
    sources = [
        partial(read_data, c, stored.rules) for c in (stored.config.changed(cache_gb=0), config)
    ]
    scenes = seen.unseen(stored.folder, asked, sources, config.cache_gb > 0)
    if asked and not scenes:
        raise UserError(
            f"left out all {len(asked)} photos, because {run} trained or validated on them. "
            "There is nothing to score."
        )
    left_out = len(asked) - len(scenes)
    data = made_ready(Data(stored.classes, {"test": scenes}, data.problems), config, rules)

    model, _, _ = runs.load_model(stored.folder, config.device, cache_gb=config.cache_gb)
    test, probabilities = evaluate(model, data, "test", config, progress=True)
    if left_out:
        test["photos_seen"] = left_out
    result = Result(model, config, data, [], {"test": test}, probabilities)
    print(scoreboard.table(result.metrics))
    if out:
        Path(out).mkdir(parents=True, exist_ok=True)
        write_results(Path(out), result)
        for picture in stale:
            picture.unlink()
        if most_mistakes:
            worst = mistakes.worst(probabilities, data.splits["test"], most_mistakes)
            print(f"\n{mistakes.draw(worst, data.classes, Path(out))}")
    return result


@cli.command
def main(argv: list[str] | None) -> None:
    args = cli.train_flags(argv)
    load_plugins(args.plugin)
    if args.compare:
        compare_runs(args.compare, args.against, args.draw)
    elif args.eval:
        evaluate_run(args.eval, args.settings, args.out, args.mistakes or 0)
    elif args.table:
        train_table(args.table, args.settings, args.seeds, args.out)
    elif args.seeds:
        train_seeds(args.settings, args.seeds, args.out, bool(args.resume))
    else:
        train(args.settings, args.out, bool(args.resume))


if __name__ == "__main__":
    main()
