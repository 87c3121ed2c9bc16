"""The training loop, for every model.

python train.py --model trgat --data pipa
python train.py --eval runs/trgat-pipa

fit() is a whole run, and train_epochs() is its loop.
"""

from socrel_kit.util import flags

flags.parse_early(__name__, "socrel-train", flags.train_flags)  # before the slow imports

import gc
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import data_prep
import socrel
from socrel_kit import models
from socrel_kit.config import describe, run_name
from socrel_kit.data.loader import Loader
from socrel_kit.data.scenes import Data, Scene
from socrel_kit.data.splits import first_photos
from socrel_kit.evaluation import compare, crossval, metrics, paper_report, report
from socrel_kit.evaluation.compare_report import compare_runs, markdown
from socrel_kit.evaluation.evaluate import (
    NOT_FINITE,
    Result,
    calibrate,
    evaluate,
    evaluate_run,
    score_split,
    validate,
)
from socrel_kit.runs import forecast, sweep
from socrel_kit.runs.parent import Parent
from socrel_kit.runs.prepare import prepare_model
from socrel_kit.runs.selection import select_photos
from socrel_kit.runs.writer import RunWriter, default_folder, new_config, resolve_run, writing
from socrel_kit.settings import Config
from socrel_kit.util import devices, distributed
from socrel_kit.util.errors import UserError
from socrel_kit.util.hashing import code_hash

# What last.pt holds: the history so far, the best weights, and the state of the last epoch.
Checkpoint = dict[str, Any]


def get_lr(config: Config, step: int, total_steps: int) -> float:
    """Linear warm-up over a fraction of the steps, times cosine decay over all of them."""
    warmup = min(1, (step + 1) / total_steps / config.warmup) if config.warmup else 1
    return config.lr * warmup * (1 + math.cos(math.pi * step / total_steps)) / 2


def configure_optimizer(parameters: Iterable[Tensor], config: Config) -> torch.optim.Optimizer:
    """Weight decay applies to matrices, and not to biases, norms or gates."""
    parameters = list(parameters)
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if config.optimizer == "adamw":
        return torch.optim.AdamW(groups, config.lr, fused=True)
    # Fused SGD would leave its momentum uninitialised if GradScaler skipped the first step.
    return torch.optim.SGD(groups, config.lr, momentum=0.9)


def get_class_weights(data: Data, power: float) -> Tensor:
    """(C,): each class's inverse frequency to this power, with a mean of 1 over the pairs."""
    labels = torch.from_numpy(metrics.labels_of(data.splits["train"]))
    weights = socrel.inverse_frequency(labels, len(data.classes)) ** power
    return weights / weights[labels].mean()


