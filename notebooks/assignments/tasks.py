"""How each task of the assignments is marked: its points, its cases and its likely slips.

The cases of a topic come smallest first. Each topic has one on which the lessons' nearest function
is wrong, so that pasting it earns nothing. ../lesson/checker.py explains a Spec.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from lesson.checker import GRADIENTS, INITIAL, Case, Spec
from lesson.specs import small
from torch import Tensor, randn, tensor

Slip = tuple[str, str, str]


@dataclass
class Task:
    points: dict[str, int]  # for each topic
    spec: Spec


def task(
    topics: dict[str, tuple[int, Callable[[], list]]],
    slips: list[Slip],
    gradients: int = 0,
    initial: tuple[str, ...] = (),
    random: tuple[str, ...] = (),
) -> Task:
    """A topic has its points, and a function that draws the arguments of its cases. A module's case
    is a Case, which also holds the arguments of its constructor."""

    def cases() -> list[Case]:
        return [
            Case(x.args, x.init, topic) if isinstance(x, Case) else Case(x, None, topic)
            for topic, (_, draw) in topics.items()
            for x in draw()
        ]

    points = {topic: worth for topic, (worth, _) in topics.items()}
    points |= {GRADIENTS: gradients} if gradients else {}
    points |= {INITIAL: 2} if initial else {}
    spec = Spec(cases, slips, gradients=bool(gradients), initial=initial, random=random)
    return Task(points, spec)


def everything(*shape: int) -> Tensor:
    return torch.ones(shape, dtype=torch.bool)


def some(*shape: int) -> Tensor:
    """A random mask, with at least three True in every row."""
    return torch.rand(shape).argsort(dim=-1) < torch.randint(3, shape[-1], (*shape[:-1], 1))


def labels(n: int, classes: int) -> Tensor:
    return torch.randperm(n) % classes


def priors(classes: int) -> Tensor:
    return (torch.randperm(classes) + 0.3 * randn(classes)).softmax(0)


def graph(*sizes: int, dim: int) -> Case:
    """Dense edges, and the mask of photos with these numbers of people."""
    n = max(sizes)
    is_person = torch.arange(n) < tensor(sizes)[:, None]
    is_edge = is_person[:, :, None] & is_person[:, None] & ~torch.eye(n, dtype=torch.bool)
    return Case((randn(len(sizes), n, n, dim), is_edge), (dim,))


def unmasked(B: int, n: int, dim: int) -> Case:
    return Case((randn(B, n, n, dim), everything(B, n, n)), (dim,))


def scored(edges: int, dim: int, heads: int) -> Case:
    return Case((randn(edges, dim), randn(edges, dim)), (dim, heads))


def prefixed(B: int, H: int, n: int, p: int, d: int) -> tuple:
    return *randn(3, B, H, n, d), *randn(2, H, p, d)


HEADS = {
    "one head": (4, lambda: [Case((small(1, 2), small(1, 2)), (2, 1)), scored(6, 4, 1)]),
    "several heads": (4, lambda: [scored(1, 4, 2), scored(5, 6, 3)]),
}
EDGES = {
    "no mask": (4, lambda: [unmasked(1, 2, 3), unmasked(2, 4, 5)]),
    "a mask, and padding": (4, lambda: [graph(3, dim=3), graph(4, 2, 3, dim=5)]),
}
WITH_AN_EMPTY_ROW = tensor([[True, True, True, False], [False] * 4])

# fmt: off
TASKS = {
    # 1
    "class_balanced_weights": task({
        "every class present": (6, lambda: [
            (tensor([1, 2]), 0.25), (torch.randint(5, 300, (4,)), 0.99),
            (torch.randint(100, 20_000, (6,)), 0.9999)]),
        "a class with no pairs": (2, lambda: [
            (tensor([1, 0, 2]), 0.25), (tensor([0, 1, 1, 0]) * torch.randint(2, 30, (4,)), 0.9)]),
    }, [("1 / effective_number", "effective_number", "a weight is the inverse of E_c."),
        ("[is_present].mean()", ".sum()", "the weights must have a mean of 1, not a sum of 1."),
        ("[is_present].mean()", ".mean()", "the absent classes must not count in the mean.")]),
    "logit_adjusted_loss": task({
        "τ = 1": (4, lambda: [
            (torch.zeros(1, 2), tensor([0]), tensor([0.2, 0.8]), 1.0),
            (randn(5, 3), labels(5, 3), priors(3), 1.0)]),
        "any τ": (2, lambda: [(randn(5, 3), labels(5, 3), priors(3), x) for x in (0.5, 2.0)]),
        "unlabelled pairs": (2, lambda: [
            (torch.zeros(2, 2), tensor([-1, 0]), tensor([0.2, 0.8]), 1.0),
            (randn(8, 3), labels(8, 4) - 1, priors(3), 1.0)]),
    }, [("logits + tau", "logits - tau", "in training, the log of the prior is added."),
        ("tau * priors", "priors", "τ is not used."),
        ("priors.log()", "priors", "it takes the log of the prior.")], gradients=2),
    "expected_calibration_error": task({
        "several bins": (8, lambda: [
            (tensor([[0.6, 0.4], [0.1, 0.9], [0.2, 0.8]]), tensor([0, 0, 1]), 4),
            ((2 * randn(30, 3)).softmax(1), labels(30, 3), 10)]),
        "confidences on the bins' edges": (4, lambda: [
            (tensor([[1.0, 0], [0.75, 0.25], [0.125, 0.875]]), tensor([1, 0, 0]), 4)]),
    }, [("totals.abs().sum()", "totals.sum().abs()", "each bin has its own absolute gap."),
        ("m].sum()", "m].abs().sum()", "average within a bin before taking the absolute value."),
        (".ceil().long() - 1", ".long()", "a bin includes its upper edge, and not its lower.")]),
    # 2
    "GATv2Scores": task(HEADS, [
        ("[edges, receivers]", "[receivers, edges]", "the edge comes first in the concatenation."),
        (", 0.2)", ")", "the LeakyReLU's slope must be 0.2."),
    ], gradients=2),
    "DotProductScores": task(HEADS, [
        ("(receivers) * self.key(edges)", "(edges) * self.key(receivers)",
         "the receiver gives the query, and the edge the key."),
        ("slices.shape[2]", "edges.shape[1]", "d is the width of one head, and not dim."),
        (" / math.sqrt(slices.shape[2])", "", "the scores are not divided by √d."),
    ], gradients=2),
    "sparsemax": task({
        "no mask": (5, lambda: [
            (tensor([1.0, -1.0, 1.8]), everything(3)), (randn(2, 3, 5), everything(2, 3, 5))]),
        "a mask": (2, lambda: [
            (tensor([-0.5, 2.0, -1.0]), tensor([True, False, True])), (randn(4, 6), some(4, 6))]),
        "a row with no True": (1, lambda: [(randn(2, 4), WITH_AN_EMPTY_ROW)]),
    }, [("scores.masked_fill(~mask, -1e9)", "scores", "the mask must act before the threshold."),
        ("(z - threshold).clamp(min=0)", "z.softmax(-1)", "that is the lessons' softmax."),
    ], gradients=2),
    # 3
    "top_k_softmax": task({
        "no mask": (4, lambda: [
            (tensor([0.0, 2, 1]), everything(3), 2), (randn(2, 3, 6), everything(2, 3, 6), 3)]),
        "a mask": (2, lambda: [
            (tensor([0.0, 9, 1, 2]), tensor([True, False, True, True]), 2),
            (randn(4, 6), some(4, 6), 2)]),
        "fewer than k": (2, lambda: [(randn(2, 4), WITH_AN_EMPTY_ROW, k) for k in (2, 4, 9)]),
    }, [("values.softmax(dim=-1)", "scores.softmax(-1).gather(-1, places)",
         "the k weights must sum to 1, so select before the softmax."),
        ("scores.masked_fill(~mask, -1e9)", "scores", "the mask must act before the selection."),
    ], gradients=2),
    "TriangleMultiplication": task(EDGES, [
        ("bjkd,bikd", "bjkd,bkid", "both edges are outgoing: j → k, and i → k."),
        ("self.left(z) * mask", "self.left(z)", "a must be 0 where there is no edge."),
        ("self.right(z) * mask", "self.right(z)", "b must be 0 where there is no edge."),
        ("(sums)) * mask", "(sums))", "the update must be 0 where there is no edge."),
        ("self.gate(z)", "self.gate(edges)", "the last gate reads the normalised edges too."),
    ], gradients=2),
    "EdgeAttention": task(EDGES, [
        (" / math.sqrt(edges.shape[-1])", "", "the scores are not divided by √D."),
        ("softmax(dim=3)", "softmax(dim=2)", "the softmax must run over k."),
        (" & is_edge.mT[:, None]", "", "the second hop of a path must be an edge too."),
        ("is_edge[:, :, None] & ", "", "the first hop of a path must be an edge too."),
        ("bkid", "bikd", "the second hop runs from k to i."),
        (" * is_edge[..., None]", "", "the update must be 0 where there is no edge."),
    ], gradients=2),
    # 4
    "decoupled_contrastive_loss": task({
        "τ = 1": (5, lambda: [(torch.eye(2), torch.ones(2, 2), 1.0), (*randn(2, 4, 3), 1.0)]),
        "any τ": (3, lambda: [(*randn(2, 3, 4), x) for x in (0.5, 0.1)]),
    }, [("is_self | is_positive", "is_self", "that is the lessons' InfoNCE."),
        ("is_self | is_positive", "is_positive", "a row must not be its own negative."),
        (" / tau", " * tau", "the cosines are divided by τ.")], gradients=2),
    "supervised_contrastive_loss": task({
        "τ = 1": (4, lambda: [
            (torch.eye(3), tensor([0, 0, 0]), 1.0), (randn(7, 3), labels(7, 3), 1.0)]),
        "any τ": (2, lambda: [(randn(7, 4), labels(7, 2), x) for x in (0.5, 0.1)]),
        "a row with no positive": (2, lambda: [
            (randn(n, 3), labels(n, n - 1), 1.0) for n in (3, 6)]),
    }, [(" / positives.clamp(min=1)", "", "each row takes the mean over its positives."),
        ("losses[positives > 0]", "losses", "a row with no positive must not count in the mean."),
        (" / tau", " * tau", "the cosines are divided by τ.")], gradients=2),
    "barlow_twins_loss": task({
        "λ = 0": (4, lambda: [(*randn(2, 3, 1), 0.0), (*randn(2, 6, 3), 0.0)]),
        "any λ": (3, lambda: [(*randn(2, 4, 2), 1.0), (*randn(2, 6, 4), 0.3)]),
        "a constant channel": (1, lambda: [(*randn(2, 4, 2) * tensor([1, 0]), 0.0)]),
    }, [("correction=0", "correction=1", "the variance must divide by n, and not by n - 1."),
        (" / len(a)", "", "the correlations are not divided by n."),
        ("weight * redundancy", "redundancy", "λ is not used.")], gradients=2),
    # 5
    "LoRA": task({
        "α equal to the rank": (3, lambda: [
            Case((small(1, 2),), (2, 3, 1, 1.0)), Case((randn(2, 3, 4),), (4, 5, 2, 2.0))]),
        "any α": (2, lambda: [Case((randn(3, 4),), (4, 3, 2, x)) for x in (1.0, 8.0)]),
    }, [("alpha / rank", "1", "the update is not scaled by α / r.")],
        gradients=1, initial=("up.weight",), random=("down.weight",)),
    "merge_lora": task({
        "α equal to the rank": (3, lambda: [
            (small(2, 2), small(1, 2), small(2, 1), 1.0),
            (randn(3, 4), randn(2, 4), randn(3, 2), 2.0)]),
        "any α": (3, lambda: [(randn(3, 4), randn(2, 4), randn(3, 2), x) for x in (1.0, 8.0)]),
    }, [("alpha / len(down) * ", "", "the update is not scaled by α / r.")]),
    "BottleneckAdapter": task({
        "the values": (4, lambda: [Case((small(1, 2),), (2, 1)), Case((randn(2, 3, 5),), (5, 3))]),
    }, [("x + self.up", "self.up", "the residual connection is missing."),
        ("F.gelu", "F.relu", "the nonlinearity is the GELU.")],
        gradients=1, initial=("up.weight", "up.bias"), random=("down.weight",)),
    "prefix_attention": task({
        "one photo": (4, lambda: [prefixed(1, 1, 1, 1, 2), prefixed(1, 2, 3, 2, 4)]),
        "a batch": (3, lambda: [prefixed(2, 2, 3, 2, 4), prefixed(3, 2, 4, 5, 3)]),
    }, [(" / math.sqrt(keys.shape[-1])", "", "the scores are not divided by √d."),
        ("[prefix_values.expand(B, -1, -1, -1), values]",
         "[values, prefix_values.expand(B, -1, -1, -1)]",
         "the keys and the values must be concatenated in the same order.")], gradients=2),
    # 6
    "prompt_ensemble": task({
        "embeddings of length 1": (4, lambda: [
            (torch.eye(2)[None],), (torch.nn.functional.normalize(randn(3, 4, 5), dim=2),)]),
        "any length": (4, lambda: [(tensor([[[1.0, 0], [0, 3]]]),), (randn(3, 4, 5),)]),
    }, [("F.normalize(embeddings, dim=2)", "embeddings", "normalise before averaging too."),
        ("embeddings, dim=2", "embeddings", "F.normalize works along dim=1 unless told otherwise."),
        ("F.normalize(unit.mean(dim=1), dim=1)", "unit.mean(1)", "normalise the mean too.")]),
    "sigmoid_loss": task({
        "no bias": (4, lambda: [
            (tensor([[0.5, 0]]), tensor([0]), 2.0, 0.0),
            (randn(4, 3).tanh(), labels(4, 3), 5.0, 0.0)]),
        "a bias": (3, lambda: [(randn(4, 3).tanh(), labels(4, 3), 10.0, x) for x in (-10.0, 2.0)]),
        "a large scale": (2, lambda: [(tensor([[-0.9, 0.9]]), tensor([0]), 300.0, 0.0)]),
    }, [(".sum(dim=1).mean()", ".mean()", "it sums over the classes."),
        ("cosines + bias", "(cosines + bias)", "the bias is added after the scale."),
        ("cosines + bias", "cosines - bias", "the bias is added, and not subtracted.")],
        gradients=2),
    "cache_logits": task({
        "one key for each class": (5, lambda: [
            (tensor([[2.0, 0]]), torch.eye(2), tensor([1, 0]), 2, 1.0),
            (randn(4, 5), randn(3, 5), labels(3, 3), 3, 2.0)]),
        "several keys": (4, lambda: [(randn(3, 4), randn(7, 4), labels(7, 3), 3, 2.0)]),
        "a class with no key": (2, lambda: [(randn(3, 4), randn(2, 4), labels(2, 2), 4, 2.0)]),
    }, [("F.normalize(queries, dim=1)", "queries", "the queries must be scaled to length 1."),
        ("F.normalize(keys, dim=1)", "keys", "the keys must be scaled to length 1."),
        ("F.normalize(queries, dim=1) @ F.normalize(keys, dim=1)", "queries @ keys",
         "a dot product is a cosine only if both vectors have length 1."),
        ("(1 - cosines)", "cosines", "the affinity falls with 1 - cos, the distance.")]),
}
# fmt: on
