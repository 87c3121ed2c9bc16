"""Each task of the assignments, as a student might write it from the handout's equations."""

import math
from itertools import product

import torch
import torch.nn.functional as F
from torch import nn


def cos(a, b):
    return a @ b / a.norm() / b.norm()


def by_row(function, scores, mask):
    """Apply a function to the allowed scores of each row."""
    rows = []
    for row, allowed in zip(
        scores.flatten(end_dim=-2) if scores.ndim > 1 else [scores], mask.view(-1, mask.shape[-1])
    ):
        rows.append(0 * row)
        if allowed.any():
            rows[-1][allowed] = function(row[allowed])
    return torch.stack(rows).view(scores.shape)


def class_balanced_weights(counts, beta):
    weights = [1 / sum(beta**k for k in range(n)) if n else 0 for n in counts.tolist()]
    return torch.tensor(weights) * sum(map(bool, weights)) / sum(weights)


def logit_adjusted_loss(logits, labels, priors, tau):
    odds = logits.exp() * priors**tau
    return torch.stack([-(x[y] / x.sum()).log() for x, y in zip(odds, labels) if y >= 0]).mean()


def expected_calibration_error(probabilities, labels, bins):
    error = 0
    for m in range(bins):
        inside = [(p, y) for p, y in zip(probabilities, labels) if m < bins * p.max() <= m + 1]
        if inside:
            accuracy = sum(int(p.argmax() == y) for p, y in inside) / len(inside)
            confidence = sum(p.max() for p, _ in inside) / len(inside)
            error += len(inside) / len(labels) * abs(accuracy - confidence)
    return error


class GATv2Scores(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.a, self.W = nn.Parameter(torch.ones(heads, dim // heads)), nn.Linear(2 * dim, dim)

    def forward(self, edges, receivers):
        slices = self.W(torch.hstack([edges, receivers])).chunk(len(self.a), 1)
        return torch.stack([torch.maximum(x, 0.2 * x) @ a for x, a in zip(slices, self.a)], 1)


class DotProductScores(nn.Module):
    def __init__(self, dim, heads):
        super().__init__()
        self.d, self.key, self.query = dim // heads, nn.Linear(dim, dim), nn.Linear(dim, dim)

    def forward(self, edges, receivers):
        heads = zip(self.query(receivers).split(self.d, 1), self.key(edges).split(self.d, 1))
        return torch.stack([(q @ k.T).diag() / math.sqrt(self.d) for q, k in heads], 1)


def sparsemax(scores, mask):
    def project(z):
        """Onto the simplex, by dropping whatever falls below the threshold until nothing does."""
        kept = z
        while (kept <= (threshold := (kept.sum() - 1) / len(kept))).any():
            kept = kept[kept > threshold]
        return (z - threshold).relu()

    return by_row(project, scores, mask)


def top_k_softmax(scores, mask, k):
    def weights(z):
        kept = z.exp() * torch.stack([(z > x).sum() < k for x in z])
        return kept / kept.sum()

    return by_row(weights, scores, mask)


class TriangleMultiplication(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.norm, self.out_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        for name in "left", "left_gate", "right", "right_gate", "out", "gate":
            setattr(self, name, nn.Linear(dim, dim))

    def forward(self, edges, is_edge):
        z, update = self.norm(edges), torch.zeros_like(edges)
        for b, j, i in is_edge.nonzero():
            total = 0 * z[b, j, i]
            for k in (is_edge[b, j] & is_edge[b, i]).nonzero()[:, 0]:
                left = self.left_gate(z[b, j, k]).sigmoid() * self.left(z[b, j, k])
                total = total + left * self.right_gate(z[b, i, k]).sigmoid() * self.right(
                    z[b, i, k]
                )
            update[b, j, i] = self.gate(z[b, j, i]).sigmoid() * self.out(self.out_norm(total))
        return update


class EdgeAttention(nn.Module):
    def __init__(self, dim):
        super().__init__()
        for name in "query", "key", "first_value", "second_value", "out":
            setattr(self, name, nn.Linear(dim, dim))

    def forward(self, edges, is_edge):
        update = torch.zeros_like(edges)
        for b, j, i in is_edge.nonzero():
            third = is_edge[b, j] & is_edge[b, :, i]
            jk, ki = edges[b, j, third], edges[b, third, i]
            beta = ((self.query(jk) * self.key(ki)).sum(1) / edges.shape[3] ** 0.5).softmax(0)
            update[b, j, i] = self.out(beta @ (self.first_value(jk) * self.second_value(ki)))
        return update


def decoupled_contrastive_loss(first, second, tau):
    z, n, total = torch.cat([first, second]), len(first), 0
    for i in range(2 * n):
        negatives = [(cos(z[i], z[k]) / tau).exp() for k in range(2 * n) if k % n != i % n]
        total = total - cos(z[i], z[i - n]) / tau + sum(negatives).log()
    return total / (2 * n)


def supervised_contrastive_loss(embeddings, labels, tau):
    losses = []
    for i, z in enumerate(embeddings):
        odds = {k: (cos(z, x) / tau).exp() for k, x in enumerate(embeddings) if k != i}
        terms = [-(odds[p] / sum(odds.values())).log() for p in odds if labels[p] == labels[i]]
        losses += [sum(terms) / len(terms)] if terms else []
    return sum(losses) / len(losses)


def barlow_twins_loss(first, second, weight):
    a, b = (F.batch_norm(x, None, None, training=True).T for x in (first, second))
    pairs = product(range(len(a)), repeat=2)
    correlations = {(c, d): (a[c] * b[d]).mean() for c, d in pairs}
    return sum((1 - x) ** 2 if c == d else weight * x**2 for (c, d), x in correlations.items())


class LoRA(nn.Module):
    def __init__(self, inputs, outputs, rank, alpha):
        super().__init__()
        self.down, self.up = nn.Linear(inputs, rank, False), nn.Linear(rank, outputs, False)
        self.up.weight.data *= 0
        self.alpha = alpha

    def forward(self, x):
        return x @ merge_lora(0, self.down.weight, self.up.weight, self.alpha).T


def merge_lora(weight, down, up, alpha):
    return weight + alpha * torch.stack([torch.outer(b, a) for a, b in zip(down, up.T)]).mean(0)


class BottleneckAdapter(nn.Module):
    def __init__(self, dim, width):
        super().__init__()
        self.down, self.up = nn.Linear(dim, width), nn.Linear(width, dim)
        for parameter in self.up.parameters():
            parameter.data.zero_()

    def forward(self, x):
        hidden = self.down(x)
        return x + self.up(hidden * torch.special.ndtr(hidden))


def prefix_attention(queries, keys, values, prefix_keys, prefix_values):
    keys = torch.stack([torch.cat([x, prefix_keys], 1) for x in keys])
    values = torch.stack([torch.cat([x, prefix_values], 1) for x in values])
    return F.scaled_dot_product_attention(queries, keys, values)


def prompt_ensemble(embeddings):
    sums = [sum(x / x.norm() for x in templates) for templates in embeddings]
    return torch.stack([x / x.norm() for x in sums])


def sigmoid_loss(cosines, labels, scale, bias):
    targets = torch.eye(cosines.shape[1])[labels]
    logits = scale * cosines + bias
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / len(labels)


def cache_logits(queries, keys, key_labels, classes, beta):
    votes = torch.zeros(len(queries), classes)
    for (row, query), (key, c) in product(enumerate(queries), zip(keys, key_labels)):
        votes[row, c] += math.exp(-beta * (1 - cos(query, key)))
    return votes