class EMA:
    """An exponential moving average of the parameters. With a decay of 0 there is none."""

    def __init__(self, parameters: dict[str, nn.Parameter], decay: float) -> None:
        self.parameters = parameters
        self.decay = decay
        self.shadow = {name: p.detach().clone() for name, p in parameters.items() if decay}

    def update(self, step: int) -> None:
        decay = min(self.decay, step / (step + 9))  # lower at first, to forget the initialisation
        for name, average in self.shadow.items():
            average.lerp_(self.parameters[name].detach(), 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within this block, the model has the averaged weights."""
        raw = {name: self.parameters[name].data for name in self.shadow}
        for name, average in self.shadow.items():
            self.parameters[name].data = average
        try:
            yield
        finally:
            for name, weights in raw.items():
                self.parameters[name].data = weights


def in_float32(out: socrel.Output) -> socrel.Output:
    """The tensors that a loss reads, after a forward pass in mixed precision."""
    out.logits = out.logits.float()
    out.people = None if out.people is None else out.people.float()
    out.extras = {name: x.float() if x.is_floating_point() else x for name, x in out.extras.items()}
    return out


def named_losses(loss: Tensor | dict[str, Tensor]) -> dict[str, Tensor]:
    """The total as "loss" and, if the model named its parts, each as "loss_<name>"."""
    if isinstance(loss, Tensor):
        return {"loss": loss}
    parts = {f"loss_{name}": torch.as_tensor(x) for name, x in loss.items()}
    return {"loss": torch.as_tensor(sum(parts.values()))} | parts


def is_best(history: list[dict[str, Any]], config: Config) -> bool:
    """Whether the last epoch beats the earlier ones on validation. Epochs before number
    config.settle * config.epochs, rounded down, do not count: they could win only by luck."""
    *earlier, last = history
    key = f"val_{config.select}"
    if last.get(key) is None:  # select is "last", or validation has one class and so no mAP
        return True
    first_epoch = int(config.settle * config.epochs)
    return all(last[key] > row[key] for row in earlier if row["epoch"] >= first_epoch)


def record_epoch(checkpoint: Checkpoint, phase: str, val: dict[str, Any], **loss: float) -> None:
    """Add a row to the history. The first also gets what the model's prepare() returned."""
    row = {"epoch": len(checkpoint["history"]) + 1, "phase": phase, "loss": None}
    row |= {"val_mAP": val["mAP"], "val_accuracy": val["accuracy"]}
    checkpoint["history"].append(row | checkpoint.pop("prepared", {}) | loss)


def train_epochs(
    model: socrel.Model,
    config: Config,
    data: Data,
    loader: Loader,
    checkpoint: Checkpoint,
    on_epoch_end: Callable[[Checkpoint], None],
    refit: bool = False,
) -> None:
    """Train the parameters that require gradients, and keep the checkpoint up to date. The refit is
    TRGAT's classifier retraining: more epochs, with a class-balanced and no contrastive loss."""
    phase = "refit" if refit else "train"
    first_epoch = config.epochs if refit else 0
    num_epochs = config.refit_epochs if refit else config.epochs
    device, history = loader.device, checkpoint["history"]
    power = 1 if refit else config.balance
    class_weights = get_class_weights(data, power).to(device) if power else None
    views = loader.collate.views  # augmented views of each photo in a step; 0: no augmentation
    views = min(1, views) if refit else views  # only the contrastive loss needs two

    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = configure_optimizer(parameters.values(), config)
    ema = EMA(parameters, config.average)
    dtype = devices.amp_dtype(config.amp, device)  # None for float32
    scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)  # against underflow
    # With --init, each step is followed by a weight decay towards the starting weights. It is
    # weaker the more photos there are to learn from.
    initial = {name: x.to(device) for name, x in checkpoint.get("initial", {}).items()}
    decay = config.init_decay / (config.init_decay + len(data.splits["train"]))
    if history and history[-1]["phase"] == phase:  # resume
        models.load_weights(model, checkpoint["weights"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        if checkpoint["scaler"]:  # empty unless the run was in float16
            scaler.load_state_dict(checkpoint["scaler"])
        ema.shadow = {name: x.to(device) for name, x in checkpoint["average"].items()}
    wrapped: nn.Module = model
    if distributed.world_size() > 1:  # with no contrastive loss, the last node update is unused
        wrapped = DistributedDataParallel(model, find_unused_parameters=True)

    for epoch in range(len(history), first_epoch + num_epochs):
        # All randomness follows from the seed and the epoch, so resuming needs no stored RNG state.
        seed = f"{config.seed}/{epoch}"
        scenes = list(data.splits["train"])
        random.Random(seed).shuffle(scenes)
        batches = loader.batched(scenes)
        shards = [distributed.shard(x) for x in batches]  # this process's part of each batch
        progress = loader(shards, f"epoch {epoch + 1}", seed, views)
        losses = defaultdict(list)  # each step's, by name
        model.train()
        with devices.seeded(random.Random(f"{seed}/{distributed.rank()}").getrandbits(63), device):
            for n, (batch, labels) in enumerate(progress):
                step = (epoch - first_epoch) * len(batches) + n
                for group in optimizer.param_groups:
                    group["lr"] = get_lr(config, step, num_epochs * len(batches))

                # The forward pass runs in mixed precision, and the loss in float32.
                with devices.autocast(device, dtype):
                    out = wrapped(batch)
                out = in_float32(out)
                if refit:
                    out.people = None  # the embeddings for the contrastive loss
                out, labels = distributed.gather_batch(out, labels, len(batches[n]))
                parts = named_losses(model.loss(out, labels, class_weights))

                # DDP averages the processes' gradients, but the whole batch's loss needs their sum.
                optimizer.zero_grad()
                scaler.scale(parts["loss"] * distributed.world_size()).backward()
                if config.clip_grad:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(parameters.values(), config.clip_grad)
                scaler.step(optimizer)
                scaler.update()
                for name in initial.keys() & parameters.keys():
                    parameters[name].detach().lerp_(initial[name], decay)
                ema.update(step)

                for name, value in parts.items():
                    losses[name].append(value.item())
                if not math.isfinite(losses["loss"][-1]):
                    raise UserError(NOT_FINITE)
                progress.set_postfix(loss=f"{mean(losses['loss'][-20:]):.3f}", refresh=False)

        with ema.applied():
            val = validate(model, data, loader)
            record_epoch(checkpoint, phase, val, **{name: mean(x) for name, x in losses.items()})
            if is_best(history, config):
                checkpoint["best"] = models.stored_weights(model)
        checkpoint["weights"] = models.stored_weights(model)
        checkpoint["optimizer"] = optimizer.state_dict()
        checkpoint["scaler"] = scaler.state_dict()
        checkpoint["average"] = ema.shadow
        on_epoch_end(checkpoint)


def train_model(
    model: socrel.Model,
    config: Config,
    data: Data,
    loader: Loader,
    checkpoint: Checkpoint,
    on_epoch_end: Callable[[Checkpoint], None],
    parent: Parent | None = None,
) -> None:
    """Run or resume prepare(), the epochs and the refit, and then load the best weights."""
    history = checkpoint["history"]
    if not history:
        scenes = data.splits["train"]
        checkpoint["prepared"] = prepare_model(model, config, scenes, data.classes, loader, parent)
        if parent:
            checkpoint["initial"] = models.stored_weights(model)

    if model.takes_steps(config) and models.count_trainable(model):
        train_epochs(model, config, data, loader, checkpoint, on_epoch_end)
        if (layer := model.refit_layer(config)) and config.refit_epochs:
            models.load_weights(model, checkpoint["best"])
            trainable = [p for p in model.parameters() if p.requires_grad]
            model.requires_grad_(False)  # freeze everything but the classifier
            model.get_submodule(layer).requires_grad_(True)
            train_epochs(model, config, data, loader, checkpoint, on_epoch_end, refit=True)
            for parameter in trainable:
                parameter.requires_grad_(True)
    elif not history:  # a linear probe is solved by prepare(), and zero-shot CLIP learns nothing
        record_epoch(checkpoint, "train", validate(model, data, loader))
        checkpoint["best"] = models.stored_weights(model)
        on_epoch_end(checkpoint)
    models.load_weights(model, checkpoint["best"])


def cross_validate(
    model: socrel.Model,
    config: Config,
    data: Data,
    loader: Loader,
    checkpoint: Checkpoint,
    parent: Parent | None,
) -> np.ndarray:
    """For a small table: the out-of-fold probabilities, on which the model is also calibrated.
    The model itself ends up fitted to all the photos."""
    logits = crossval.out_of_fold_logits(model, config, data, loader, parent)
    scenes = first_photos(data.splits["train"], config.limit)
    checkpoint["prepared"] = prepare_model(model, config, scenes, data.classes, loader, parent)
    checkpoint["history"].clear()  # there is nothing to resume from
    record_epoch(checkpoint, "train", calibrate(model, logits, data))
    checkpoint["best"] = models.stored_weights(model)
    return model.probabilities(logits).numpy()


def training_code_hash(model: str) -> str:
    """A hash of all the code that decides a run's outputs, so that a sweep detects stale runs."""
    cls = models.recipe_of(model).cls
    return code_hash(
        [cls, models.build, models.make_loader, Scene, train_model, cross_validate, evaluate]
    )


def fit(
    config: Config,
    out: str | Path | None = None,
    resume: bool = False,
    data: Data | None = None,
    verbose: bool = False,
    progress: bool = False,
) -> Result:
    """Train, then score the best epoch on validation and test. Without out, no run is written.
    verbose prints a log, and progress only the progress bars."""
    log = distributed.print_once if verbose else lambda text: None
    run = RunWriter(out, config, resume, data_prep.load)
    config, parent = run.config, run.parent
    log(describe(config))
    data = select_photos(data or data_prep.load(config, run.rules), config, parent)
    log(data_prep.describe(data))
    if parent:
        log(parent.describe(data.classes))

    loader = models.make_loader(config, progress=(verbose or progress) and distributed.rank() == 0)
    devices.check_mps_gradients(loader.device)
    cache = models.make_cache(config)
    model = models.build(config, data.classes, loader.device, cache)
    dtype = devices.amp_dtype(config.amp, loader.device) or torch.float32
    where = f"on {loader.device} in {str(dtype).removeprefix('torch.')}"
    log(f"{models.count_trainable(model):,} trainable parameters, {where}")
    checkpoint = run.begin(model, data, training_code_hash(config.model))
    if checkpoint["history"]:
        log(f"resuming after epoch {len(checkpoint['history'])}")
    elif verbose:
        log(forecast.describe_cost(forecast.estimate_cost(model, config, data, loader, cache)))

    def on_epoch_end(checkpoint: Checkpoint) -> None:
        log(report.epoch_text(checkpoint["history"][-1]))
        run.save_checkpoint(checkpoint)

    scores, probabilities = {}, {}
    if data.folds:
        out_of_fold = cross_validate(model, config, data, loader, checkpoint, parent)
        on_epoch_end(checkpoint)
        for split in "val", "test":
            scores[split], probabilities[split] = score_split(out_of_fold, data, split), out_of_fold
    else:
        train_model(model, config, data, loader, checkpoint, on_epoch_end, parent)
        for split in "val", "test":
            scores[split], probabilities[split] = evaluate(model, data, split, loader)
    if reference := crossval.reference_scores(config, data, parent, data_prep.load):
        scores["test"]["reference"] = reference
    history = checkpoint["history"]
    log(f"\n{report.scores_text(scores)}")
    if run.folder:
        run.save_best(checkpoint["best"], history)
        with writing(run.folder):
            report.write_results(run.folder, data, history, scores, probabilities)
        log(f"\nsaved in {run.folder}")
    return Result(model, config, data, history, scores, probabilities["test"])


def fit_sweep(jobs: sweep.Jobs, folder: Path) -> None:
    """Train the runs of a sweep that are not finished, all on the same split of the data."""
    code_hashes = {name: training_code_hash(name) for name in {x.model for x in jobs.values()}}
    existing = sweep.reusable_runs(jobs, folder, code_hashes)
    # If any run needs detected objects, load the data with its settings.
    config = max(jobs.values(), key=lambda x: x.memory == "objects")
    data = data_prep.load(config, existing[0].rules if existing else None)
    parent = Parent(config, data_prep.load) if config.init else None
    pending = sweep.pending_jobs(jobs, existing, data, parent, folder)
    for n, (out, config) in enumerate(pending.items(), start=1):
        gc.collect()  # free the previous model, which has reference cycles
        distributed.print_once(f"run {n} of {len(pending)}: {run_name(config)}, seed {config.seed}")
        fit(config, out, resume=True, data=data, progress=True)


@flags.command
def main(argv: list[str] | None) -> None:
    args = flags.train_flags(argv)
    models.load_plugins(args.plugin)
    if args.compare:
        runs = compare.finished_runs(args.compare)
        return compare_runs(runs, args.against, args.draw, args.split or "test", args.out)
    if args.eval:
        evaluate_run(args.eval, args.settings, data_prep.load, args.out, args.mistakes)
        return
    with distributed.process_group(args.settings.get("device", "auto")):
        if args.table:
            rows, folder = paper_report.plan_table(args.table, args.settings, args.seeds, args.out)
            fit_sweep({out: config for jobs in rows for out, config in jobs.items()}, folder)
            if distributed.rank() == 0:
                print(f"\n{paper_report.PaperReport(args.table, rows).write(folder)}")
        elif args.seeds:
            config = new_config(args.settings)
            folder = Path(args.out or default_folder(config.model, config.data, args.resume))
            jobs = sweep.seed_jobs(config, args.seeds, folder)
            fit_sweep(jobs, folder)
            distributed.print_once(f"\n{markdown(compare.read_tables(jobs))}")
        else:
            config, folder = resolve_run(args.settings, args.out, args.resume)
            fit(config, folder, args.resume, verbose=True)


if __name__ == "__main__":
    main()
