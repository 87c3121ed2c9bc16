"""The checks of the lessons' exercises. Each gives its cases, the smallest first: the arguments,
and then the right answer. The solutions are in ../solutions.md."""

import math
from collections.abc import Callable, Iterator
from itertools import permutations
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score
from torchvision.ops import box_iou

import socrel
from lesson.marking import attempt, fault, same
from socrel_kit.evaluation import metrics

Cases = Iterator[tuple]


def check(answer: Callable, *context: Any) -> None:
    """Say whether the function of this name is right."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        if answer.__name__ in JUDGES:
            found, problem = attempt(answer, [])
            problem = problem or JUDGES[answer.__name__](found)
        else:
            cases = globals()[answer.__name__](*context)
            problems = (fault(answer, arguments, right, 1e-4) for *arguments, right in cases)
            problem = next(filter(None, problems), None)
    print(problem or "Right.")


def numbers(*shape: int) -> torch.Tensor:
    return torch.randint(-2, 3, shape).float()


def box(*corners: float) -> torch.Tensor:
    return torch.tensor(corners)


# 1


def average_precision() -> Cases:
    for members in [1], [0, 1], [1, 0, 1, 0], [0, 1, 1, 0, 0, 1]:
        ranks = range(len(members), 0, -1)
        yield [bool(x) for x in members], float(average_precision_score(members, ranks))


def right_but_misranked(found: Any) -> str | None:
    try:
        p = np.array(found, float)
    except ValueError:
        p = np.zeros(0)
    if p.shape != (4, 3) or p.min() < 0 or not np.allclose(p.sum(1), 1, atol=0.011):
        return "Wrong. Give four rows of three probabilities, each adding up to 1."
    labels = np.array([0, 0, 1, 2])
    if (p.argmax(1) != labels).any():
        return f"Wrong. The rows' winners are {p.argmax(1).tolist()}, and should be [0, 0, 1, 2]."
    if metrics.mean_average_precision(p, labels) > 99.99:
        return "Wrong. The mAP is still 100: in each column, the class's members are the highest."
    return None


# 2


def rounds_needed() -> Cases:
    yield from [(2, 0), (3, 1), (4, 2), (5, 2), (6, 3), (9, 3), (10, 4), (12, 4), (100, 7)]


def mutual_friends() -> Cases:
    yield [(0, 1), (1, 2)], 0, 2, [1]
    yield [(0, 1), (2, 3)], 0, 3, []
    yield [(0, 2), (1, 2), (0, 3), (1, 3), (0, 1), (0, 4)], 0, 1, [2, 3]


# 2b


def distances() -> Cases:
    for points in torch.tensor([[0.0, 0], [3, 4]]), numbers(4, 3):
        yield points, torch.cdist(points, points)


def attention_with_heads() -> Cases:
    for n, dim, heads in (2, 1, 1), (2, 2, 2), (3, 4, 2), (4, 6, 2):
        q, k, v = numbers(3, n, dim)
        parts = zip(q.chunk(heads, 1), k.chunk(heads, 1), v.chunk(heads, 1))
        yield q, k, v, heads, torch.cat([F.scaled_dot_product_attention(*x) for x in parts], 1)


# 3


def mirrored() -> Cases:
    for boxes in box(0.1, 0.2, 0.3, 0.9)[None], torch.rand(3, 4).sort().values:
        yield boxes, socrel.flip(torch.zeros(1, 1), boxes)[1]


def iou() -> Cases:
    a = box(0.0, 0, 0.4, 0.4)
    for b in a, box(0.2, 0, 0.6, 0.4), box(0.5, 0, 0.9, 0.4), box(0.5, 0.5, 0.9, 0.8):
        yield a, b, box_iou(a[None], b[None])[0, 0]


# 4


def beta_by_hand(found: Any) -> str | None:
    right = {"β through person 1": 0.269, "β through person 2": 0.731, "E''_03": 4.731}
    if not isinstance(found, list | tuple) or len(found) != 3:
        return "Wrong. Give a list of three numbers."
    for (name, expected), yours in zip(right.items(), found):
        if not same(yours, expected, 0.005):
            return f"Wrong. {name} is not {yours}."
    return None


def two_steps() -> Cases:
    for n, dim in (3, 1), (4, 1), (4, 2):
        edges = 1 + numbers(n, n, dim).abs()
        total = torch.zeros(n, n, dim)
        for j, i, k in permutations(range(n), 3):
            total[j, i] += edges[j, k] * edges[k, i]
        yield edges, total


# 5


def loss_when_all_alike() -> Cases:
    for n in 1, 2, 3, 50:
        yield n, float(socrel.node_contrastive_loss(torch.ones(n, 2), torch.ones(n, 2), 0.2))


def root_weights() -> Cases:
    for labels in torch.tensor([0, 1]), torch.tensor([0, 0, 0, 0, 1]), torch.arange(11) % 4 % 3:
        weights = socrel.inverse_frequency(labels, int(labels.max()) + 1).sqrt()
        yield labels, weights / weights[labels].mean()


# 5b


def triangle_step() -> Cases:
    for n, dim, heads in (2, 1, 1), (3, 1, 1), (3, 2, 2), (4, 1, 1), (5, 4, 2):
        step, graph = socrel.TriangleStep(dim, heads), socrel.Graph([n])
        edges = numbers(n * (n - 1), dim)
        new = step.update_edges(edges, step.attend(edges, graph), graph)
        yield graph.dense_edges(edges)[0], step.f_TRA, step.f_TR, graph.dense_edges(new)[0]


def pair_logits() -> Cases:
    for n in 2, 3, 4:
        graph, classifier = socrel.Graph([n]), torch.nn.Linear(2, 3)
        edges = numbers(n * (n - 1), 2)
        yield graph.dense_edges(edges)[0], classifier, classifier(graph.both_ways(edges))


# 5c


def into_patches() -> Cases:
    for channels, side, patch in (1, 2, 1), (1, 4, 2), (3, 4, 2):
        image = torch.arange(channels * side**2.0).view(channels, side, side)
        yield image, patch, F.unfold(image[None], patch, stride=patch)[0].T


def causal_weights() -> Cases:
    for n in 1, 2, 4:
        q, k = numbers(2, n, 1)
        yield q @ k.T, F.scaled_dot_product_attention(q, k, torch.eye(n), is_causal=True)


# 6


def alpha_for() -> Cases:
    for alpha, tau in (0.0, 0.1), (0.1, 0.1), (-0.3, 0.1), (1.0, 2.0):
        yield 1 / (1 + math.exp(-alpha / tau)), tau, alpha


def shares_of_the_output() -> Cases:
    yield [0.5], [0.5]
    yield [0.5, 0.5], [0.25, 0.5]
    yield [0.2, 0.9, 0.5], [0.36, 0.05, 0.5]
    yield [0.5] * 5, [1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2]


# 7


def look_around() -> Cases:
    for pairs, patches, dim in (1, 2, 1), (1, 3, 4), (3, 5, 4):
        q, memory = numbers(pairs, dim), numbers(patches, dim)
        yield q, memory, q + F.scaled_dot_product_attention(q, memory, memory)


def paint_over() -> Cases:
    for side, patch in (2, 0), (2, 1), (3, 5):
        image = torch.ones(1, 2 * side, 2 * side)
        keep = (torch.arange(side**2) != patch).view(1, side, side)
        yield image, patch, side, image * keep.repeat_interleave(2, 1).repeat_interleave(2, 2)


# 8


def ceiling() -> Cases:
    for classes, scale in (2, 1), (3, 1), (16, 1), (16, 3):
        yield classes, scale, (scale * torch.tensor([1.0] + [-1] * (classes - 1))).softmax(0)[0]


def tree_size() -> Cases:
    for prompts in (
        [[1, 2]],
        [[1, 2], [1, 3]],
        [[1, 2, 9], [1, 3, 9]],
        [[7, 1, 2], [7, 4], [7, 1, 3]],
    ):
        yield prompts, len(socrel.prefix_tree(prompts)[0])


# 8b


def compare_with_prompts() -> Cases:
    for photos, pairs, classes in (1, 1, 2), (2, 3, 4):
        u, prompts = 0.5 + numbers(photos, pairs, 2), 0.5 + numbers(photos, classes, 2)
        yield u, prompts, 20, 20 * socrel.cosine(u[:, :, None], prompts[:, None])


def forward_from_memory(model: Callable, inputs: list) -> Cases:
    first = [x[:1] for x in inputs]
    yield model, *first, model(*first)
    yield model, *inputs, model(*inputs)


# 9


def accuracy_of_draw() -> Cases:
    yield [1], [2], [0], 50.0
    yield [1, 0], [1, 3], [0, 1], 25.0
    yield [1, 0, 5], [1, 3, 6], [2, 2, 1], 100 * 10 / 15


def seed_interval() -> Cases:
    yield [1.0, 1.0, 1.0], [1.0, 1.0]
    yield [0.0, 1.0, 2.0], [1 - 4.3 / math.sqrt(3), 1 + 4.3 / math.sqrt(3)]
    yield [-5.0, 7.0, -20.0], [-6 - 4.3 * math.sqrt(61), -6 + 4.3 * math.sqrt(61)]


# 10


def merged() -> Cases:
    yield [["a.jpg", 1, "couple"]], "couple", "family", [["a.jpg", 1, "family"]]
    rows = [["couple", 1, "friends"], ["b.jpg", 2, "couple"]]
    yield rows, "couple", "family", [rows[0], ["b.jpg", 2, "family"]]


def split_of() -> Cases:
    yield "party-01.jpg", [], [], "train"
    yield "party-01.jpg", ["hike"], ["party"], "test"
    yield "hike-12.jpg", ["hike"], ["party"], "val"
    yield "party2-01.jpg", ["hike"], ["party"], "train"


# 11


def gap_between() -> Cases:
    a, b = box(0.1, 0.2, 0.3, 0.9), box(0.5, 0.1, 0.7, 0.8)
    yield a, b, box(0.3, 0.1, 0.5, 0.9)
    yield b, a, box(0.3, 0.1, 0.5, 0.9)
    yield a, box(0.2, 0.3, 0.6, 0.7), box(0.2, 0.2, 0.3, 0.9)


def fold() -> Cases:
    yield 2, 2, 0, ([1], [0])
    yield 4, 2, 1, ([0, 2], [1, 3])
    yield 7, 3, 0, ([1, 2, 4, 5], [0, 3, 6])


# These two have no cases: each judges what the answer returns.
JUDGES = {judge.__name__: judge for judge in (right_but_misranked, beta_by_hand)}
