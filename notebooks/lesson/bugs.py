"""The lab "Find the bug": a small synthetic task, a healthy run, and five that go wrong.

If you are taking the lab, stop reading here: this file holds the answers.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lesson
from lesson import plots

CLASSES = ["colleagues", "friends", "family"]
MAX_PEOPLE, WIDTH = 6, 32
FIRST, SECOND = torch.triu_indices(MAX_PEOPLE, MAX_PEOPLE, offset=1)


@dataclass
class Photos:
    people: Tensor  # (photos, 6, 32), with zeros for padding
    is_person: Tensor  # (photos, 6)
    labels: Tensor  # (photos, 15 pairs), with -1 for padding


def photos(count: int, seed: int) -> Photos:
    """A person's features are their photo's class, plus noise of the photo's and of their own."""
    torch.manual_seed(seed)
    relation = torch.multinomial(torch.tensor([0.55, 0.25, 0.2]), count, replacement=True)
    is_person = torch.arange(MAX_PEOPLE) < torch.randint(2, MAX_PEOPLE + 1, (count, 1))
    scene = 1.6 * F.one_hot(relation, WIDTH) + torch.randn(count, WIDTH)
    people = scene[:, None] + 0.3 * torch.randn(count, MAX_PEOPLE, WIDTH)
    labels = torch.where(is_person[:, SECOND], relation[:, None], -1)
    return Photos(people * is_person[..., None], is_person, labels)


class Model(nn.Module):
    """A pair is classified from its two people and from the mean of everyone in the photo."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU())
        self.classifier = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, len(CLASSES)))

    def context(self, nodes: Tensor, is_person: Tensor) -> Tensor:
        return (nodes * is_person[..., None]).sum(1) / is_person.sum(1, keepdim=True)

    def forward(self, people: Tensor, is_person: Tensor) -> Tensor:
        nodes = self.encoder(people)
        first, second = torch.triu_indices(people.shape[1], people.shape[1], offset=1)
        pairs = nodes[:, first] + nodes[:, second]
        context = self.context(nodes, is_person)[:, None].expand_as(pairs)
        return self.classifier(torch.cat([pairs, context], dim=2))


@dataclass
class Run:
    model: nn.Module
    history: list[tuple[float, float, float]]  # training loss, validation loss and accuracy


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=-1)


def fit(model: nn.Module, train: Photos, val: Photos, lr: float = 3e-4, steps: int = 400) -> Run:
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    history, losses = [], []
    for step in range(1, steps + 1):
        rows = torch.randint(len(train.labels), (64,))
        loss = loss_of(model(train.people[rows], train.is_person[rows]), train.labels[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % (steps // 20) == 0:
            logits = model(val.people, val.is_person).detach()
            accuracy = (logits.argmax(2) == val.labels)[val.labels >= 0].float().mean().item()
            mean_loss = sum(losses) / len(losses)
            history.append((mean_loss, loss_of(logits, val.labels).item(), 100 * accuracy))
            losses = []
    return Run(model, history)


def healthy() -> Run:
    train, val = photos(4000, seed=0), photos(500, seed=1)
    return fit(Model(), train, val)


def run_a() -> Run:
    train, val = photos(100, seed=0), photos(500, seed=1)  # few photos, and many steps
    return fit(Model(), train, val, steps=800)


def run_b() -> Run:
    train, val = photos(4000, seed=0), photos(500, seed=1)
    train.people = train.people[torch.randperm(4000)]  # the labels are not shuffled with them
    return fit(Model(), train, val)


def run_c() -> Run:
    everything = photos(300, seed=0)
    is_val = torch.rand(everything.labels.shape) < 0.15  # drawn for each pair, not each photo
    train = replace(everything, labels=everything.labels.masked_fill(is_val, -1))
    val = replace(everything, labels=everything.labels.masked_fill(~is_val, -1))
    return fit(Model(), train, val, steps=800)


def run_d() -> Run:
    train, val = photos(4000, seed=0), photos(500, seed=1)
    return fit(Model(), train, val, lr=0.3)  # a thousand times the healthy run's


def run_e() -> Run:
    train, val = photos(4000, seed=0), photos(500, seed=1)
    model = Model()
    model.context = lambda nodes, is_person: nodes.mean(1)  # the padding is averaged in
    return fit(model, train, val)


RUNS = {"healthy": healthy, "A": run_a, "B": run_b, "C": run_c, "D": run_d, "E": run_e}
DIAGNOSES = {  # the run that has it, and the sign by which it is known
    "leak": ("C", "validation looks far better than new photos do"),
    "missing mask": ("E", "a photo's answer changes with the padding around it"),
    "learning rate": ("D", "the training loss starts far above that of guessing"),
    "overfitting": ("A", "the validation loss rises while the training loss falls"),
    "commonest class": (
        "B",
        "the loss settles calmly at that of guessing, with one answer for all",
    ),
}


@torch.no_grad()
def deploy(model: nn.Module) -> dict:
    """As a user would run it: on new photos, one at a time, with no padding."""
    new = photos(500, seed=2)
    in_batch = model(new.people, new.is_person).softmax(2)[new.labels >= 0]
    alone = [
        model(x[None, mask], mask[None, mask])[0] for x, mask in zip(new.people, new.is_person)
    ]
    probabilities = torch.cat(alone).softmax(1)
    return {
        "accuracy": 100 * (probabilities.argmax(1) == new.labels[new.labels >= 0]).float().mean(),
        "change": (probabilities - in_batch).abs().max(),
        "shares": 100 * F.one_hot(probabilities.argmax(1), len(CLASSES)).float().mean(0),
    }


def measure(name: str) -> dict:
    """Train a run, and return the numbers that describe it."""
    run = RUNS[name]()
    seen = deploy(run.model)
    seen["train"], seen["val"], seen["val_accuracy"] = torch.tensor(run.history).T
    return seen


def observe(name: str) -> None:
    """Show a run's curves and outputs."""
    seen = measure(name)
    left, middle, right = plots.panels(3, width=10, height=2.6)
    progress = range(5, 101, 5)
    left.plot(progress, seen["train"], label="training")
    left.plot(progress, seen["val"], label="validation")
    left.set(title=f"run {name}: cross-entropy", xlabel="% of the steps")
    left.set_ylim(bottom=0)
    left.legend()
    middle.plot(progress, seen["val_accuracy"], c=plots.ORANGE)
    middle.set(title="validation accuracy, %", xlabel="% of the steps", ylim=(0, 102))
    plots.bars(right, dict(zip(CLASSES, seen["shares"])), "its answers on new photos, %")
    plt.show()
    print(f"accuracy on validation: {seen['val_accuracy'][-1]:.1f}")
    print(f"accuracy on new photos, one at a time: {seen['accuracy']:.1f}")
    print(f"largest change in a probability, alone against in a batch: {seen['change']:.3f}")


def diagnose(name: str, diagnosis: Callable[[], str]) -> None:
    """Judge a diagnosis, and show the run's code once it is right."""
    try:
        answer = str(diagnosis()).strip().lower()
    except NotImplementedError:
        return print(f"Run {name} has no diagnosis yet.")
    if answer not in DIAGNOSES:
        return print(f"Return one of: {', '.join(map(repr, DIAGNOSES))}.")
    run, sign = DIAGNOSES[answer]
    if run != name:
        return print(f"Not that one. Its telling sign would be that {sign}.")
    print(f"Right: {sign}. Here is the healthy run, and then this one.")
    lesson.show(healthy, RUNS[name])
